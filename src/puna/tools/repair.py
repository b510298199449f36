"""`puna repair`: writes a copy of a GGUF that strict readers accept, replacing corrupt tensors from a reference."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from puna import settings
from puna.checkpoint.duplicate_keys import resolve_duplicate_keys
from puna.checkpoint.integrity.checksums import get_embedded_digests
from puna.convert.output import GgufLayout, require_new_path, write_and_verify
from puna.convert.quantize import quantize_tensors
from puna.errors import ModelFileError, RequestError
from puna.formats import checksum
from puna.formats.checksum_io import add_checksums
from puna.formats.file_tensor import FileTensor
from puna.formats.gguf import GgufFile, GgufSet, Metadata, MetadataValue, ValueType, keys, read_gguf_set, read_header
from puna.formats.open_file import OpenFile
from puna.formats.tensor import Tensor
from puna.protocol import Progress
from puna.store import ProgressCallback, ignore_progress
from puna.tools.chat_lint import find_stop_token_repairs
from puna.tools.metadata_edits import parse_metadata_edit
from puna.tools.split_layout import is_split_key
from puna.tools.tensor_scan import scan_tensor


@dataclass(frozen=True)
class RepairResult:
    changes: list[str]
    sha256: str


def repair_gguf(
    source: Path,
    output_path: Path,
    *,
    reference: Path | None = None,
    edits: Sequence[str] = (),
    removals: Sequence[str] = (),
    overwrite: Sequence[str] = (),
    reseal: bool = False,
    report: ProgressCallback = ignore_progress,
) -> RepairResult:
    """Write a repaired copy of `source`, with `edits` (`KEY=VALUE`) applied and the keys in `removals` deleted.

    The copy has checksums if the source has them, or with `reseal`.
    A tensor is taken from `reference` only if it is provably corrupt or matches a glob pattern in `overwrite`.
    Any other difference is an error, unless `reseal` accepts the source's tensor.
    """
    require_new_path(output_path)
    if overwrite and reference is None:
        raise RequestError("--overwrite requires a reference copy. Specify it with --from.")
    gguf_set = _open_source(source, allow_truncated=reference is not None)
    overwritable = _match_tensor_names(gguf_set, overwrite)
    changes: list[str] = []
    metadata = _repair_metadata(gguf_set, edits, removals, changes)
    # With a reference, a checksum mismatch is repaired: resealing it would certify a corrupt tensor.
    expected_digests = {} if reseal and not reference else get_embedded_digests(gguf_set)
    repairer = _TensorRepairer(source, read_gguf_set(reference) if reference else None, expected_digests, changes)
    tensors, digests = repairer.repair_tensors(gguf_set.tensors, overwritable, report)
    if repairer.unexplained_names and not reseal:
        listed = repairer.unexplained_names[:4]
        omitted = repairer.unexplained_names[4:]
        names = ", ".join(listed) + (f" and {len(omitted)} more" if omitted else "")
        raise RequestError(
            f"{source}: tensors differ from {reference} but show no corruption: {names}. They have no checksums, so "
            "the difference may be a fine-tune. Nothing was written. Add --overwrite PATTERN ('*' for all) to replace "
            "them, or --reseal to keep them."
        )
    changes += [
        f"kept {name}, which differs from {reference} but shows no corruption" for name in repairer.unexplained_names
    ]
    _, upcast_tensors = quantize_tensors(metadata, tensors, None)
    for name, widened in upcast_tensors.items():
        if widened is not tensors[name] and len(widened.shape) == 1:
            changes.append(f"widened {name} from {tensors[name].type.name} to F32, which llama.cpp requires")
            tensors[name] = widened
            digests[name] = checksum.compute_digest(widened)
    if reseal or checksum.METADATA_KEY in metadata:
        resealed = add_checksums(metadata, tensors, digests)
        if resealed.get(checksum.METADATA_KEY) != metadata.get(checksum.METADATA_KEY):
            changes.append("wrote new checksums")
            metadata = resealed
    with write_and_verify(output_path, GgufLayout(metadata.list_entries(), tensors), report) as sha256:
        return RepairResult(changes, sha256)


def _match_tensor_names(gguf_set: GgufSet, patterns: Sequence[str]) -> set[str]:
    names: set[str] = set()
    for pattern in patterns:
        matches = {name for name in gguf_set.tensors if fnmatchcase(name, pattern)}
        if not matches:
            raise RequestError(
                f"--overwrite {pattern}: no tensor of {gguf_set.parts[0].path} matches. "
                "`puna show --verbose` lists them."
            )
        names |= matches
    return names


def _repair_metadata(gguf_set: GgufSet, edits: Sequence[str], removals: Sequence[str], changes: list[str]) -> Metadata:
    """Return the edited metadata, without duplicate or split keys and with the stop tokens corrected.

    A description of each change is appended to `changes`.
    """
    first_part = gguf_set.parts[0]
    metadata = first_part.metadata
    assignments = dict(parse_metadata_edit(edit, metadata) for edit in edits)
    entries = tuple((key, assignments.get(key, value)) for key, value in first_part.entries if key not in removals)
    edited = replace(first_part, entries=entries)
    resolved, notes = resolve_duplicate_keys(GgufSet((edited, *gguf_set.parts[1:])))
    metadata |= {key: resolved.get_encoded(key) for key in edited.conflicts if key in resolved}
    changes += notes
    changes += [f"kept one copy of the duplicate key {key}" for key in first_part.duplicate_keys]
    if split_keys := [key for key in metadata if is_split_key(key)]:
        changes.append(
            f"merged {len(gguf_set.parts)} parts" if gguf_set.parts[1:] else f"removed {', '.join(split_keys)}"
        )
    for key in removals:
        if key not in metadata:
            raise RequestError(f"--unset {key}: {first_part.path} has no such key. `puna show --verbose` lists them.")
        changes.append(f"removed {key}")
    metadata = metadata.without(*split_keys, *removals) | assignments
    changes += [f"set {key} to {value}" for key, value in assignments.items()]
    if keys.ALIGNMENT not in assignments and keys.ALIGNMENT in metadata:
        metadata |= {keys.ALIGNMENT: MetadataValue.encode(metadata[keys.ALIGNMENT], ValueType.UINT32)}
    for key, (value, reason) in find_stop_token_repairs(metadata, str(first_part.path)).items():
        if key not in assignments and key not in removals:
            metadata |= {key: value}
            changes.append(f"set {key} to {value}: {reason}")
    return metadata


class _TensorRepairer:
    def __init__(
        self, source: Path, reference: GgufSet | None, expected_digests: Mapping[str, str], changes: list[str]
    ) -> None:
        self._source = source
        self._reference = reference
        self._expected_digests = expected_digests
        self._changes = changes
        self._reference_digests = get_embedded_digests(reference) if reference else {}
        self.unexplained_names: list[str] = []  # tensors that differ from the reference and were not replaced

    def repair_tensors(
        self, tensors: Mapping[str, Tensor], overwritable: set[str], report: ProgressCallback
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the tensors to write, and their digests. Those in `overwritable` are replaced even if not corrupt."""
        repaired = dict(tensors)
        digests = {}
        total_bytes = sum(tensor.nbytes for tensor in tensors.values())
        completed_bytes = 0
        unexplained_bytes = 0
        for name, tensor in tensors.items():
            digests[name], corruption = _check_tensor(name, tensor, self._expected_digests.get(name))
            if corruption and not self._reference:
                hint = " If the change is intentional, add --reseal." if name in self._expected_digests else ""
                raise ModelFileError(
                    f"{tensor.origin}: tensor {name} is corrupt: {corruption}. "
                    f"Specify a valid copy, or one of its parts, with --from.{hint}"
                )
            should_compare = name in overwritable or name not in self._expected_digests
            if self._reference and (corruption or (should_compare and name in self._reference.tensors)):
                replacement, digest = self._get_replacement(self._reference, name, tensor)
                if name not in overwritable and self._expected_digests.get(name, digest) != digest:
                    raise self._build_mismatch_error(self._reference, f"its tensor {name} does not match the checksum")
                if digest != digests[name]:
                    unexplained_bytes += 0 if corruption else tensor.nbytes
                    if corruption or name in overwritable:
                        repaired[name] = replacement
                        digests[name] = digest
                        self._changes.append(
                            f"took {name} from {replacement.origin}: {corruption or 'the two differed'}"
                        )
                    else:
                        self.unexplained_names.append(name)
            completed_bytes += tensor.nbytes
            report(Progress(f"scanning {self._source.name}", total=total_bytes, completed=completed_bytes))
        if self._reference and unexplained_bytes > total_bytes / 2:
            raise self._build_mismatch_error(self._reference, "most weights differ without being corrupt")
        return repaired, digests

    def _get_replacement(self, reference: GgufSet, name: str, tensor: Tensor) -> tuple[Tensor, str]:
        if name not in reference.tensors:
            raise self._build_mismatch_error(reference, f"it has no tensor {name}")
        replacement = reference.tensors[name]
        reference_layout = checksum.format_layout(replacement)
        source_layout = checksum.format_layout(tensor)
        if reference_layout != source_layout:
            raise self._build_mismatch_error(reference, f"its tensor {name} is {reference_layout}, not {source_layout}")
        digest, corruption = _check_tensor(name, replacement, self._reference_digests.get(name))
        if corruption:
            raise ModelFileError(
                f"{replacement.origin}: tensor {name} is corrupt in this copy: {corruption}. Use another copy."
            )
        return replacement, digest

    def _build_mismatch_error(self, reference: GgufSet, reason: str) -> ModelFileError:
        return ModelFileError(
            f"{reference.parts[0].path}: this is not a copy of {self._source}: {reason}. "
            "--from requires the same model in the same quantization."
        )


