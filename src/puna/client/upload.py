"""`puna create` on a server with a different store. Files are uploaded as blobs, as Ollama's client does."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from puna.client.transport import Transport
from puna.convert.options import QuantTuning
from puna.errors import ModelNotFoundError, RequestError
from puna.formats.file_type import FileType, read_file_type
from puna.formats.gguf import read_gguf_set
from puna.formats.hub_adapter import find_adapter_weights
from puna.formats.model_directory import ADAPTER_CONFIG, MODEL_CONFIG, find_weights, read_adapter_base, resolve_snapshot
from puna.formats.modelfile import Modelfile
from puna.protocol import Json, Progress
from puna.store import ProgressCallback
from puna.store.hub_files import CONFIG_FILES
from puna.store.resolver import is_path, resolve_path
from puna.store.store import compute_file_digest


def create_remote_model(
    transport: Transport,
    name: str,
    modelfile: Modelfile,
    report: ProgressCallback,
    *,
    quantize: str | None,
    imatrix: Path | None,
    tuning: QuantTuning,
    trial: bool,
) -> None:
    sources = list(modelfile.sources)
    adapters = list(modelfile.adapters)
    first_path = Path(sources[0])
    base = read_adapter_base(first_path) if first_path.exists() else None
    if base:  # FROM names an adapter
        adapters.insert(0, sources[0])
        sources[0] = base
    unsupported = {
        "an importance matrix": imatrix,
        "--calibrate, --target-size or --tensor-type": tuning != QuantTuning(),
        "a DRAFT's files": modelfile.draft and is_path(modelfile.draft),
        "more than one adapter": len(adapters) > 1,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise RequestError(
                f"{transport.address} cannot be sent {feature} from this machine. Run `puna create` on the server."
            )
    for note in modelfile.warnings:
        report(Progress(f"note: {note}"))
    is_name = len(sources) == 1 and not is_path(sources[0])
    files: dict[str, Path] = {}
    if not is_name:
        for source in sources:
            files |= _list_model_files(source, is_adapter=False)
        if len(sources) == 1:
            for projector in resolve_path(Path(sources[0]).expanduser(), name).projectors:
                files |= _list_model_files(projector, is_adapter=False)
    adapter_files = _list_model_files(adapters[0], is_adapter=True) if adapters else {}
    body: Json = {
        "model": name,
        "from": sources[0] if is_name else "",
        "files": _upload_files(transport, files, report),
        "adapters": _upload_files(transport, adapter_files, report),
        "quantize": quantize,
        "license": list(modelfile.licenses),
        "parameters": msgspec.to_builtins(modelfile.parameters),
        "messages": [{"role": message.role, "content": message.content} for message in modelfile.messages],
        **{key: getattr(modelfile, key) for key in ("draft", "template", "system", "renderer", "parser", "requires")},
    }
    body = {key: value for key, value in body.items() if value}
    if not trial:
        body["trial"] = False
    transport.stream_progress("/api/create", body, report)


def _list_model_files(source: str, *, is_adapter: bool) -> dict[str, Path]:
    """Return the weight and config files of `source` by their names on the server. Other files are never sent."""
    path = Path(source).expanduser()
    if not path.exists():
        raise ModelNotFoundError(f"{source}: no such file or directory. Check the path.")
    path = resolve_snapshot(path) if path.is_dir() else path
    directory = path if path.is_dir() else path.parent
    has_config = (directory / (ADAPTER_CONFIG if is_adapter else MODEL_CONFIG)).exists()
    if has_config and (path.is_dir() or read_file_type(path) is not FileType.GGUF):
        if is_adapter:
            weight_files = {"adapter_model.safetensors": find_adapter_weights(path)}
            return _list_config_files(directory, MODEL_CONFIG) | weight_files
        if weights := find_weights(path):
            return _list_config_files(directory, ADAPTER_CONFIG) | _assign_shard_names(weights.paths)
    return {re.sub(r"\W", "_", part.path.stem)[-150:] + ".gguf": part.path for part in read_gguf_set(path).parts}


def _list_config_files(directory: Path, excluded_name: str) -> dict[str, Path]:
    files = {file.relative_to(directory).as_posix(): file for file in (*directory.glob("*"), *directory.glob("*/*"))}
    return {name: file for name, file in files.items() if name != excluded_name and CONFIG_FILES.fullmatch(name)}


def _assign_shard_names(paths: Sequence[Path]) -> dict[str, Path]:
    count = len(paths)
    return {f"model-{number:05}-of-{count:05}{paths[0].suffix}": path for number, path in enumerate(paths, start=1)}


def _upload_files(transport: Transport, files: dict[str, Path], report: ProgressCallback) -> dict[str, str]:
    """Upload `files`, and return the digest of each by name."""
    digests = {}
    sizes = [file.stat().st_size for file in files.values()]
    for index, (name, file) in enumerate(files.items()):
        report(Progress("uploading files", total=sum(sizes), completed=sum(sizes[:index])))
        digests[name] = compute_file_digest(file)
        transport.upload_blob(file, digests[name])
    if files:
        report(Progress("uploading files", total=sum(sizes), completed=sum(sizes)))
    return digests
