"""Opens the API's socket, without the slow imports of the application."""

import os
import socket

from figleaf.core.errors import FigleafError


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`.

    Call it before any slow start-up step, so that a port in use is reported immediately.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        return socket.create_server(address, family=family, backlog=2048)
    except socket.gaierror, UnicodeError:
        raise FigleafError(
            f"cannot listen on {host!r}: not an address or a known host name"
        ) from None
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        hint = "choose another with --host or --port"
        raise FigleafError(f"cannot listen on {host}, port {port}: {cause}; {hint}") from None