def _check_tensor(name: str, tensor: Tensor, expected_digest: str | None) -> tuple[str, str | None]:
    """Return the tensor's digest, and a description of its corruption or None."""
    if isinstance(tensor, FileTensor) and tensor.nbytes and tensor.offset + tensor.nbytes > tensor.file.size:
        return "", "the file is truncated"
    if not settings.is_verification_enabled():
        return checksum.compute_digest(tensor), None
    scan_result = scan_tensor(name, tensor, expected_digest)
    return scan_result.digest, scan_result.corruption


def _open_source(source: Path, allow_truncated: bool) -> GgufSet:
    try:
        return read_gguf_set(source)
    except ModelFileError:
        if not allow_truncated or not source.is_file():
            raise
        file = OpenFile(source)
        with file.open_stream() as stream:
            truncated = GgufFile(**vars(read_header(_UnboundedStream(stream), str(source))), file=file)
        if truncated.metadata.get(keys.SPLIT_COUNT, 0) not in (0, 1):
            raise
        return GgufSet((truncated,))


class _UnboundedStream:
    """Reports a huge size, so that the header of a truncated file passes the reader's bounds checks."""

    def __init__(self, stream: BinaryIO) -> None:
        self.read = stream.read
        self._seek = stream.seek

    def seek(self, offset: int, whence: int, /) -> int:
        return 1 << 62 if whence == os.SEEK_END else self._seek(offset, whence)
