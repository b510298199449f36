"""`puna check`: detects corruption in model files, directories and stored models, and lists what it cannot verify."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from puna.checkpoint import Checkpoint, open_checkpoint
from puna.checkpoint.hf_directory import open_hf_directory
from puna.checkpoint.integrity.checksums import TensorChecksums, get_embedded_digests
from puna.checkpoint.loader import is_hf_model
from puna.checkpoint.projector import build_vision_model
from puna.errors import ModelFileError, PunaError, RequestError, UnsupportedError, UnsupportedTensorTypeError
from puna.formats import checksum
from puna.formats.file_type import HUB_FILE_TYPES, read_file_type
from puna.formats.gguf import SPLIT_KEYS, GgufSet, Metadata, find_ggufs, keys, read_gguf_set
from puna.formats.hub_adapter import find_adapter_weights
from puna.formats.model_directory import MODEL_CONFIG, find_weights, is_hub_adapter, resolve_snapshot
from puna.formats.tensor import Tensor
from puna.formats.weights import read_weight_file
from puna.models.build import build_graph
from puna.models.families import FAMILIES
from puna.protocol import Progress
from puna.store import ProgressCallback, ResolvedModel, Store, StoredModel, ignore_progress, resolve_local_model
from puna.store.hub_digests import find_expected_sha256
from puna.store.layout import parse_blob_digest, translate_disk_errors
from puna.tools.chat_lint import lint_chat_template
from puna.tools.diff import get_content_metadata
from puna.tools.file_hasher import FileHasher
from puna.tools.split_layout import build_llama_cpp_layouts, build_original_layout
from puna.tools.tensor_scan import scan_tensor

_SHA256 = re.compile(r"[0-9a-f]{64}")
_SHAPES_NOT_CHECKED = "its shapes: this is not a complete model, so it has no architecture to compare with"


class CheckResult(Struct):
    """The result for one target. `puna check --json` prints it, so the encoded names are public."""

    target: str
    ok: bool = True
    errors: list[str] = field(default_factory=list, name="damage")
    warnings: list[str] = []
    verified: list[str] = field(default_factory=list, name="proved")
    unverified: list[str] = field(default_factory=list, name="unproved")
    sha256: dict[str, str] = {}  # by file path
    content_digest: str | None = None


def check_models(
    targets: Sequence[str], sha256: str | None = None, report: ProgressCallback = ignore_progress
) -> Iterator[CheckResult]:
    """Check each of `targets`, or every stored model if there are none. `sha256` is one target's published digest."""
    published_sha256 = None if sha256 is None else _parse_published_sha256(sha256, targets)
    store = Store()
    with FileHasher() as hasher:
        if not targets:
            listing = store.list_models()
            yield from (CheckResult(str(store.root), ok=False, errors=[problem]) for problem in listing.problems)
            yield from (
                _ModelChecker(str(model.name), hasher, report).check_stored(store, model) for model in listing.models
            )
        for target in targets:
            path = Path(os.path.expanduser(target))  # noqa: PTH111
            for reference in _list_ggufs(path) or [target]:
                yield _ModelChecker(reference, hasher, report, published_sha256).check_target(store)


def check_stored_model(name: str) -> CheckResult:
    """Check a stored model. `name` is never treated as a path, so the server may expose this."""
    store = Store()
    with FileHasher() as hasher:
        return _ModelChecker(name, hasher, ignore_progress).check_stored(store, store.get_model(name))


def _parse_published_sha256(text: str, targets: Sequence[str]) -> str:
    if len(targets) != 1:
        raise RequestError(f"--sha256 requires exactly one target, got {len(targets)}.")
    digest = text.strip().lower().removeprefix("sha256:").removeprefix("sha256-")
    if not _SHA256.fullmatch(digest):
        raise RequestError(f"--sha256: {text[:80]!r} is not a SHA-256 digest. Expected 64 hex digits.")
    return digest


def _list_ggufs(directory: Path) -> list[str]:
    """Return the GGUFs in `directory`, or nothing if it is a Hugging Face model or adapter."""
    with suppress(OSError, PunaError):  # Checking the directory itself reports these errors.
        directory = resolve_snapshot(directory)
        if not is_hub_adapter(directory) and not ((directory / MODEL_CONFIG).exists() and find_weights(directory)):
            return [str(path.absolute() if path.parent == Path() else path) for path in find_ggufs(directory)]
    return []


