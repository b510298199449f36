"""`puna create`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec import structs

from puna.cli import inputs
from puna.cli.progress import show_progress
from puna.cli.quant_flags import QuantFlags
from puna.client.selection import select_transfer_client
from puna.formats.modelfile import Modelfile, read_modelfile

_DEFAULT_MODELFILE = Path("Modelfile")


def command(
    name: str,
    /,
    *,
    file: Annotated[Path | None, Parameter(alias="-f")] = None,
    source: Annotated[str | None, Parameter(name="--from")] = None,
    adapter: Annotated[list[str] | None, Parameter(negative=())] = None,
    template: Path | None = None,
    quantize: Annotated[str | None, Parameter(alias="-q")] = None,
    imatrix: Path | None = None,
    flags: QuantFlags = QuantFlags(),  # noqa: B008
    trial: bool = True,
) -> None:
    """Create a stored model from a Modelfile, a directory, a GGUF or another model.

    Parameters
    ----------
    name
        The new model's name. An existing model of that name is replaced.
    file
        The Modelfile. Without this flag or --from, ./Modelfile is used, or else the model in the current directory.
    source
        A directory, a GGUF, a stored model, hf.co/ORG/REPO or a Hub cache path. It replaces the Modelfile's FROM.
    adapter
        A PEFT, MLX or GGUF adapter. May be repeated.
    template
        A file with a Jinja or Go chat template. It replaces the Modelfile's TEMPLATE.
    quantize
        The type to store, such as q4_k_m, q8_0, f16, or auto for the best that fits in memory. The default
        keeps the weights' type.
    imatrix
        An importance matrix from `puna imatrix` or llama-imatrix, to guide quantization.
    trial
        Generate a few tokens as a test before storing the model.
    """
    if file is None and source is None and _DEFAULT_MODELFILE.exists():
        file = _DEFAULT_MODELFILE
    modelfile = read_modelfile(file) if file else Modelfile(sources=(".",))
    modelfile = structs.replace(
        modelfile,
        sources=modelfile.sources if source is None else (source,),
        adapters=(*modelfile.adapters, *(adapter or ())),
        template=inputs.read_template_flag(template) if template else modelfile.template,
    )
    client = select_transfer_client()
    with show_progress() as report:
        client.create_model(
            name, modelfile, report, quantize=quantize, imatrix=imatrix, tuning=flags.to_tuning(), trial=trial
        )
