"""`puna convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from puna.cli.progress import show_progress
from puna.cli.quant_flags import QuantFlags


def command(
    source: str,
    out: Path,
    /,
    *,
    adapter: Annotated[list[str] | None, Parameter(negative=())] = None,
    quantize: Annotated[str | None, Parameter(alias="-q")] = None,
    imatrix: Path | None = None,
    flags: QuantFlags = QuantFlags(),  # noqa: B008
) -> None:
    """Write a model as one standalone GGUF, with its adapters merged in.

    Parameters
    ----------
    source
        A directory, a GGUF, a stored model, hf.co/ORG/REPO or a Hub cache path.
    out
        The file to write. It must not exist. A vision tower is written beside it, with the prefix `mmproj-`.
    adapter
        A PEFT, MLX or GGUF adapter. May be repeated.
    quantize
        The type to write, such as q4_k_m, q8_0, f16, or auto for the best that fits in memory. The default
        keeps the weights' type.
    imatrix
        An importance matrix from `puna imatrix` or llama-imatrix, to guide quantization.
    """
    from puna.convert.convert import convert_model

    with show_progress() as report:
        convert_model(
            source, out, report, quantize=quantize, adapters=adapter or (), imatrix=imatrix, tuning=flags.to_tuning()
        )
