"""Registry credentials: Basic logins, Ollama's ed25519 key, and Hugging Face tokens."""

import base64
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from puna import settings
from puna.errors import RegistryError, RequestError
from puna.files import atomic_write
from puna.store.layout import translate_disk_errors
from puna.store.manifest import decode_json

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class _DockerLogin(Struct):
    auth: str = ""


class _DockerConfig(Struct):
    auths: dict[str, _DockerLogin] | None = None


def get_basic_authorization(host: str) -> str | None:
    """Return the Authorization header for `host`, from PUNA_REGISTRY_LOGIN or else from `docker login`."""
    if text := settings.get_registry_login():
        login, _, login_host = text.rpartition("@")
        if ":" not in login:
            raise RequestError("PUNA_REGISTRY_LOGIN is not valid. Expected USER:PASSWORD@HOST.")
        if login_host.lower() == host:
            return f"Basic {base64.b64encode(login.encode()).decode()}"
    path = settings.get_docker_config_path()
    config = decode_json((_read_text(path) or "{}").encode(), _DockerConfig, str(path))
    for address, saved_login in (config.auths or {}).items():
        if saved_login.auth and address.split("://")[-1].partition("/")[0].lower() == host:
            return f"Basic {saved_login.auth.strip()}"
    return None


def get_hub_authorization() -> str | None:
    """Return the Hub's Authorization header. `huggingface_hub` finds the token, and refreshes an OAuth login."""
    from huggingface_hub.errors import OIDCError
    from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

    try:
        token = get_token_to_send(None)
    except (OIDCError, OSError, ValueError) as error:
        raise RegistryError(f"cannot get the Hugging Face token: {error}. Run `hf auth login`.") from error
    token = (token or "").removeprefix("\N{BYTE ORDER MARK}")
    if not (token.isascii() and token.isprintable()):
        raise RequestError(
            "the Hugging Face token contains non-ASCII or control characters. Copy it into HF_TOKEN again."
        )
    return f"Bearer {token}" if token else None


def get_key_path() -> Path:
    return Path.home() / ".ollama" / "id_ed25519"


def get_public_key() -> str:
    """Return the public key in OpenSSH format: `ssh-ed25519 AAAA...`."""
    return _format_public_key(_load_private_key())


def sign_request(url: str) -> str:
    """Return the signed Authorization header for a token request to Ollama's registry at `url`."""
    key = _load_private_key()
    empty_body_digest = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
    signature = key.sign(f"GET,{url},{empty_body_digest}".encode())
    return f"{_format_public_key(key).split()[1]}:{base64.b64encode(signature).decode()}"


def _format_public_key(key: Ed25519PrivateKey) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _load_private_key() -> Ed25519PrivateKey:
    """Load Ollama's private key, and generate it if it does not exist."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization as keys
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    path = get_key_path()
    with translate_disk_errors(path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            new_key = Ed25519PrivateKey.generate()
            with atomic_write(path, mode=0o600) as file:
                file.write(new_key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.OpenSSH, keys.NoEncryption()))
            with atomic_write(path.with_suffix(".pub")) as file:
                file.write(f"{_format_public_key(new_key)}\n".encode())
        data = path.read_bytes()
    try:
        key = keys.load_ssh_private_key(data, None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    except ValueError, TypeError, UnsupportedAlgorithm:
        pass
    raise RegistryError(f"{path} is not an ed25519 key without a passphrase. Move it, and puna generates a new one.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError:
        return ""
