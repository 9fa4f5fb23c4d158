"""A proxy on loopback that puts a fault into a real server's traffic."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def meddling(url, path, *, request=lambda body: body, reply=lambda events, body: events):
    """On this path, `request` may change the body, and `reply` the list of its events, or of its one value."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._send(client.get(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            answer = client.post(self.path, json=request(body) if self.path == path else body)
            if self.path != path or not answer.is_success:
                self._send(answer)
            elif body.get("stream"):
                events = [json.loads(line[5:]) for line in answer.text.split("\n") if line.startswith("data: {")]
                self._send(answer, "".join(f"data: {json.dumps(event)}\n\n" for event in reply(events, body)))
            else:
                self._send(answer, json.dumps(reply([answer.json()], body)[0]))

        def _send(self, answer, text=None):
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write((answer.text if text is None else text).encode())

        def log_message(self, *_):
            pass

    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()
