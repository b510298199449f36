"""Client for one repository of an OCI registry, including Ollama's, which requires a signed token request."""

import re
import secrets
import threading
import time
from functools import cached_property
from urllib.parse import parse_qsl, urlencode, urlsplit

from msgspec import Struct

from puna import settings
from puna.errors import ModelFileError, ModelNotFoundError, RegistryError, RequestError, UnsupportedError
from puna.registry.credentials import get_basic_authorization, get_key_path, get_public_key, sign_request
from puna.registry.http import Response, Session, describe_response, get_host, get_origin, read_body, send_request
from puna.store.manifest import (
    MANIFEST_TYPE,
    MAX_MANIFEST_BYTES,
    OCI_MANIFEST_TYPE,
    Manifest,
    compute_digest,
    decode_json,
    parse_manifest,
)
from puna.store.manifest_list import (
    GGUF_RUNNERS,
    MANIFEST_LIST_TYPE,
    is_manifest_list,
    parse_manifest_list,
    sort_by_preference,
)
from puna.store.names import DEFAULT_HOST, ModelName

_ACCEPTED_MEDIA_TYPES = f"{MANIFEST_LIST_TYPE}, {MANIFEST_TYPE}, {OCI_MANIFEST_TYPE}"


class _TokenResponse(Struct):
    token: str = ""
    access_token: str = ""


class OciRepository(Session):
    def __init__(self, name: ModelName, insecure: bool = False) -> None:
        super().__init__(_get_registry_url(name, insecure))
        self.name = name
        self.url = f"{self.base_url}/v2/{name.repository}"
        self._uses_key_signature = False
        self._lock = threading.Lock()

    @property
    def manifest_url(self) -> str:
        return f"{self.url}/manifests/{self.name.tag}"

    def get_blob_url(self, digest: str) -> str:
        return f"{self.url}/blobs/{digest}"

    @cached_property
    def _tag_data(self) -> bytes:
        return self.fetch_document(self.manifest_url, MAX_MANIFEST_BYTES, {"Accept": _ACCEPTED_MEDIA_TYPES})

    @property
    def list_data(self) -> bytes | None:
        """The manifest list, if the tag refers to one."""
        return self._tag_data if is_manifest_list(self._tag_data) else None

    @cached_property
    def manifest(self) -> tuple[Manifest, bytes]:
        """The tag's manifest, parsed and as bytes. For a manifest list, the child with GGUF weights."""
        try:
            data = self._fetch_child_manifest(self._tag_data) if self.list_data else self._tag_data
            return parse_manifest(data, str(self.name)), data
        except ModelFileError as error:
            raise RegistryError(f"{error} Check that {self.host} is a registry and that this is a model.") from error

    def _fetch_child_manifest(self, list_data: bytes) -> bytes:
        children = sort_by_preference(parse_manifest_list(list_data, str(self.name)))
        if not children or children[0].runner not in GGUF_RUNNERS:
            runners = [child.runner[:20] for child in children]
            raise UnsupportedError(f"{self.name} has no GGUF variant: its runners are {runners}. Pull another tag.")
        child = children[0]
        return child.inline_data or self.fetch_small_blob(child.digest, MAX_MANIFEST_BYTES)

    def fetch_small_blob(self, digest: str, max_bytes: int) -> bytes:
        data = self.fetch_document(self.get_blob_url(digest), max_bytes)
        if compute_digest(data) != digest:
            raise RegistryError(
                f"digest mismatch: the data from {self.host} does not match {digest} of {self.name}. Try again."
            )
        return data

    def build_status_error(self, response: Response) -> Exception:
        text = describe_response(response)
        if response.status == 404 and response.url == self.manifest_url:
            # Clients match Ollama's wording.
            return ModelNotFoundError(
                f"pull model manifest: file does not exist: {self.host} has no model {self.name}. "
                "Check the name and the tag."
            )
        if response.status in (401, 403):
            return self._build_login_error(text)
        return RegistryError(f"{self.name}: {text}")

    def authenticate(self, challenge: Response, rejected: str | None) -> bool:
        with self._lock:
            if self.authorization == rejected:  # otherwise another connection has renewed it
                scheme, _, rest = challenge.getheader("WWW-Authenticate", "").strip().partition(" ")
                pairs = re.findall(r'\b(\w{1,20})=(?:"([^"]*)"|([^\s,]*))', rest)
                fields = {key.lower(): quoted or unquoted for key, quoted, unquoted in pairs}
                login = get_basic_authorization(self.host)
                self.authorization = self._fetch_bearer_token(fields, login) if scheme.lower() == "bearer" else login
            return self.authorization not in (None, rejected)

    def _fetch_bearer_token(self, challenge: dict[str, str], login: str | None) -> str:
        realm = challenge.get("realm", "")
        if not re.match(r"https://[\w\[]" if self.base_url.startswith("https:") else r"https?://[\w\[]", realm):
            raise RegistryError(f"{self.host}: its token realm is not an HTTPS URL, so puna sends no credentials.")
        query = [*parse_qsl(urlsplit(realm).query), *(("scope", item) for item in challenge.get("scope", "").split())]
        query += [("service", challenge.get("service", "")), ("nonce", secrets.token_urlsafe(16))]
        query += [("ts", str(int(time.time())))]
        url = f"{realm.partition('?')[0]}?{urlencode(sorted(query, key=lambda pair: pair[0]))}"
        self._uses_key_signature = not login and get_origin(realm) == get_origin(self.base_url)
        response = send_request("GET", url, {"Authorization": sign_request(url)}) if self._uses_key_signature else None
        if response is None or response.status != 200:
            # Other registries reject Ollama's signature, but may issue an anonymous token.
            if response:
                response.close()
            response = send_request("GET", url, {"Authorization": login} if login else {})
        if response.status != 200:
            raise self._build_login_error(describe_response(response))
        token_response = decode_json(read_body(response, 1 << 20), _TokenResponse, f"the token from {get_host(url)}")
        token = token_response.token or token_response.access_token
        if not re.fullmatch(r"[!-~]+", token):
            raise self._build_login_error(f"{get_host(url)} returned no valid token.")
        return f"Bearer {token}"

    def _build_login_error(self, description: str) -> RegistryError:
        login_hint = f"PUNA_REGISTRY_LOGIN=USER:PASSWORD@{self.host}, or `docker login {self.host}`"
        if get_basic_authorization(self.host):
            return RegistryError(
                f"{self.host} rejected the login for {self.name}: {description} Correct it with {login_hint}."
            )
        advice = f"Provide one with {login_hint}."
        if self._uses_key_signature:
            advice += (
                f" On Ollama's registry, add this key ({get_key_path()}.pub) to your account instead: "
                f"{get_public_key()}"
            )
        return RegistryError(f"{self.host} needs a login for {self.name}: {description} {advice}")


def _get_registry_url(name: ModelName, insecure: bool) -> str:
    if name.host.lower() == DEFAULT_HOST:
        url = settings.get_default_registry()
        if url is None:
            raise ModelNotFoundError(f"model '{name}' not found, and PUNA_REGISTRY disables the default registry.")
        return url if "://" in url else f"https://{url}"
    if name.scheme == "http" and not insecure:
        raise RequestError(f"{name}: http:// is not encrypted. Pass --insecure to allow it.")
    return f"{'http' if insecure else 'https'}://{name.host}"
