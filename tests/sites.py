"""A web server on loopback, in a thread: an image host, or a webhook receiver."""

import ssl
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests import needs
from tests.servers import find_free_port

LARGE_HEADERS = {"Link": "x" * 65000} | {f"X_{index}": "x" for index in range(250)}


def create_private_ca(directory, address="127.0.0.1"):
    """Return the file of a CA with no key usage, and a server context certified for `address`."""
    ca_file, server_file = directory / "ca.pem", directory / "server.pem"
    options = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for path, extra in (
        (ca_file, "-subj /CN=ca -addext basicConstraints=critical,CA:TRUE"),
        (server_file, f"-subj /CN=server -addext subjectAltName=IP:{address} -CA ca.pem"),
    ):
        command = [needs.require_program("openssl"), *f"{options} {extra}".split()]
        command += ["-keyout", path, "-out", path]
        subprocess.run(command, check=True, capture_output=True, cwd=directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(server_file)
    return str(ca_file), context


@dataclass(frozen=True)
class Request:
    target: str
    headers: dict
    body: bytes


def respond_with(status=200, body=b"", **headers):
    """Return a responder that sends `status`, `body` and `headers`, with `_` in a name as `-`."""

    def send_response(handler):
        handler.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return send_response


def respond_after(event, responder):
    """Return a responder that blocks until `event` is set, and then calls `responder`."""
    return lambda handler: event.wait(120) and responder(handler)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        stub = self.server.stub
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        stub.requests.append(Request(self.path, dict(self.headers), body))
        responder = stub.responders.pop(0) if len(stub.responders) > 1 else stub.responders[0]
        responder(self)

    do_POST = do_HEAD = do_PUT = do_DELETE = do_GET

    def handle(self):
        with suppress(OSError):  # the client disconnected
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class StubServer:
    """Uses `responders` in order and repeats the last. It listens only inside its `with` block."""

    def __init__(self, *responders, tls=None):
        self.responders = list(responders)
        self.requests = []
        self.port = find_free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._tls = tls

    def __enter__(self):
        self._server = server = _Server(("127.0.0.1", self.port), _Handler)
        server.stub = self
        if self._tls:
            # The handshake runs in the handler's thread, so a stalled one blocks no other.
            server.socket = self._tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
