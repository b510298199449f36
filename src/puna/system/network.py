"""Sockets and TLS."""

import os
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl


def is_port_open(host: str, port: int, timeout: float) -> bool:
    """Return whether `host` accepts a connection on `port`. A refusal returns at once."""
    with suppress(OSError):
        for family, socket_type, protocol, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, socket_type, protocol) as connection:
                if sys.platform == "win32":
                    from puna.system import win32

                    win32.disable_syn_retransmissions(connection.fileno())
                connection.settimeout(timeout)
                connection.connect(address)
                return True
    return False


def create_ssl_context() -> ssl.SSLContext:
    """Return a client context that trusts the system's certificates, or those in SSL_CERT_FILE or SSL_CERT_DIR."""
    import ssl

    # OpenSSL cannot read the macOS keychain, and python.org's builds come with no certificates.
    if sys.platform == "darwin" and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context()
