"""A model's text-processing components: its tokenizer, chat template, end tokens and constraint factory."""

import threading
from functools import cache
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from puna.chat import ChatFormatter, Prompt, TemplateSources
from puna.chat.input_template import load_input_template
from puna.checkpoint import Checkpoint
from puna.engine.structured_output.interface import Constraint
from puna.models.hparams import HParams
from puna.models.sentence_prompts import SentencePrompts
from puna.protocol import Request
from puna.sampling.params import TokenMask
from puna.store.resolved_model import ResolvedModel

if TYPE_CHECKING:
    from puna.engine.structured_output.factory import ConstraintFactory


class ModelProcessor:
    """The constructor does all slow initialization, so that it can run concurrently with weight loading."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        resolved_model: ResolvedModel,
        *,
        is_generative: bool,
        defers_tokenizer: bool = False,
    ) -> None:
        self.tokenizer = tokenizer = checkpoint.tokenizer
        tokenizer.warm_up(may_defer=defers_tokenizer)
        self.token_to_bytes = cache(tokenizer.token_bytes)
        self._name = resolved_model.name
        self._system = resolved_model.system
        self.pair_template = checkpoint.chat_templates.get("rerank")
        hparams = HParams(checkpoint.metadata, checkpoint.origin)
        self.sentence_prompts = SentencePrompts.from_hparams(hparams)
        self.input_template = load_input_template(hparams, tokenizer, checkpoint.chat_templates)
        self._sources = (
            TemplateSources.from_model(resolved_model, checkpoint.metadata) if is_generative else TemplateSources()
        )
        self.chat = ChatFormatter(tokenizer, self._sources, resolved_model.name)
        self.end_ids = self.chat.end_ids | checkpoint.eos_ids
        self.valid_token_mask = _build_exclusion_mask(tokenizer.unused_ids - self.end_ids, len(tokenizer))
        self._constraint_factory: ConstraintFactory | None = None
        self._factory_lock = threading.Lock()

    def serialize_config(self) -> bytes:
        """Return the body of `/api/language`, from which a client rebuilds the tokenizer and the chat template."""
        parts = {"vocabulary": self.tokenizer.vocabulary, "templates": self._sources, "system": self._system}
        return msgspec.json.encode(parts | {"end_ids": sorted(self.end_ids)})

    def build_mask(self, excluded_ids: frozenset[int]) -> TokenMask | None:
        """Return `valid_token_mask` with `excluded_ids` disallowed too."""
        return _build_exclusion_mask((self.tokenizer.unused_ids - self.end_ids) | excluded_ids, len(self.tokenizer))

    def get_chat(self, request: Request) -> ChatFormatter:
        if request.template:
            return ChatFormatter(self.tokenizer, TemplateSources(go=request.template), self._name)
        return self.chat

    def build_constraint(self, request: Request, prompt: Prompt) -> Constraint | None:
        if request.grammar is None and not request.tools and request.tool_choice.mode != "required":
            return None
        with self._factory_lock:
            if self._constraint_factory is None:
                from puna.engine.structured_output.factory import ConstraintFactory

                self._constraint_factory = ConstraintFactory(self.tokenizer, self.end_ids)
        return self._constraint_factory.build_constraint(request, prompt)


def _build_exclusion_mask(ids: frozenset[int], vocabulary_size: int) -> TokenMask | None:
    if not ids:
        return None
    allowed = np.arange(-(-vocabulary_size // 32) * 32) < vocabulary_size
    allowed[list(ids)] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)
