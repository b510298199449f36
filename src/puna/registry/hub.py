"""Client for one repository of the Hugging Face Hub.

Metadata and tokens come from `huggingface_hub`, imported on first use. File contents go through puna's own
downloader, which resumes and verifies them.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Callable
from email.message import Message
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from puna import settings
from puna.errors import ModelNotFoundError, RegistryError, UnsupportedError
from puna.registry import http
from puna.registry.credentials import get_hub_authorization
from puna.registry.download import RemoteBlob
from puna.registry.http import Response, Session
from puna.registry.range_reader import RangeReader
from puna.store.draft_head_files import select_draft_head
from puna.store.hub_files import is_auxiliary_header, select_model_files
from puna.store.manifest import is_safe_file_name
from puna.store.names import ModelName
from puna.store.projector_files import select_repository_projector

if TYPE_CHECKING:
    from httpx2 import Headers

    from puna.formats.gguf import GgufHeader

MAX_RESPONSE_BYTES = 64 << 20
MAX_TREE_ENTRIES = 100_000

log = logging.getLogger("puna")


class _Revision(Struct):
    sha: str


class _LfsInfo(Struct):
    oid: str


class _TreeEntry(Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0
    lfs: _LfsInfo | None = None


class HubFile(NamedTuple):
    path: str
    size: int
    oid: str  # the SHA-256 of an LFS file, or the Git blob SHA-1 of any other
    is_lfs: bool

    @property
    def is_gguf(self) -> bool:
        return self.path.lower().endswith(".gguf")

    @property
    def local_name(self) -> str:
        """The path in a local model directory. It omits a GGUF's subdirectory, which only names its type."""
        return PurePosixPath(self.path).name if self.is_gguf else self.path


