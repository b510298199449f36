"""The manifest and the config blob of a stored model, as Ollama writes them."""

import hashlib
import re
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from puna.errors import ModelFileError

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
OCI_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
MAX_MANIFEST_BYTES = 4 << 20
MAX_TEXT_LAYER_BYTES = 16 << 20
MAX_LAYERS = 16384

DIGEST_PATTERN = r"\Asha256[:-][0-9a-f]{64}\Z"
_FILE_NAME = re.compile(r"(?:\w[\w .+=@-]{0,200}/){0,3}\w[\w .+=@-]{0,200}")


class MediaType(StrEnum):
    """The media types that puna reads. Layers of any other type are kept and skipped."""

    CONFIG = "application/vnd.docker.container.image.v1+json"
    MODEL = "application/vnd.ollama.image.model"
    PROJECTOR = "application/vnd.ollama.image.projector"
    ADAPTER = "application/vnd.ollama.image.adapter"
    DRAFT = "application/vnd.ollama.image.draft"
    TEMPLATE = "application/vnd.ollama.image.template"
    LEGACY_TEMPLATE = "application/vnd.ollama.image.prompt"
    SYSTEM = "application/vnd.ollama.image.system"
    LICENSE = "application/vnd.ollama.image.license"
    PARAMETERS = "application/vnd.ollama.image.params"
    MESSAGES = "application/vnd.ollama.image.messages"
    FILE = "application/vnd.puna.image.file"  # one named file of a model directory


def compute_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def is_safe_file_name(name: str) -> bool:
    """Whether `name` is a relative path that cannot escape its directory."""
    return bool(_FILE_NAME.fullmatch(name))


class Layer(Struct, frozen=True, omit_defaults=True, rename="camel"):
    media_type: str
    digest: Annotated[str, Meta(pattern=DIGEST_PATTERN)]
    size: Annotated[int, Meta(ge=0, lt=1 << 50)]
    source: str = field(default="", name="from")  # the model that the layer was inherited from
    name: str = ""

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "digest", self.digest.replace("-", ":"))
        if self.media_type == MediaType.FILE and not is_safe_file_name(self.name):
            raise ValueError(f"{self.name[:200]!r} is not a file name inside the model directory")

    @property
    def label(self) -> str:
        """The layer's name in messages, such as `template`, `model` or `config.json`."""
        return self.name or ("config" if self.media_type == MediaType.CONFIG else self.media_type.rpartition(".")[2])


class Manifest(Struct, frozen=True, kw_only=True, rename="camel"):
    schema_version: int = 2
    media_type: str = MANIFEST_TYPE
    config: Layer
    layers: Annotated[tuple[Layer, ...], Meta(max_length=MAX_LAYERS)] | None = ()  # Go encodes an empty slice as null

    @property
    def blobs(self) -> list[Layer]:
        """The layers and then the config, with duplicate digests removed."""
        return list({layer.digest: layer for layer in (*(self.layers or ()), self.config)}.values())

    @property
    def size(self) -> int:
        return sum(layer.size for layer in (*(self.layers or ()), self.config))

    def filter_layers(self, *media_types: MediaType) -> list[Layer]:
        return [layer for layer in self.layers or () if layer.media_type in media_types]


class ModelConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The config blob: metadata that a listing shows without opening the weights."""

    model_format: str = ""
    model_family: str = ""
    model_families: tuple[str, ...] | None = None
    model_type: str = ""  # the parameter count: 134.52M
    file_type: str = ""  # Q4_K_M
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    capabilities: tuple[str, ...] | None = None
    generation_defaults: dict[str, Any] | None = None  # sampling defaults, by option name
    remote_host: str = ""
    architecture: str = ""
    os: str = ""


def decode_json[T](data: bytes, target_type: type[T], description: str) -> T:
    try:
        return msgspec.json.decode(data, type=target_type)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ModelFileError(f"{description} is not valid: {error if data else 'it is empty'}.") from error


def parse_manifest(data: bytes, origin: str) -> Manifest:
    if len(data) > MAX_MANIFEST_BYTES:
        raise ModelFileError(f"{origin}: the manifest is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
    return decode_json(data, Manifest, f"{origin}: the manifest")
