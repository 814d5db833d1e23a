"""Mocks of the Hugging Face hub on the loopback interface."""

import hashlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@contextmanager
def serve_hub(hub, content, *, status=200, cut_at=None):
    """Serve `content` as the file `hub`, and yield the URL and the list of requested paths."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            is_known = self.path == f"/{hub.repo}/resolve/{hub.revision}/{hub.file}"
            self.send_response(status if is_known else 404)
            self.send_header("X-Repo-Commit", hub.revision)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content[:cut_at])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


class RangeHandler(BaseHTTPRequestHandler):
    """Serves the files in `server.directory` by their last path segment, with byte ranges."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.requests.append((name, start))
        content = (self.server.directory / name).read_bytes()
        start = start if self.server.has_ranges else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : self.server.cut_at])

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    """Yield a hub of the files in `directory`. It sends no byte from the offset `cut_at` on."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        server.directory, server.requests = directory, []
        server.cut_at, server.has_ranges = None, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
