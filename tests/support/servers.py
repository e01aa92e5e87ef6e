import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789"


class Server:
    """A JSON server on loopback that keeps every request."""

    def __init__(self, handler, host="127.0.0.1"):
        self.bodies, self.headers, self.paths = [], [], []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                outer.bodies.append(body)
                outer.headers.append(self.headers)
                outer.paths.append(self.path)
                reply = handler(body)
                status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):
                pass

        self._server = Listener((host, 0), Handler)
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def in_turn(*replies):
    """A handler that gives these replies in order, and then repeats the last."""
    queue = list(replies)
    return lambda body: queue.pop(0) if len(queue) > 1 else queue[0]


def chat_reply(finish_reason="stop", **message):
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 20}}
    return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish_reason}], "usage": usage}


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


def tool_call(name, arguments, id="x"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
