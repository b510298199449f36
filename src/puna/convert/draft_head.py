"""Keeps a model's separate draft head when `puna convert` writes the model."""

from pathlib import Path

from puna.checkpoint import Checkpoint, open_checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.convert.gguf_contents import GgufContents
from puna.convert.output import require_new_path
from puna.errors import PunaError
from puna.models.draft_heads import is_standalone_head
from puna.protocol import Progress
from puna.store import ProgressCallback, ResolvedModel
from puna.store.draft_head_files import get_draft_head_path


def open_draft_head(resolved_model: ResolvedModel, output_path: Path, report: ProgressCallback) -> Checkpoint | None:
    """Return the head to write beside `output_path`, if any. Raise if a file already has the head's path."""
    if not resolved_model.draft:
        return None
    try:
        draft = enable_verification(open_checkpoint(Path(resolved_model.draft)))
    except PunaError as error:
        report(Progress(f"note: the model's DRAFT is left out. {error}"))
        return None
    if not is_standalone_head(draft.metadata, draft.tensors):
        report(Progress("note: a GGUF cannot store the model's DRAFT. Use `puna export` to keep it."))
        return None
    require_new_path(get_draft_head_path(output_path))
    return draft


def write_draft_head(head: Checkpoint, output_path: Path, report: ProgressCallback) -> None:
    """Write `head` where puna and llama.cpp look for the head of the model at `output_path`."""
    path = get_draft_head_path(output_path)
    GgufContents(head.metadata, head.tensors).write(path, f"writing {path.name}", report)
