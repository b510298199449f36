"""Valid GGUF variants (alignment, 16-bit norms, split files) give the same logits as the standard file."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner
from puna.checkpoint import open_checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.formats.gguf import read_gguf
from puna.models.build import build_graph
from puna.quant.types import GgmlType
from puna.store import Store
from tests.support.corruption import dequantize_reference, quantize_reference, rewrite_gguf


def compute_logits(source):
    checkpoint = enable_verification(open_checkpoint(source))
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    runner = create_runner(graph, checkpoint.tensors, RunnerOptions(1 << 22, thread_count=1))
    sequence_id = runner.create_sequence()
    assert runner.allocate_slots(sequence_id, 4)
    return runner.execute_model([ScheduledSequence(sequence_id, [1, 50, 60, 70], 1)])[0].rows.copy()


def test_a_realigned_file_gives_the_same_logits(q8_gguf, tmp_path):
    realigned = rewrite_gguf(q8_gguf, tmp_path / "wide.gguf", {"general.alignment": 64})
    assert gguf.GGUFReader(realigned).alignment == 64
    np.testing.assert_array_equal(compute_logits(realigned), compute_logits(q8_gguf))


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.BF16], ids=lambda type: type.name)
def test_16_bit_norms_give_logits_within_tolerance(q8_gguf, tmp_path, type):
    tensors = read_gguf(q8_gguf).tensors
    norms = {
        name: quantize_reference(dequantize_reference(tensor), type)
        for name, tensor in tensors.items()
        if tensor.row_count == 1
    }
    np.testing.assert_allclose(
        compute_logits(rewrite_gguf(q8_gguf, tmp_path / "narrow.gguf", tensors=norms)),
        compute_logits(q8_gguf),
        atol=0.1,
    )


def test_all_split_set_references_give_same_logits(q8_gguf, tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    parts = sorted(tmp_path.glob("part-*"))
    for sources in (parts[:1], parts[1:2], [tmp_path], parts):
        (tmp_path / "Modelfile").write_text("".join(f"FROM {source}\n" for source in sources))

        assert run_cli("create", "joined", "-f", tmp_path / "Modelfile", "--no-trial").code == 0

        stored = Store().resolve_model(Store().get_model("joined")).weights
        np.testing.assert_array_equal(compute_logits(Path(stored)), compute_logits(q8_gguf))
        np.testing.assert_array_equal(compute_logits(sources), compute_logits(q8_gguf))
