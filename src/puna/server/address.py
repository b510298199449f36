"""The server's address (PUNA_HOST), used both to listen and to connect."""

import ipaddress
from typing import NamedTuple

from puna import settings
from puna.errors import RequestError

DEFAULT_PORT = 11434
_SCHEME_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    """With port 0, `puna serve` binds a free port, and every other command runs in process."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    scheme: str = "http"
    path: str = ""

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def to_client_address(self) -> Address:
        """Return the address to connect to: a wildcard host becomes loopback."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def parse_address(text: str) -> Address:
    """Parse `[scheme://]host[:port][/path]`. A port with no host binds every interface."""
    scheme, _, rest = text.rpartition("://")
    scheme = scheme.lower()
    location, slash, path = rest.partition("/")
    if location.endswith("]") or (location.count(":") != 1 and not location.startswith("[")):
        host = location
        port = str(_SCHEME_PORTS.get(scheme, DEFAULT_PORT))
    else:
        host, _, port = location.rpartition(":")
    is_valid_port = port.isdecimal() and len(port) <= 5 and int(port) <= 65535
    if not is_valid_port or not location or " " in rest or (scheme and scheme not in _SCHEME_PORTS):
        raise RequestError(f"PUNA_HOST or OLLAMA_HOST is {text!r}. Write it like 127.0.0.1:11434 or https://host/path.")
    return Address(host.strip("[]") or "0.0.0.0", int(port), scheme or "http", (slash + path).rstrip("/"))


def get_configured_address() -> Address:
    text = settings.get_host()
    return parse_address(text) if text else Address()
