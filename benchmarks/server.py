"""The live side of the HTTP benchmarks. A POST gets about 1 KB of fresh JSON.

GET /bytes/N streams N bytes, and GET /KIND/SEED/N gives N bytes or events of benchmarks/texts.py.
"""

import functools
import gzip
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks import texts


def answer() -> bytes:
    return json.dumps({"id": os.urandom(8).hex(), "text": " ".join(os.urandom(4).hex() for _ in range(108))}).encode()


@functools.cache
def prepared(kind: str, seed: int, size: int) -> tuple[dict[str, str], bytes]:
    """The headers and the body, as they go on the wire."""
    if kind == "events":
        chunks = (b"%x\r\n%b\r\n" % (len(event), event) for event in (*texts.events(seed, size), b""))
        return {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}, b"".join(chunks)
    body = (texts.embeddings if kind == "embeddings" else texts.text)(seed, size).encode()
    headers = {"Content-Type": "application/json" if kind == "embeddings" else "text/plain; charset=utf-8"}
    if kind == "gzip":
        headers["Content-Encoding"], body = "gzip", gzip.compress(body, 4)
    return headers | {"Content-Length": str(len(body))}, body


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def start(self, headers: dict[str, str]) -> None:
        self.send_response(200)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        body = answer()
        self.start({"Content-Type": "application/json", "Content-Length": str(len(body))})
        self.wfile.write(body)

    def do_GET(self) -> None:
        _, kind, *numbers = self.path.split("/")
        if kind != "bytes":
            headers, body = prepared(kind, *map(int, numbers))
            self.start(headers)
            self.wfile.write(body)
            return
        size = int(numbers[0])
        self.start({"Content-Type": "application/octet-stream", "Content-Length": str(size)})
        for sent in range(0, size, 1 << 16):
            self.wfile.write(os.urandom(min(1 << 16, size - sent)))

    def log_message(self, *args: object) -> None:
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