class HubRepository(Session):
    def __init__(self, name: ModelName) -> None:
        if settings.is_hub_offline():
            raise ModelNotFoundError(f"{name} is not on this machine, and HF_HUB_OFFLINE forbids downloading it.")
        from huggingface_hub import constants

        constants.HF_HUB_DISABLE_TELEMETRY = True
        super().__init__(settings.get_hub_endpoint(), get_hub_authorization())
        self.name = name
        self._api_url = f"{self.base_url}/api/models/{name.repository}"
        self._rejected_authorizations: set[str] = set()
        self._lock = threading.Lock()
        self._gguf_headers: dict[HubFile, GgufHeader] = {}

    @cached_property
    def commit(self) -> str:
        """The commit of the name's revision. All files come from it, even if the repository changes meanwhile."""
        from huggingface_hub import get_session, hf_raise_for_status

        url = f"{self._api_url}/revision/{quote(self.name.revision, safe='')}"

        def fetch_revision(headers: dict[str, str]) -> Any:
            response = get_session().get(url, headers=headers, timeout=http.TIMEOUT_SECONDS)
            hf_raise_for_status(response)
            return response.json()

        return quote(http.call_with_retries(lambda: self._fetch_metadata(fetch_revision, _Revision)).sha, safe="")

    @cached_property
    def files(self) -> dict[str, HubFile]:
        # `HfApi.list_repo_tree` has no timeout, and requires fields that mirrors omit. `paginate` retries by itself.
        from huggingface_hub.utils import paginate  # type: ignore[attr-defined]

        url = f"{self._api_url}/tree/{self.commit}"

        def fetch_tree(headers: dict[str, str]) -> Any:
            entries = paginate(url, {"recursive": "true"}, headers, timeout=http.TIMEOUT_SECONDS)
            return list(islice(entries, MAX_TREE_ENTRIES + 1))

        entries = self._fetch_metadata(fetch_tree, list[_TreeEntry])
        if len(entries) > MAX_TREE_ENTRIES:
            raise RegistryError(f"{self.name}: its file list is over the limit of {MAX_TREE_ENTRIES:,} entries.")
        return {
            entry.path: HubFile(entry.path, entry.size, (entry.lfs or entry).oid, bool(entry.lfs))
            for entry in entries
            if entry.type == "file"
        }

    @cached_property
    def model_files(self) -> list[HubFile]:
        selected_files = [
            self.files[path] for path in select_model_files(self.name, self.files, self.read_file, self._is_auxiliary)
        ]
        for file in selected_files:
            self._require_access(file)
        return selected_files

    @cached_property
    def projector_files(self) -> list[HubFile]:
        """The vision projector of the selected GGUF, if the repository has one."""
        model_file = self.model_files[0]
        path = select_repository_projector(model_file.path, self.files) if model_file.is_gguf else None
        return [self.files[path]] if path and is_safe_file_name(path) else []

    @cached_property
    def draft_head_files(self) -> list[HubFile]:
        """The MTP head or assistant of the selected GGUF, if the repository has one."""
        model_file = self.model_files[0]
        path = select_draft_head(model_file.path, self.files, is_repository=True) if model_file.is_gguf else None
        return [self.files[path]] if path and is_safe_file_name(path) else []

    def get_remote_blob(self, file: HubFile) -> RemoteBlob:
        return RemoteBlob(
            self, f"{self.base_url}/{self.name.repository}/resolve/{self.commit}/{quote(file.path)}", file.size
        )

    def read_file(self, path: str) -> bytes:
        """Download a file of at most MAX_RESPONSE_BYTES, and verify it against its object id."""
        file = self.files[path]
        self._require_access(file)

        def fetch_once() -> bytes:
            data = self.fetch_document(self.get_remote_blob(file).url, MAX_RESPONSE_BYTES)
            hasher = hashlib.sha256(data) if file.is_lfs else hashlib.sha1(b"blob %d\0%b" % (len(data), data))
            if hasher.hexdigest() != file.oid:
                raise http.TransientError(f"{self.name}: {path} failed digest verification. Try again.")
            return data

        return http.call_with_retries(fetch_once)

    def read_gguf_header(self, file: HubFile) -> GgufHeader:
        from puna.formats.gguf import read_header

        if file not in self._gguf_headers:
            self._require_access(file)
            self._gguf_headers[file] = read_header(
                RangeReader(self.get_remote_blob(file)), f"{self.name} ({file.path})"
            )
        return self._gguf_headers[file]

    def authenticate(self, challenge: Response, rejected: str | None) -> bool:
        return self._replace_authorization(rejected, challenge.headers)

    def build_status_error(self, response: Response) -> Exception:
        return self._build_error(response.status, response.headers, http.describe_response(response))

    def _is_auxiliary(self, path: str) -> bool:
        try:
            return is_auxiliary_header(self.read_gguf_header(self.files[path]))
        except UnsupportedError:  # an unknown tensor type, which the support check reports
            return False

    def _require_access(self, file: HubFile) -> None:
        # The Hub lists a gated repository's files to anyone, with their digests masked.
        if not re.fullmatch("[0-9a-f]{64}" if file.is_lfs else "[0-9a-f]{40}", file.oid):
            raise self._build_gated_error()

    def _fetch_metadata[T](self, fetch: Callable[[dict[str, str]], Any], metadata_type: type[T]) -> T:
        """Call `fetch` with the request headers, and translate the exceptions of `huggingface_hub`."""
        import httpx2
        from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

        sent_authorization = self.authorization
        try:
            metadata = fetch(
                {"User-Agent": http.USER_AGENT} | ({"Authorization": sent_authorization} if sent_authorization else {})
            )
            return msgspec.convert(metadata, metadata_type)
        except HfHubHTTPError as error:
            status = error.response.status_code
            headers = error.response.headers
            if status == 401 and self._replace_authorization(sent_authorization, headers):
                return self._fetch_metadata(fetch, metadata_type)
            description = http.describe_status(self.host, status, error.response.reason_phrase, error.response.content)
            if status in http.RETRY_STATUSES:
                raise http.build_retry_error(description, headers) from error
            raise self._build_error(status, headers, description) from error
        except OfflineModeIsEnabled as error:
            raise ModelNotFoundError(
                f"{self.name} is not on this machine, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download."
            ) from error
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise http.UnreachableError(
                f"cannot reach {self.host}: {error}. Check the network, HTTPS_PROXY and SSL_CERT_FILE."
            ) from error
        except (httpx2.UnsupportedProtocol, httpx2.InvalidURL, ImportError) as error:  # ImportError: a SOCKS proxy
            raise RegistryError(f"cannot reach {self.host}: {error} Check HF_ENDPOINT and HTTPS_PROXY.") from error
        except httpx2.HTTPError as error:
            raise http.TransientError(f"the connection to {self.host} failed: {error}. Try again.") from error
        except ValueError as error:
            raise RegistryError(f"{self.host} sent invalid metadata: {error}. Check HF_ENDPOINT.") from error

    def _replace_authorization(self, rejected: str | None, headers: Headers | Message) -> bool:
        """After a 401, switch to a refreshed token, or else to none: a public repository needs no login."""
        if rejected is None or headers.get("X-Error-Code") == "GatedRepo":
            return False
        with self._lock:
            if self.authorization == rejected:  # otherwise another connection has replaced it
                current = get_hub_authorization()
                self._rejected_authorizations.add(rejected)
                self.authorization = None if current in self._rejected_authorizations else current
                if self.authorization is None:
                    log.warning("warning: %s Continuing without a token.", self._describe_rejected_token())
        return True

    def _describe_rejected_token(self) -> str:
        return f"{self.host} rejected your token as expired or invalid. Run `hf auth login`, or set a new HF_TOKEN."

    def _build_error(self, status: int, headers: Headers | Message, description: str) -> Exception:
        code = headers.get("X-Error-Code")
        if code == "GatedRepo":
            return self._build_gated_error()
        if code == "RevisionNotFound":
            return ModelNotFoundError(
                f"{self.name.repository} on {self.host} has no revision {self.name.revision!r}. "
                "Write a branch, a tag or a commit after the @."
            )
        if code != "RepoNotFound" and status not in (401, 404):
            return RegistryError(f"{self.name}: {description}")
        if self._rejected_authorizations and not self.authorization:
            return RegistryError(f"{self.name} is private or does not exist, and {self._describe_rejected_token()}")
        private_hint = "check that HF_TOKEN is valid and may read it" if self.authorization else "set HF_TOKEN"
        return ModelNotFoundError(
            f"{self.name} was not found on {self.host}. Check the name. If it is private, {private_hint}."
        )

    def _build_gated_error(self) -> RegistryError:
        page = f"{self.base_url}/{self.name.repository}"
        if self.authorization:
            return RegistryError(
                f"{self.name} is gated, and your token has no access to it. Accept its terms at {page} with the "
                "token's account, and check that HF_TOKEN may read gated repositories."
            )
        if self._rejected_authorizations:
            return RegistryError(f"{self.name} is gated, and {self._describe_rejected_token()}")
        return RegistryError(
            f"{self.name} is gated. Accept its terms at {page}, then set HF_TOKEN to a token from "
            f"{self.base_url}/settings/tokens."
        )
