"""LoRA adapters as a model runner takes them: applied at run time, not merged into the base weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LoraMatrices:
    """The adapted matmul is `row_scale * (weight @ x + b @ (a @ x))`. Any bias is added afterwards."""

    a: NDArray[np.float32]  # (rank, inputs)
    b: NDArray[np.float32]  # (outputs, rank), times the adapter's scale, with rows in the base weight's order
    row_scale: NDArray[np.float32] | None = None  # (outputs,), for DoRA


LoraAdapter = Mapping[str, LoraMatrices]  # by the base weight's tensor name