class _ModelChecker:
    """Builds the `CheckResult` of one target. Files are hashed in the background while tensors are scanned."""

    def __init__(
        self, target: str, hasher: FileHasher, report: ProgressCallback, published_sha256: str | None = None
    ) -> None:
        self._result = CheckResult(target)
        self._hasher = hasher
        self._report = report
        self._published_sha256 = published_sha256
        self._files: list[Path] = []
        self._gguf_set: GgufSet | None = None
        self._tensor_count = 0
        self._unverified_counts: Counter[str] = Counter()  # tensors without a checksum, by file
        self._scan_warnings: list[tuple[str, str]] = []  # (file, warning)
        self._verified_files: set[str] = set()

    def check_target(self, store: Store) -> CheckResult:
        target = self._result.target
        with self._record_errors():
            try:
                resolved_model = resolve_local_model(target, store, with_base=False)
            except ModelFileError:  # a stored model with a corrupt layer
                return self.check_stored(store, store.get_model(target))
            model = None if Path(target).expanduser().exists() else store.find_model(target)
            if model:
                return self.check_stored(store, model)
            self._check_weights(Path(resolved_model.weights), resolved_model)
        return self._finalize_result()

    def check_stored(self, store: Store, model: StoredModel) -> CheckResult:
        layers = {}
        for layer in model.manifest.blobs:
            with self._record_errors():
                path = store.get_blob_path(model, layer)
                layers[path] = layer
                self._hasher.submit(path)
        read_error = None
        try:
            resolved_model = store.resolve_model(model)
            self._check_weights(Path(resolved_model.weights), resolved_model)
        except PunaError as error:
            read_error = error
        layer_errors = []
        for path, layer in layers.items():
            with self._record_errors():
                if f"sha256:{self._hasher.get_sha256(path)}" != layer.digest:
                    layer_errors.append(
                        f"{model.name}: its {layer.label} layer, {layer.digest}, is corrupt. "
                        f"Run `puna pull {model.name}`, or create the model again."
                    )
        self._result.errors[:0] = layer_errors
        if read_error and not self._result.errors:
            self._result.errors.append(str(read_error))
        if len(layers) == len({layer.digest for layer in model.manifest.blobs}) and not layer_errors:
            self._result.verified.append(f"all {len(layers)} layers match the digests in the manifest")
        return self._finalize_result(has_checked_layers=True)

    def _check_weights(self, path: Path, resolved_model: ResolvedModel) -> None:
        adapters = [Path(adapter) for adapter in resolved_model.adapters]
        path = resolve_snapshot(path) if path.is_dir() else path
        if path.is_dir() and is_hub_adapter(path):
            return self._check_weight_files([find_adapter_weights(path)], _SHAPES_NOT_CHECKED)
        if path.is_file() and path.suffix.lower() != ".gguf" and read_file_type(path) in HUB_FILE_TYPES:
            return self._check_weight_files([path], _SHAPES_NOT_CHECKED)
        check_files = self._check_hf_directory if path.is_dir() and is_hf_model(path) else self._check_gguf
        if not check_files(path):
            return None
        if not self._result.errors:
            self._check_model(open_checkpoint(path, adapters, resolved_model.projector_path), resolved_model)
        for extra_path in (*resolved_model.adapters, *resolved_model.projectors):
            gguf_set = read_gguf_set(Path(extra_path))
            self._scan_extra_tensors(gguf_set.tensors, get_embedded_digests(gguf_set))

    def _scan_extra_tensors(self, tensors: Mapping[str, Tensor], expected: Mapping[str, str]) -> None:
        """Scan the tensors of an adapter or a vision tower."""
        self._result.errors += [
            f"{tensor.origin}: tensor {name} is corrupt: {corruption}."
            for name, tensor in tensors.items()
            if (corruption := scan_tensor(name, tensor, expected.get(name)).corruption)
        ]

    def _check_hf_directory(self, path: Path) -> bool:
        """Scan a Hugging Face directory, and return whether puna supports its model."""
        try:
            checkpoint = open_hf_directory([path])
        except UnsupportedError as error:
            weights = find_weights(path)
            self._check_weight_files(weights.paths if weights else [], f"that it runs: {error}")
            return False
        self._start_hashing(checkpoint.files)
        self._check_checksummed_tensors(
            checkpoint.metadata, checkpoint.tensors, [TensorChecksums(checkpoint.files, checkpoint.tensors, {})]
        )
        if checkpoint.projector:
            self._scan_extra_tensors(checkpoint.projector.tensors, {})
        return True

    def _check_gguf(self, path: Path) -> bool:
        """Scan a GGUF or a split GGUF, and return whether it is a model rather than, say, an adapter."""
        if path.is_file():
            self._start_hashing([path])
        try:
            gguf_set = self._gguf_set = read_gguf_set(path)
        except UnsupportedTensorTypeError as error:
            self._result.unverified.append(f"its tensors: {error}")
            return False
        first_part = gguf_set.parts[0]
        self._files.clear()
        self._start_hashing([part.path for part in gguf_set.parts])
        embedded_digests = get_embedded_digests(gguf_set)
        if stale_count := len(checksum.parse_metadata(gguf_set.metadata)) - len(embedded_digests):
            self._result.warnings.append(
                f"{stale_count} checksums are stale, since another tool changed the type or shape of their tensors. "
                "`puna repair FILE OUT --reseal` writes new ones."
            )
        if first_part.duplicate_keys:
            self._result.warnings.append(
                f"strict readers reject its duplicate keys: {', '.join(first_part.duplicate_keys[:8])}. "
                "`puna repair FILE OUT` keeps one of each."
            )
        if len(gguf_set.parts) == 1 and first_part.metadata.get(keys.SPLIT_COUNT, 0) not in (0, 1):
            self._result.warnings.append(
                "it is complete, but has stale split keys. `puna repair FILE OUT` removes them."
            )
        checksum_sets = [TensorChecksums([part.path], part.tensors, embedded_digests) for part in gguf_set.parts]
        self._check_checksummed_tensors(gguf_set.metadata, gguf_set.tensors, checksum_sets)
        return bool(gguf_set.tensor_infos) and gguf_set.metadata.get(keys.TYPE, "model") == "model"

    def _check_checksummed_tensors(
        self, metadata: Metadata, tensors: Mapping[str, Tensor], checksum_sets: Sequence[TensorChecksums]
    ) -> None:
        # Sidecar checksums are used only to identify the corrupt tensor in a blob that fails its SHA-256.
        failed = [
            checksums for checksums in checksum_sets if checksums.sidecar_digests and not self._is_intact(checksums)
        ]
        recorded = {name: digest for checksums in failed for name, digest in checksums.sidecar_digests.items()}
        digests = self._check_tensors(metadata, tensors, {**recorded, **checksum_sets[0].embedded_digests})
        for checksums in filter(self._is_intact, checksum_sets):
            checksums.save_digests({name: digests[name] for name in checksums.tensors})

    def _is_intact(self, checksums: TensorChecksums) -> bool:
        return all(
            f"sha256:{self._hasher.get_sha256(file)}" == digest for file, digest in checksums.blob_digests.items()
        )

    def _check_weight_files(self, files: Sequence[Path], unverified: str) -> None:
        self._start_hashing(files)
        tensors = {name: tensor for file in files for name, tensor in read_weight_file(file).items()}
        self._check_tensors(Metadata(), tensors, {})
        self._result.unverified.append(unverified)

    def _start_hashing(self, files: Sequence[Path]) -> None:
        self._files += files
        for file in files:
            self._hasher.submit(file)

    def _check_tensors(
        self, metadata: Metadata, tensors: Mapping[str, Tensor], expected: Mapping[str, str]
    ) -> dict[str, str]:
        """Scan `tensors` against the `expected` checksums, and return their actual digests."""
        digests = {}
        completed_bytes = 0
        total_bytes = sum(tensor.nbytes for tensor in tensors.values())
        for name, tensor in tensors.items():
            scan_result = scan_tensor(name, tensor, expected.get(name))
            digests[name] = scan_result.digest
            if scan_result.corruption:
                self._result.errors.append(f"{tensor.origin}: tensor {name} is corrupt: {scan_result.corruption}.")
            self._scan_warnings += [(tensor.origin, f"tensor {name}: {warning}") for warning in scan_result.warnings]
            if name not in expected:
                self._unverified_counts[tensor.origin] += 1
            completed_bytes += tensor.nbytes
            self._report(Progress(f"checking {self._result.target}", total=total_bytes, completed=completed_bytes))
        self._tensor_count = len(tensors)
        if expected and not self._result.errors:
            self._result.verified.append(f"{len(expected)} of {len(tensors)} tensors match their checksums")
        self._result.content_digest = _compute_content_digest(metadata, tensors, digests)
        return digests

    def _check_model(self, checkpoint: Checkpoint, resolved_model: ResolvedModel) -> None:
        self._result.warnings += checkpoint.notes
        if checkpoint.architecture and checkpoint.architecture not in FAMILIES:
            self._result.unverified.append(f"its shapes: puna does not define architecture {checkpoint.architecture!r}")
            return
        try:
            build_graph(checkpoint.metadata, checkpoint.tensors)
            self._result.verified.append(f"its tensors have the names and shapes of a {checkpoint.architecture} model")
            self._result.warnings += lint_chat_template(checkpoint.metadata, checkpoint.origin, resolved_model)
        except UnsupportedError as error:
            self._result.unverified.append(f"that it runs: {error}")
        if checkpoint.projector_error:
            self._result.unverified.append(f"that it accepts images: {checkpoint.projector_error}")
        elif checkpoint.projector:
            self._check_projector(checkpoint)

    def _check_projector(self, checkpoint: Checkpoint) -> None:
        try:
            tower = build_vision_model(checkpoint).config.tower
            self._result.verified.append(f"its {tower.projector_type} vision tower has the expected names and shapes")
        except UnsupportedError as error:
            self._result.unverified.append(f"that it accepts images: {error}")

    def _finalize_result(self, has_checked_layers: bool = False) -> CheckResult:
        result = self._result
        with self._record_errors():
            result.sha256 = {str(file): self._hasher.get_sha256(file) for file in self._files}
            self._compare_with_blob_names(has_checked_layers)
            if self._published_sha256 and self._files:
                self._compare_with_published(self._published_sha256)
        if not result.errors:
            result.warnings += [warning for file, warning in self._scan_warnings if file not in self._verified_files]
            unverified_count = sum(
                count for file, count in self._unverified_counts.items() if file not in self._verified_files
            )
            if unverified_count:
                result.unverified.append(
                    f"that every bit is correct: {unverified_count} of {self._tensor_count} tensors have no checksum, "
                    "and the scan misses small changes. Compare with a published digest (--sha256) or a valid copy "
                    "(`puna diff`)."
                )
            elif self._tensor_count and not self._verified_files.issuperset(result.sha256):
                result.unverified.append("that the metadata is unchanged: checksums cover only the tensors")
        result.ok = not result.errors
        return result

    def _compare_with_blob_names(self, is_reported: bool) -> None:
        """Verify files that are named by their SHA-256, as in the store and the Hub cache.

        With `is_reported`, the outcome is already in the result, so only `_verified_files` is updated.
        """
        for file, digest in self._result.sha256.items():
            path = Path(file)
            blob_name = parse_blob_digest(path) or find_expected_sha256(path) or path.resolve().name
            expected = blob_name.removeprefix("sha256:")
            if expected == digest:
                self._verified_files.add(file)
            if is_reported or not _SHA256.fullmatch(expected):
                continue
            if expected == digest:
                self._result.verified.append(f"{path.name} has the SHA-256 that it is stored under")
            else:
                self._result.errors.append(f"{file}: it is stored under the SHA-256 {expected}, but has {digest}.")

    def _compare_with_published(self, published_sha256: str) -> None:
        """Accept the digest of any one file, or of any merged form of a split GGUF."""
        result = self._result
        if files := [file for file, digest in result.sha256.items() if digest == published_sha256]:
            self._verified_files.update(files)
            result.verified.append(f"{Path(files[0]).name} has the published SHA-256")
            return
        if gguf_set := self._gguf_set:
            current_layout, legacy_layout = build_llama_cpp_layouts(gguf_set)
            layouts = [
                ("as llama-gguf-split merges it", current_layout),
                ("as older llama-gguf-split merges it", legacy_layout),
            ]
            if any(key in gguf_set.parts[0].metadata for key in SPLIT_KEYS):
                layouts.insert(0, ("as one file without split keys", build_original_layout(gguf_set, gguf_set.tensors)))
            for description, layout in layouts:
                if layout.compute_sha256() == published_sha256:
                    self._verified_files.update(result.sha256)
                    result.verified.append(f"it has the published SHA-256, {description}")
                    return
        result.errors.append(f"{result.target}: its SHA-256 does not match the published {published_sha256}.")

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            with translate_disk_errors(Path(self._result.target)):
                yield
        except PunaError as error:
            self._result.errors.append(str(error))


def _compute_content_digest(metadata: Metadata, tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> str:
    """Return a digest of metadata and tensors that is independent of their order and of splitting."""
    hasher = hashlib.sha256()
    for key, value in sorted(get_content_metadata(metadata).items()):
        hasher.update(f"{key!a} {value.type.name} {len(value.data)}\n".encode() + value.data)
    for name in sorted(tensors):
        hasher.update(f"{checksum.format_entry(name, tensors[name], digests[name])!a}\n".encode())
    return hasher.hexdigest()[:32]
