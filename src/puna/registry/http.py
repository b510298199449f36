"""HTTP transport for pull and push: proxies, retries, and redirects that drop credentials.

It uses urllib, which reads a response body directly from the socket. httpx2 passes every chunk through a
pure-Python parser, which costs more CPU time per byte, and fast pulls are CPU-bound.
"""

import http.client
import ipaddress
import logging
import platform
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, Protocol
from urllib.parse import urljoin, urlsplit

from puna.errors import RegistryError
from puna.system.network import create_ssl_context
from puna.version import __version__

MAX_ATTEMPTS = 8
MAX_CONNECT_ATTEMPTS = 3  # fewer, so that an offline machine or a mistyped host fails quickly
MAX_LOGIN_ATTEMPTS = 3
INITIAL_BACKOFF_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 300.0
TIMEOUT_SECONDS = 30.0
MAX_REDIRECTS = 10
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
USER_AGENT = f"puna/{__version__} ({platform.machine()} {platform.system().lower()})"

log = logging.getLogger("puna")

Response = http.client.HTTPResponse
Body = bytes | Callable[[], Iterable[bytes]] | None  # a stream is a factory, so that a retry can send it again


class HeaderMap(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...


class TransientError(RegistryError):
    """A failure that may not recur on retry."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # the delay that the server requested, in seconds

    def compute_backoff(self, failure_count: int) -> float:
        return max(self.retry_after, INITIAL_BACKOFF_SECONDS * 2.0 ** max(failure_count - 1, 0))


class UnreachableError(TransientError):
    """The connection could not be established."""


def call_with_retries[T](action: Callable[[], T]) -> T:
    """Call `action`, and retry with exponential backoff while it raises TransientError."""
    failure_count = 0
    while True:
        try:
            return action()
        except TransientError as error:
            failure_count += 1
            max_attempts = MAX_CONNECT_ATTEMPTS if isinstance(error, UnreachableError) else MAX_ATTEMPTS
            if failure_count >= max_attempts:
                raise
            if error.retry_after >= 1:
                log.warning("%s Retrying in %.0f s.", str(error).removesuffix(" Try again later."), error.retry_after)
            time.sleep(error.compute_backoff(failure_count))


def get_origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")


def get_host(url: str) -> str:
    """Return the host and port of `url`. Messages show only these, since the query may contain a signature."""
    return get_origin(url)[1].rpartition("@")[2]


def resolve_location(response: Response, *headers: str) -> str:
    """Return the absolute URL in the first of `headers` that `response` has. Reject a downgrade to HTTP."""
    try:
        target = next(filter(None, map(response.getheader, headers)), None)
        url = urljoin(response.url, target) if target else ""
    except ValueError:
        url = ""
    if not url.startswith(("https://", "http://")):
        raise RegistryError(f"{get_host(response.url)} returned {response.status} without a valid Location header.")
    if response.url.startswith("https:") and url.startswith("http:"):
        raise RegistryError(f"{get_host(response.url)} redirects from HTTPS to plain HTTP, which puna does not follow.")
    return url


@contextmanager
def translate_network_errors(url: str) -> Iterator[None]:
    host = get_host(url)
    try:
        yield
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise RegistryError(
                f"{host}: its certificate is not trusted: {cause.verify_message}. "
                "Set SSL_CERT_FILE to the certificate of its CA."
            ) from error
        if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise RegistryError(f"{host} does not support HTTPS. For plain HTTP, pass --insecure.") from error
        if isinstance(error, urllib.error.URLError):
            raise UnreachableError(
                f"cannot reach {host}: {cause}. Check the name, the network and HTTPS_PROXY."
            ) from error
        raise TransientError(f"the connection to {host} failed: {cause}. Try again.") from error


def send_request(
    method: str, url: str, headers: Mapping[str, str], body: Body = None, timeout: float | None = None
) -> Response:
    """Send one request, and follow no redirect. Raise for one of RETRY_STATUSES, and return any other response."""
    with translate_network_errors(url):
        data = body() if callable(body) else body
        request = urllib.request.Request(url, data, {"User-Agent": USER_AGENT, **headers}, method=method)
        response: Response = _build_opener(url).open(request, timeout=timeout or TIMEOUT_SECONDS)
    response.url = url
    if response.status in RETRY_STATUSES:
        raise build_retry_error(describe_response(response), response.headers)
    return response


def build_retry_error(description: str, headers: HeaderMap) -> RegistryError:
    """Build the error for one of RETRY_STATUSES. It is transient unless the delay exceeds MAX_RETRY_DELAY_SECONDS."""
    delay = _parse_retry_delay({name.lower(): value for name, value in headers.items()})
    if delay > MAX_RETRY_DELAY_SECONDS:
        return RegistryError(f"{description} Try again in {delay / 60:.0f} minutes.")
    return TransientError(f"{description} Try again later.", delay)


def _parse_retry_delay(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds, from the Hub's RateLimit header or from Retry-After as a number or a date."""
    if "ratelimit" in headers:
        from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

        rate_limit = parse_ratelimit_headers(headers)
        if rate_limit and rate_limit.remaining == 0:
            return float(min(rate_limit.reset_in_seconds, 10**9))
    retry_after = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]{1,9}", retry_after):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0.0)
    except ValueError, OverflowError:
        return 0.0


