"""`puna merge`: merges the parts of a split GGUF into one file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from puna.checkpoint.integrity.verify import get_verified_tensors
from puna.convert.output import require_new_path, write_and_verify
from puna.errors import RequestError
from puna.formats.gguf import keys, read_gguf_set
from puna.store import ProgressCallback, ignore_progress
from puna.tools.split_layout import build_llama_cpp_layouts, build_original_layout


@dataclass(frozen=True)
class MergeResult:
    sha256: str
    llama_cpp_sha256: str  # of the file that `llama-gguf-split --merge` would write from the same parts


def merge_gguf(part: Path, output_path: Path, report: ProgressCallback = ignore_progress) -> MergeResult:
    """Merge the split GGUF that `part` belongs to into `output_path`, which must not exist."""
    gguf_set = read_gguf_set(part)
    if len(gguf_set.parts) == 1 and gguf_set.parts[0].metadata.get(keys.SPLIT_COUNT) != 1:
        raise RequestError(f"{gguf_set.parts[0].path} is not a part of a split GGUF, so it needs no merge.")
    require_new_path(output_path)
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        llama_cpp_layout, _ = build_llama_cpp_layouts(gguf_set)
        llama_cpp_sha256 = pool.submit(llama_cpp_layout.compute_sha256, stop_event)
        try:
            layout = build_original_layout(gguf_set, get_verified_tensors(gguf_set))
            with write_and_verify(output_path, layout, report) as sha256:
                return MergeResult(sha256, llama_cpp_sha256.result())
        finally:
            stop_event.set()
