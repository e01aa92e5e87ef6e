"""Enough of S3 on loopback, for one bucket: listing, conditional writes and uploads in parts."""

import email.utils
import hashlib
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "s3://bucket"


class Store:
    """`fault(method, key, query)` may give a status to answer with instead. `requests` has each method and key."""

    def __init__(self):
        self.objects, self.uploads, self.requests = {}, {}, []
        self.fault = lambda method, key, query: None
        store, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self):
                url = urlsplit(self.path)
                query = dict(parse_qsl(url.query, keep_blank_values=True))
                bucket, _, key = unquote(url.path[1:]).partition("/")
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with lock:
                    place = key or query.get("prefix", "")
                    store.requests.append((self.command, place))
                    store.signature = self.headers.get("Authorization", "")
                    status = store.fault(self.command, place, query)
                    if status or bucket != "bucket":
                        status, data = _error(status or 404, "Refused" if status else "NoSuchBucket")
                    else:
                        status, data = store._serve(self.command, key, query, self.headers, body)
                    tag = _tag(store.objects.get(key, body))
                self.send_response(status)
                headers = {
                    "ETag": tag,
                    "Last-Modified": email.utils.formatdate(0, usegmt=True),
                    "Content-Length": len(data),
                }
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):
                pass

        self._server = Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _serve(self, method, key, query, headers, body):
        if "list-type" in query:
            return 200, self._listing(query.get("prefix", ""))
        if "uploads" in query:
            self.uploads[number := uuid.uuid4().hex] = {}
            return (
                200,
                f"<InitiateMultipartUploadResult><UploadId>{number}</UploadId></InitiateMultipartUploadResult>".encode(),
            )
        if "uploadId" in query:
            return self._part(method, key, query, body)
        if method == "PUT":
            known = key in self.objects and _tag(self.objects[key])
            if (known and headers.get("If-None-Match")) or headers.get("If-Match", known) != known:
                return _error(412, "PreconditionFailed")
            self.objects[key] = body
            return 200, b""
        if method == "DELETE":
            self.objects.pop(key, None)
            return 204, b""
        return (200, self.objects[key]) if key in self.objects else _error(404, "NoSuchKey")

    def _part(self, method, key, query, body):
        if method == "PUT":
            self.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b""
        parts = self.uploads.pop(query["uploadId"])
        if method == "DELETE":
            return 204, b""
        self.objects[key] = b"".join(parts[number] for number in sorted(parts))
        return 200, b"<CompleteMultipartUploadResult><ETag>whole</ETag></CompleteMultipartUploadResult>"

    def _listing(self, prefix):
        below = [key.removeprefix(prefix) for key in sorted(self.objects) if key.startswith(prefix)]
        folders = dict.fromkeys(name.partition("/")[0] for name in below if "/" in name)
        files = (
            f"<Contents><Key>{escape(prefix + name)}</Key><Size>{len(self.objects[prefix + name])}</Size>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for name in below
            if "/" not in name
        )
        prefixes = (f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>" for name in folders)
        return f"<ListBucketResult>{''.join(files)}{''.join(prefixes)}</ListBucketResult>".encode()

    def under(self, prefix):
        return {
            key.removeprefix(f"{prefix}/"): data for key, data in self.objects.items() if key.startswith(f"{prefix}/")
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def _tag(data):
    return f'"{hashlib.sha256(data).hexdigest()[:32]}"'


def _error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()
