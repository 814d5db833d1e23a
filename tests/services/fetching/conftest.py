import errno
import io
import socket
from contextlib import closing

import pytest

from figleaf.services.fetching.downloader import Downloader
from figleaf.settings import Settings


class StubNetwork:
    """A resolver that knows only `names`, and sockets that connect only to 127.0.0.1."""

    def __init__(self):
        self.names = {}
        self.lookups = []
        self.connected_addresses = []

    def resolve(self, host, port, *_, **__):
        self.lookups.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", (address, port, 0, 0))
            if ":" in address
            else (socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port))
            for address in self.names[host]
        ]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """No packet can leave from these tests, even if the guard under test fails."""
    stub, real_connect = StubNetwork(), socket.socket.connect

    def connect_loopback(self, address):
        stub.connected_addresses.append(address[0])
        if address[0] != "127.0.0.1":
            raise OSError(errno.ENETUNREACH, "stubbed")
        return real_connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", stub.resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_loopback)
    return stub


@pytest.fixture
def download():
    def download_bytes(url, fetch_allow="127.0.0.1", **settings):
        file = io.BytesIO()
        with closing(Downloader(Settings(fetch_allow=fetch_allow, **settings))) as downloader:
            downloader.download(url, file)
        return file.getvalue()

    return download_bytes
