"""Access control: Host validation against DNS rebinding, Origin validation, CORS and API key authentication."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna.server.api_keys import ApiKey, KeyRing
from puna.server.context import API_KEY_SCOPE_FIELD
from puna.server.endpoint import reject_request
from puna.server.request_record import get_request_record

_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
# Names that nobody can register in public DNS.
_PRIVATE_HOSTS = ("localhost", "*.localhost", "*.localdomain", "*.local", "*.internal", "*.home.arpa", "*.lan", "*.svc")
_PATHS_WITHOUT_KEY = re.compile(r"/|/health|/ui(/.*)?")
_PREFLIGHT_MAX_AGE_SECONDS = 43200


class AccessControlMiddleware:
    """Checks the Host, the Origin and the API key of every request, whatever address the server binds.

    In a DNS rebinding attack, a page points its own domain at the server. Its requests are then same-origin, and only
    the Host header shows the foreign domain. `allowed_hosts` and `origins` are patterns with `*` wildcards.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        allowed_hosts: Sequence[str],
        origins: Sequence[str],
        api_keys: Sequence[str],
        key_file: Path | None = None,
    ) -> None:
        self._app = app
        self._key_ring = KeyRing(api_keys, key_file)
        self._origins = [_compile_wildcards(text.rstrip("/")) for text in origins]
        host_patterns = (*_PRIVATE_HOSTS, socket.gethostname(), *allowed_hosts)
        self._allowed_hosts = [_compile_wildcards(text.removesuffix(".")) for text in host_patterns]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        path = scope["path"]
        host = headers.get("host", "")
        origin = headers.get("origin")
        api_key = scope[API_KEY_SCOPE_FIELD] = self._match_api_key(headers)
        get_request_record().key_name = api_key.name if api_key else None
        lacks_key = self._key_ring.requires_key and api_key is None
        is_allowed_host = self._is_allowed_host(host.lower())
        is_allowed_origin = origin is not None and self._is_allowed_origin(origin.lower())
        is_same_origin = origin is not None and origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        is_preflight = bool(origin) and scope["method"] == "OPTIONS"
        # A rebinding page has no API key and no allowed Origin. Browsers send no key with a preflight.
        skips_host_check = (api_key is not None and not is_same_origin) or (is_preflight and is_allowed_origin)
        responder = self._app
        if not is_allowed_host and not skips_host_check:
            key_hint = ", or send a valid API key" if lacks_key else ""
            message = f"the Host {host!r} is not allowed. Add its name to PUNA_ALLOWED_HOSTS on the server{key_hint}."
            responder = reject_request(path, 403, "host_not_allowed", message)
        elif origin and not (is_same_origin or is_allowed_origin):
            message = f"the Origin {origin!r} is not allowed. Add it to PUNA_ORIGINS."
            responder = reject_request(path, 403, "origin_not_allowed", message)
        else:
            if origin:
                send = _add_cors_headers(origin, send)
            if is_preflight:
                responder = _build_preflight_response(headers)
            elif lacks_key and not _PATHS_WITHOUT_KEY.fullmatch(path):
                message = "the API key is missing or wrong. Send a key from PUNA_API_KEY or `puna keys add`."
                responder = reject_request(path, 401, "invalid_api_key", message)
                responder.headers["WWW-Authenticate"] = "Bearer"
        await responder(scope, receive, send)

    def _is_allowed_host(self, host: str) -> bool:
        """Accept `allowed_hosts`, and what public DNS cannot rebind: IP addresses, single labels, private names."""
        name = re.sub(r":\d*$", "", host).strip("[]")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or any(pattern.fullmatch(name.removesuffix(".")) for pattern in self._allowed_hosts)
        return True

    def _is_allowed_origin(self, origin: str) -> bool:
        return any(pattern.fullmatch(origin) for pattern in (_LOCAL_ORIGIN, *self._origins))

    def _match_api_key(self, headers: Headers) -> ApiKey | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for client_key in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            key = self._key_ring.find_key(client_key.encode("latin-1")) if client_key else None
            if key:
                return key
        return None


def _compile_wildcards(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern.lower()).replace(r"\*", ".*"))


def _build_preflight_response(headers: Headers) -> Response:
    cors_headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE, HEAD, OPTIONS",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "Authorization, Content-Type"),
        "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_SECONDS),
    }
    return Response(status_code=204, headers=cors_headers)


def _add_cors_headers(origin: str, send: Send) -> Send:
    async def send_with_cors_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = "X-Request-Id"
            headers.add_vary_header("Origin")
        await send(message)

    return send_with_cors_headers
