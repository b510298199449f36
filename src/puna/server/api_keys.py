"""API keys and their scopes: the file of named keys, and the server's lookup of a client's key."""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from puna.errors import DiskError, ForbiddenError, RequestError
from puna.files import atomic_write
from puna.system.file_io import copy_permissions

log = logging.getLogger("puna")

KeyScope = Literal["inference", "models", "metrics"]
ALL_SCOPES: tuple[KeyScope, ...] = get_args(KeyScope)

_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}\Z"
_MANAGEMENT_ROUTES = ("pull", "push", "create", "copy", "delete", "check", "blobs/{digest}")
_LISTING_ROUTES = ("/api/tags", "/api/ps", "/api/show", "/api/fit", "/v1/models", "/v1/models/{model:path}")
# A key needs one of a route's scopes. A route that is not listed needs `inference`.
_SCOPES_BY_ROUTE: dict[str, tuple[KeyScope, ...]] = {
    **{f"/api/{name}": ("models",) for name in _MANAGEMENT_ROUTES},
    **dict.fromkeys(_LISTING_ROUTES, ("inference", "models")),
    **dict.fromkeys(("/metrics", "/api/stats"), ("metrics",)),
    **dict.fromkeys(("/", "/health", "/api/version", "/api/status", "/openapi.json"), ALL_SCOPES),
}


class ApiKey(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=_NAME_PATTERN)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    scopes: Annotated[tuple[KeyScope, ...], Meta(min_length=1)]

    def require_access(self, route: str) -> None:
        """Raise ForbiddenError unless `scopes` allows the route whose path template is `route`."""
        accepted_scopes = _SCOPES_BY_ROUTE.get(route, ("inference",))
        if set(accepted_scopes).isdisjoint(self.scopes):
            raise ForbiddenError(
                f"the API key {self.name} lacks the scope `{accepted_scopes[0]}`, which {route} requires. "
                "Send a key with that scope."
            )


class _KeyFile(Struct, forbid_unknown_fields=True):
    keys: list[ApiKey]


def hash_secret(secret: bytes) -> str:
    """A stored key has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret).hexdigest()


def read_keys(path: Path) -> list[ApiKey]:
    content = _read_key_file(path)
    if content is None:
        raise RequestError(f"{path}: the API key file does not exist. Create it with `puna keys add NAME`.")
    return _parse_keys(content, path)


def add_key(path: Path, name: str, scopes: Sequence[KeyScope]) -> str:
    """Generate a key, store its hash in `path`, and return the key."""
    if not re.match(_NAME_PATTERN, name):
        raise RequestError(f"invalid key name {name!r}. Use a letter or digit, then at most 63 of those or `_.@-`.")
    if not scopes:
        raise RequestError(f"a key needs at least one scope: {', '.join(ALL_SCOPES)}.")
    secret = f"puna-{secrets.token_hex(32)}"
    with _edit_keys(path) as keys:
        if any(key.name == name for key in keys):
            raise RequestError(f"{path}: a key named {name} exists. Choose another name, or remove that key first.")
        keys.append(ApiKey(name, hash_secret(secret.encode()), tuple(dict.fromkeys(scopes))))
    return secret


def remove_key(path: Path, name: str) -> None:
    with _edit_keys(path) as keys:
        if all(key.name != name for key in keys):
            raise RequestError(f"{path}: no key is named {name!r}. `puna keys list` shows the names.")
        keys[:] = [key for key in keys if key.name != name]


@contextmanager
def _edit_keys(path: Path) -> Iterator[list[ApiKey]]:
    """Yield the keys in `path` under a file lock, and write the modified list back atomically."""
    from filelock import FileLock

    path = path.resolve()
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            previous_stat = path.stat() if path.exists() else None
            keys = read_keys(path) if previous_stat else []
            yield keys
            with atomic_write(path, mode=0o600) as file:
                file.write(msgspec.json.format(msgspec.json.encode(_KeyFile(keys))) + b"\n")
                if previous_stat:  # the server's user must still be able to read the file
                    copy_permissions(previous_stat, file.fileno())
    except OSError as error:
        raise DiskError(f"{path}: cannot write it: {error.strerror}. Check the directory's permissions.") from None


def _read_key_file(path: Path) -> bytes | None:
    """Return None if `path` does not exist."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RequestError(f"{path}: cannot read the API keys: {error.strerror}. Check its permissions.") from None


def _parse_keys(content: bytes, path: Path) -> list[ApiKey]:
    try:
        keys = msgspec.json.decode(content, type=_KeyFile).keys
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{path}: invalid API key file: {error}. Correct it, or delete it.") from None
    if not len(keys) == len({key.name for key in keys}) == len({key.sha256 for key in keys}):
        raise RequestError(f"{path}: two API keys have the same `name` or `sha256`. Delete one of the entries.")
    return keys


class KeyRing:
    """The keys that a server accepts: `full_access_secrets`, and the current contents of `key_file`."""

    def __init__(self, full_access_secrets: Sequence[str], key_file: Path | None = None) -> None:
        self.requires_key = bool(full_access_secrets or key_file)  # also if `key_file` has no keys
        self._key_file = key_file
        # A name in the file cannot contain a colon, so these names are unique.
        self._static_keys = [
            ApiKey(f"env:{number}", hash_secret(secret.encode()), ALL_SCOPES)
            for number, secret in enumerate(full_access_secrets, 1)
        ]
        self._file_content = _read_key_file(key_file) if key_file else None
        self._reload_error = ""
        self._index_keys(read_keys(key_file) if key_file else [])

    def find_key(self, secret: bytes) -> ApiKey | None:
        """The lookup compares hashes, so its duration reveals nothing about a key."""
        if self._key_file:
            self._reload_keys(self._key_file)
        return self._keys_by_hash.get(hash_secret(secret))

    def _index_keys(self, file_keys: Sequence[ApiKey]) -> None:
        self._keys_by_hash = {key.sha256: key for key in (*file_keys, *self._static_keys)}

    def _reload_keys(self, path: Path) -> None:
        """Compare the file's bytes, since a timestamp can miss an edit. A deleted file revokes all of its keys."""
        try:
            content = _read_key_file(path)
            if content != self._file_content:
                keys = [] if content is None else _parse_keys(content, path)
                self._index_keys(keys)
                self._file_content = content
                log.info("%s: loaded %d API keys", path, len(keys))
            self._reload_error = ""
        except RequestError as error:
            if str(error) != self._reload_error:
                log.error("%s The previous keys remain in effect.", error)
            self._reload_error = str(error)
