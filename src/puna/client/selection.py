"""Chooses between the local and the HTTP client. The HTTP library is imported only if a server is listening."""

from typing import TYPE_CHECKING

from puna.client.interface import Client
from puna.client.local import LocalClient
from puna.errors import PunaError
from puna.server.address import Address, get_configured_address
from puna.system.network import is_port_open

if TYPE_CHECKING:
    from puna.client.http import HttpClient

_PROBE_TIMEOUT_SECONDS = 2.0


def select_client(model: str | None = None) -> Client:
    """Return a client for the configured server, or the local client if there is no server or `model` is a path."""
    if model is not None:
        from puna.store.resolver import is_path

        if is_path(model):
            return LocalClient()
    return _find_server() or LocalClient()


def select_transfer_client() -> Client:
    """Return the client for pull, push and create.

    It is the local one if the server uses the same store. Nothing must then be uploaded, and the user's own token,
    login and proxy apply.
    """
    server = _find_server()
    return server if server and not server.shares_store else LocalClient()


def probe_puna_server(address: Address) -> HttpClient | None:
    """Return a client for `address` if a puna server is listening there."""
    if not address.port or not is_port_open(address.host, address.port, _PROBE_TIMEOUT_SECONDS):
        return None
    from puna.client.http import HttpClient
    from puna.client.transport import Transport

    try:
        health = Transport(address).request_json("GET", "/health", timeout=_PROBE_TIMEOUT_SECONDS)
    except PunaError:
        return None
    return HttpClient(address, health.get("store", "")) if health.get("server") == "puna" else None


def is_ollama_server(address: Address) -> bool:
    from puna.client.transport import Transport

    try:
        with Transport(address).send_request("GET", "/", timeout=_PROBE_TIMEOUT_SECONDS) as response:
            return response.read(100) == b"Ollama is running"
    except PunaError:
        return False


def _find_server() -> HttpClient | None:
    """A remote host is always used. On loopback only a puna server is, so a local Ollama is ignored."""
    address = get_configured_address().to_client_address()
    if address.is_loopback:
        return probe_puna_server(address)
    from puna.client.http import HttpClient

    return HttpClient(address)
