"""The tensors of a quantized model that are yet to be decoded, and the errors that every decoder raises."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.hub_tensor import HubTensor
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType

FLOAT_TYPES = (GgmlType.F32, GgmlType.F16, GgmlType.BF16)


def make_unsupported_method_error(directory: Path, method: object) -> UnsupportedError:
    return UnsupportedError(
        f"{directory}: the weights are quantized with {method}, but puna supports only FP8, compressed-tensors, GPTQ, "
        "AWQ, bitsandbytes and MLX's affine layout. Import the unquantized model, with -q to quantize it."
    )


class PendingTensors:
    """A model's tensors, from which dequantization removes the codes, scales and state that it consumes."""

    def __init__(self, tensors: dict[str, Tensor], directory: Path) -> None:
        self.tensors = tensors
        self.directory = directory

    def pop(self, name: str, nbytes: int | None = None) -> HubTensor:
        """Remove and return the tensor `name`, checking that it exists and has `nbytes` bytes."""
        tensor = self.tensors.pop(name, None)
        if not isinstance(tensor, HubTensor):
            raise self.make_corruption_error(f"tensor {name} is missing")
        if nbytes not in (None, tensor.nbytes):
            raise self.make_corruption_error(f"tensor {name} has {tensor.nbytes:,} bytes, expected {nbytes:,}")
        return tensor

    def pop_optional(self, name: str) -> HubTensor | None:
        return self.pop(name) if name in self.tensors else None

    def make_corruption_error(self, cause: str) -> ModelFileError:
        return ModelFileError(
            f"{self.directory}: the quantized weights are corrupt: {cause}. Fetch or save them again."
        )

    def parse_settings[T](self, settings: Mapping[str, Any], settings_type: type[T]) -> T:
        try:
            return msgspec.convert(settings, settings_type)
        except msgspec.ValidationError as error:
            raise ModelFileError(
                f"{self.directory / 'config.json'}: quantization_config is invalid: {error}. Fix it."
            ) from None
