import gguf
import numpy as np
import pytest

from puna.quant.dequantize import dequantize
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType
from tests.support.blocks import dequantize_reference, make_random_rows


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_dequantize_matches_gguf_package(type):
    rows = make_random_rows(type, 33, 3 * type.block_weights)

    np.testing.assert_allclose(dequantize(type, rows), dequantize_reference(type, rows), rtol=1e-6, atol=1e-7)


def test_every_gguf_package_type_has_a_format():
    assert {kind.name for kind in gguf.quants._type_traits} <= {type.name for type in FORMATS}


@pytest.mark.parametrize("type", [GgmlType.MXFP4, GgmlType.NVFP4])
def test_every_fp8_scale_dequantizes(type):
    rows = np.full((255, type.block_bytes), 0x91, np.uint8)
    rows[:, 0] = np.arange(255)

    np.testing.assert_array_equal(dequantize(type, rows), dequantize_reference(type, rows))
