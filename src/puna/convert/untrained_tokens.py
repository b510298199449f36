"""Finds chat template tokens with untrained embedding or LM head rows, such as a base model's reserved tokens."""

from collections.abc import Sequence

import numpy as np

from puna.checkpoint import Checkpoint
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.tokenizer.vocabulary import TokenType

_SAMPLE_ROWS = 256
# Relative to the median row norm. Weight decay shrinks a row that receives no gradient.
_MIN_RELATIVE_NORM = 0.02
# Rows that always received the same gradient, or were initialized to the mean, are nearly parallel.
_MAX_COSINE_SIMILARITY = 0.998


def find_untrained_tokens(checkpoint: Checkpoint, prompt_ids: Sequence[int], turn_end_id: int | None) -> list[int]:
    """Return the untrained added tokens among `prompt_ids` and `turn_end_id`.

    All are checked in the embedding. `turn_end_id`, which the model must generate, is also checked in the LM head.
    """
    types = checkpoint.tokenizer.vocabulary.types
    added_ids = [
        token_id for token_id, token_type in enumerate(types) if token_type not in (TokenType.NORMAL, TokenType.BYTE)
    ]
    used_ids = set(added_ids).intersection([*prompt_ids, turn_end_id])
    untrained_ids = _find_untrained_rows(
        _get_merged_tensor(checkpoint, keys.TOKEN_EMBD_WEIGHT), sorted(used_ids), added_ids
    )
    if turn_end_id is not None and turn_end_id in used_ids and keys.OUTPUT_WEIGHT in checkpoint.tensors:
        untrained_ids += _find_untrained_rows(
            _get_merged_tensor(checkpoint, keys.OUTPUT_WEIGHT), [turn_end_id], added_ids
        )
    return sorted(set(untrained_ids))


def _get_merged_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    lora = checkpoint.lora_weights.get(name)
    return lora.merge_into(checkpoint.tensors[name]) if lora else checkpoint.tensors[name]


def _find_untrained_rows(table: Tensor, token_ids: list[int], added_ids: list[int]) -> list[int]:
    """Return the `token_ids` whose row has a tiny norm, or is parallel to the row of another added token."""
    if not token_ids:
        return []
    sample_rows = _read_rows(table, np.linspace(0, table.row_count - 1, _SAMPLE_ROWS).astype(int).tolist())
    compared_ids = [
        *token_ids,
        *(token_id for token_id in added_ids[:_SAMPLE_ROWS] + added_ids[-16:] if token_id not in token_ids),
    ]
    rows = _read_rows(table, compared_ids)
    norms = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(norms, 1e-30)[:, None]
    cosines = directions[: len(token_ids)] @ directions.T
    np.fill_diagonal(cosines, 0)
    has_small_norm = norms[: len(token_ids)] < _MIN_RELATIVE_NORM * np.median(np.linalg.norm(sample_rows, axis=1))
    is_untrained = has_small_norm | (cosines.max(axis=1) > _MAX_COSINE_SIMILARITY)
    return [token_ids[index] for index in np.flatnonzero(is_untrained)]


def _read_rows(table: Tensor, token_ids: list[int]) -> Floats:
    return np.concatenate([table.read_floats(token_id, 1) for token_id in token_ids])
