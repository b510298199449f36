"""The kernels compile for real GPU architectures, in a subprocess that has the interpreter off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("architecture", [80, 90])
def test_quantized_model_compiles_for_decode_and_prefill(architecture):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(architecture)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) >= {
        "embed_tokens",
        "convert_activations",
        "matmul_fused_dequant",
        "matmul_tiled",
        "dequantize_to_f16",
        "store_kv",
        "paged_attention",
        "merge_kv_splits",
    }
