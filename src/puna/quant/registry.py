"""The table of all supported formats, keyed by `GgmlType`."""

from puna.quant.basic_quants import (
    Q1_0,
    Q2_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    TQ1_0,
    TQ2_0,
    BF16Format,
    F16Format,
    F32Format,
)
from puna.quant.format import QuantFormat
from puna.quant.i_quants import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from puna.quant.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from puna.quant.nonlinear_quants import IQ4_NL, IQ4_XS, MXFP4, NVFP4
from puna.quant.types import GgmlType

_ALL_FORMATS: tuple[QuantFormat, ...] = (
    F32Format(), F16Format(), BF16Format(), Q1_0(), Q2_0(), Q4_0(), Q4_1(), Q5_0(), Q5_1(), Q8_0(), TQ1_0(), TQ2_0(),
    Q2_K(), Q3_K(), Q4_K(), Q5_K(), Q6_K(),
    IQ4_NL(), IQ4_XS(), MXFP4(), NVFP4(),
    IQ1_S(), IQ1_M(), IQ2_XXS(), IQ2_XS(), IQ2_S(), IQ3_XXS(), IQ3_S(),
)  # fmt: skip
FORMATS: dict[GgmlType, QuantFormat] = {format.type: format for format in _ALL_FORMATS}
