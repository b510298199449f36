"""The model argument, with shell completion of stored names and paths."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from cyclopts.completion import CompletionContext


def _complete_model_name(context: CompletionContext) -> list[str]:
    import glob

    from puna.store import Store

    paths = glob.glob(f"{glob.escape(context.incomplete)}*") if context.incomplete else []  # noqa: PTH207
    names = [str(model.name).removesuffix(":latest") for model in Store().list_models().models]
    return names + [path for path in paths if path.lower().endswith(".gguf") or Path(path).is_dir()]


ModelArgument = Annotated[str, Parameter(completer=_complete_model_name)]
