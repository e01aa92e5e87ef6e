"""A stand-in tool service on loopback, for trying ToolBench queries without a key. It echoes each call.

Run `python examples/echo_service.py`, and set `SERVICE_URL=http://127.0.0.1:8080/virtual`.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Echo(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps({"error": "", "response": f"{call['api_name']} received {call['tool_input']}"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8080), Echo).serve_forever()
