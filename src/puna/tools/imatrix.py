"""`puna imatrix`: measures an importance matrix, and writes it in llama.cpp's GGUF format."""

from pathlib import Path

import numpy as np

from puna.checkpoint import open_checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.convert.calibration.layerwise import LayerwiseModel
from puna.convert.calibration.statistics import iterate_statistics
from puna.convert.calibration.text import select_calibration_samples
from puna.convert.imatrix import SUMS_SUFFIX
from puna.convert.output import require_new_path
from puna.evaluation.data_file import read_data_file
from puna.files import atomic_write
from puna.formats.gguf import keys, write_gguf
from puna.formats.tensor import ArrayTensor
from puna.registry import resolve_or_pull
from puna.store import ProgressCallback


def write_imatrix(
    name: str, output_path: Path, text_path: Path | None, max_tokens: int | None, report: ProgressCallback
) -> None:
    """Run the model `name` on `text_path`, or on text that it generates. `output_path` must not exist."""
    require_new_path(output_path)
    records = read_data_file(text_path) if text_path else None
    resolved_model = resolve_or_pull(name, report)
    adapter_paths = [Path(path) for path in resolved_model.adapters]
    checkpoint = enable_verification(open_checkpoint(Path(resolved_model.weights), adapter_paths))
    with atomic_write(output_path) as file:  # opened first, so that an unwritable path fails before the calibration
        samples = select_calibration_samples(checkpoint, resolved_model, records, max_tokens, report)
        tensors = {}
        for statistics in iterate_statistics(LayerwiseModel(checkpoint), samples, report):
            for tensor_name, inputs in statistics.items():
                tensors[tensor_name + SUMS_SUFFIX] = ArrayTensor(inputs.square_sums)
                tensors[f"{tensor_name}.counts"] = ArrayTensor(inputs.counts[:, None].astype(np.float32))
        metadata = {
            keys.TYPE: "imatrix",
            "imatrix.datasets": [text_path.name if text_path else "generated text"],
            "imatrix.chunk_count": len(samples),
            "imatrix.chunk_size": max(map(len, samples)),
        }
        write_gguf(file, metadata, tensors)