def read_body(response: Response, max_bytes: int) -> bytes:
    with response, translate_network_errors(response.url):
        data = response.read(max_bytes + 1)
        if len(data) <= max_bytes and response.length:
            raise http.client.IncompleteRead(data, response.length)
    if len(data) > max_bytes:
        raise RegistryError(f"{get_host(response.url)} sent a response over the limit of {max_bytes:,} bytes.")
    return data


def describe_response(response: Response) -> str:
    """Describe the status and body of an unexpected `response` for an error message, and close it."""
    body = b""
    with response, suppress(OSError, http.client.HTTPException):
        body = response.read(300)
    return describe_status(get_host(response.url), response.status, response.reason, body)


def describe_status(host: str, status: int, reason: str, body: bytes) -> str:
    excerpt = " ".join(body[:300].decode(errors="replace").split())
    detail = "" if not excerpt or excerpt.startswith("<") else f": {excerpt}"
    text = f"{host} returned {status} {reason}{detail}".rstrip(". ")
    return "".join(filter(str.isprintable, text)) + "."


class Session:
    """An authenticated client for one service. Credentials are sent only to the origin of `base_url`."""

    def __init__(self, base_url: str, authorization: str | None = None) -> None:
        self.base_url = base_url
        self.host = get_host(base_url)
        self.authorization = authorization

    def authenticate(self, challenge: Response, rejected: str | None) -> bool:
        """Replace the `rejected` authorization after a 401. Return False if there is no other credential."""
        return False

    def build_status_error(self, response: Response) -> Exception:
        return RegistryError(describe_response(response))

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: Body = None,
        *,
        follow_redirects: bool = True,
        timeout: float | None = None,
    ) -> Response:
        login_count = 0
        for _ in range(MAX_REDIRECTS):
            is_same_origin = get_origin(url) == get_origin(self.base_url)
            sent_authorization = self.authorization if is_same_origin else None
            authorization_header = {"Authorization": sent_authorization} if sent_authorization else {}
            response = send_request(method, url, {**(headers or {}), **authorization_header}, body, timeout)
            can_log_in = response.status == 401 and is_same_origin and login_count < MAX_LOGIN_ATTEMPTS
            if can_log_in and self.authenticate(response, sent_authorization):
                login_count += 1
            elif response.status in REDIRECT_STATUSES and follow_redirects:
                url = resolve_location(response, "Location")
            else:
                return response
            response.close()
        raise RegistryError(f"{self.host} redirected more than {MAX_REDIRECTS} times.")

    def fetch_document(self, url: str, max_bytes: int, headers: Mapping[str, str] | None = None) -> bytes:
        """GET `url` with retries, and return a body of at most `max_bytes`."""

        def fetch_once() -> bytes:
            response = self.request("GET", url, headers)
            if response.status != 200:
                raise self.build_status_error(response)
            return read_body(response, max_bytes)

        return call_with_retries(fetch_once)


class _EarlyResponseConnection(http.client.HTTPConnection):
    """Ignores write errors: a server may respond with a redirect or a 401 and close before an upload is complete."""

    def request(self, *args: Any, **kwargs: Any) -> None:
        self.connect()
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            super().request(*args, **kwargs)


class _EarlyResponseTlsConnection(_EarlyResponseConnection, http.client.HTTPSConnection):
    pass


class _Handler(urllib.request.AbstractHTTPHandler):
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> Response:
        return self.do_open(_EarlyResponseConnection, request)

    def https_open(self, request: urllib.request.Request) -> Response:
        return self.do_open(_EarlyResponseTlsConnection, request, context=_get_ssl_context())


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return create_ssl_context()


def _build_opener(url: str) -> urllib.request.OpenerDirector:
    """Build an opener that supports only HTTP and HTTPS, follows no redirect, and raises for no status."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(_Handler())
    opener.add_handler(urllib.request.UnknownHandler())
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if proxy and not _is_loopback(parts.hostname or ""):
        if proxy.lower().startswith("socks") and not urllib.request.proxy_bypass(parts.netloc):
            raise RegistryError(f"puna cannot use a SOCKS proxy. Set {parts.scheme.upper()}_PROXY to an HTTP proxy.")
        opener.add_handler(urllib.request.ProxyHandler({parts.scheme: proxy}))
    return opener


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
