"""The quantization options of `create` and `convert` beyond a preset. This module imports neither NumPy nor LLVM."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class QuantTuning:
    calibrate: bool = False
    calibration_path: Path | None = None  # None calibrates on text that the model generates
    calibration_token_count: int | None = None
    target_bytes: int | None = None
    tensor_types: tuple[str, ...] = ()  # PATTERN=TYPE; the first match applies
