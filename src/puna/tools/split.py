"""`puna split`: splits a GGUF into parts that are compatible with llama-gguf-split."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from puna.checkpoint.integrity.verify import get_verified_tensors
from puna.convert.output import GgufLayout, require_new_path, write_and_verify
from puna.errors import RequestError
from puna.formats.gguf import GgufFile, encode_header, format_part_path, read_gguf_set
from puna.formats.gguf.header import DEFAULT_ALIGNMENT, compute_padding
from puna.formats.gguf.split import MAX_PARTS
from puna.formats.tensor import Tensor
from puna.store import ProgressCallback, ignore_progress
from puna.tools.split_layout import build_original_layout, build_split_entries, preserve_split_keys
from puna.units import format_size


@dataclass(frozen=True)
class SplitResult:
    sha256: dict[Path, str]  # of each part
    is_reversible: bool  # whether merging the parts reproduces the source byte for byte


def split_gguf(
    source: Path,
    prefix: Path,
    *,
    max_size: int | None = None,
    max_tensors: int | None = None,
    report: ProgressCallback = ignore_progress,
) -> SplitResult:
    """Write parts named after `prefix`. `max_size` includes a part's header. Parts appear only if all are verified."""
    if max_size is None and max_tensors is None:
        raise RequestError("Specify --max-size (such as 200M or 48G) or --max-tensors.")
    if max_tensors is not None and max_tensors < 1:
        raise RequestError(f"--max-tensors is {max_tensors}, expected at least 1.")
    if not prefix.name:
        raise RequestError(f"Invalid prefix {prefix}: it has no file name. Use a prefix such as {prefix}/model.")
    gguf_set = read_gguf_set(source)
    first_part = gguf_set.parts[0]
    tensors = get_verified_tensors(gguf_set)
    if len(gguf_set.parts) > 1:
        original = build_original_layout(gguf_set, tensors)
    else:
        original = GgufLayout(
            list(first_part.entries), tensors, first_part.version, padded=first_part.size % first_part.alignment == 0
        )
    entries = preserve_split_keys(original.entries, original.padded)
    first_header_bytes = len(encode_header(entries + build_split_entries(0, 0, 0), {})) + first_part.alignment
    groups = _group_tensors(tensors, first_header_bytes, first_part.alignment, max_size, max_tensors)
    if prefix.suffix.lower() == ".gguf":
        prefix = prefix.with_suffix("")
    paths = [format_part_path(prefix, part_index, len(groups)) for part_index in range(len(groups))]
    for path in paths:
        require_new_path(path)
    with suppress(OSError):  # The first write reports the error.
        prefix.parent.mkdir(parents=True, exist_ok=True)
    digests = {}
    with ExitStack() as stack:
        for part_index, (path, group) in enumerate(zip(paths, groups, strict=True)):
            split_entries = build_split_entries(part_index, len(groups), len(tensors))
            if part_index == 0:
                layout = GgufLayout(entries + split_entries, group, original.version)
            else:
                layout = GgufLayout(split_entries, group)
            digests[path] = stack.enter_context(write_and_verify(path, layout, report))
    return SplitResult(digests, len(gguf_set.parts) > 1 or _has_layout(first_part, original))


def _group_tensors(
    tensors: Mapping[str, Tensor],
    first_header_bytes: int,
    alignment: int,
    max_size: int | None,
    max_tensors: int | None,
) -> list[dict[str, Tensor]]:
    """Assign `tensors` to parts greedily, in order."""
    later_header_bytes = len(encode_header(build_split_entries(0, 0, 0), {})) + DEFAULT_ALIGNMENT
    groups: list[dict[str, Tensor]] = [{}]
    size = first_header_bytes
    _validate_part_size(first_header_bytes, max_size, "the metadata")
    for name, tensor in tensors.items():
        # A tensor info has the name's length, the name, the dimension count, the dimensions, the type and the offset.
        info_bytes = 8 + len(name.encode()) + 4 + 8 * len(tensor.shape) + 4 + 8
        tensor_bytes = info_bytes + tensor.nbytes + compute_padding(tensor.nbytes, max(alignment, DEFAULT_ALIGNMENT))
        if len(groups[-1]) == max_tensors or (max_size is not None and size + tensor_bytes > max_size):
            groups.append({})
            size = later_header_bytes
        groups[-1][name] = tensor
        size += tensor_bytes
        _validate_part_size(size, max_size, f"tensor {name}")
    if len(groups) > MAX_PARTS:
        raise RequestError(
            f"The split would have {len(groups):,} parts, but the limit is {MAX_PARTS:,}. "
            "Raise --max-size or --max-tensors."
        )
    return groups


def _validate_part_size(size: int, max_size: int | None, subject: str) -> None:
    if max_size is not None and size > max_size:
        raise RequestError(
            f"A part of {format_size(max_size)} cannot hold {subject}, which cannot be split. "
            f"Raise --max-size to at least {-(-size // 10**6)}M."
        )


def _has_layout(file: GgufFile, layout: GgufLayout) -> bool:
    """Return whether `layout` reproduces `file`: its tensors are in order, with only zero padding around them."""
    header = encode_header(layout.entries, layout.tensors, layout.version)
    if file.file.read(0, len(header)) != header:
        return False
    infos = list(file.tensor_infos.values())
    end = infos[-1].end if infos else len(header)
    if file.size != end + (compute_padding(end, file.alignment) if layout.padded else 0):
        return False
    gaps = [(before.end, after.offset) for before, after in pairwise(infos)] + [(end, file.size)]
    return not any(any(file.file.read(start, stop - start)) for start, stop in gaps)
