"""The quantization flags that `create` and `convert` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from puna.convert.options import QuantTuning
from puna.units import parse_size


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class QuantFlags:
    """Quantization flags.

    Parameters
    ----------
    calibrate
        Quantize for the least error on a file of text or chats. With no file, the model generates the text.
    calibration_tokens
        The most tokens to calibrate on. The default is 16384 of a file, or 8192 of generated text.
    target_size
        The size of the weights, such as 900M. Each tensor's type is chosen by its measured effect on the output.
    tensor_type
        PATTERN=TYPE, such as attn_v=q8_0: the type of the matrices that a regular expression finds. May be repeated.
    """

    calibrate: Annotated[list[Path] | None, Parameter(negative=(), consume_multiple=(0, 1), allow_repeating=False)] = (
        None
    )
    calibration_tokens: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None
    target_size: str | None = None
    tensor_type: Annotated[list[str] | None, Parameter(negative=())] = None

    def to_tuning(self) -> QuantTuning:
        return QuantTuning(
            calibrate=self.calibrate is not None,
            calibration_path=self.calibrate[0] if self.calibrate else None,
            calibration_token_count=self.calibration_tokens,
            target_bytes=None if self.target_size is None else parse_size(self.target_size, "--target-size"),
            tensor_types=tuple(self.tensor_type or ()),
        )
