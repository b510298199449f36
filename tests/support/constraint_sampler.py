"""Simulates a model that samples uniformly among the tokens that a constraint allows."""

from dataclasses import dataclass, replace

import numpy as np

from puna.chat import Prompt
from puna.chat.formats import OutputFormat
from puna.engine.structured_output.factory import ConstraintFactory
from puna.protocol import Grammar, Request, ToolChoice
from puna.tokenizer import Tokenizer


def add_tokens(tokenizer, names, token_type):
    vocabulary = tokenizer.vocabulary
    names = [name for name in dict.fromkeys(names) if tokenizer.find_token_id(name) is None]
    return Tokenizer(
        replace(vocabulary, tokens=[*vocabulary.tokens, *names], types=[*vocabulary.types, *[token_type] * len(names)])
    )


@dataclass
class SampledOutput:
    data: bytes
    stopped: bool
    forced_count: int
    sampled_count: int

    @property
    def text(self):
        return self.data.decode(errors="strict" if self.stopped else "ignore")


class ConstraintSampler:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.end_token = tokenizer.eos_id
        self.factory = ConstraintFactory(tokenizer, [self.end_token])
        # Uniform sampling would rarely close a string or an array, so these tokens are favored.
        self._closing_tokens = np.array([0 < len(data) <= 3 and data[0] in b'"]},' for data in tokenizer.byte_table])
        self._closing_tokens[[self.end_token, *tokenizer.control_ids]] = True

    def build_constraint(self, grammar=None, reply_format=None, tools=(), **choice):
        request = Request(grammar=grammar and Grammar(*grammar), tools=tuple(tools), tool_choice=ToolChoice(**choice))
        return self.factory.build_constraint(request, Prompt([], reply_format or OutputFormat(), tuple(tools)))

    def unpack_mask(self, mask):
        if mask is None:
            return np.ones(len(self.tokenizer), bool)
        return np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(self.tokenizer)].view(bool)

    def sample_output(self, constraint, seed=0, limit=400, closers=()):
        """Sample up to `limit` tokens. `closers` are texts that are often written whole where they are allowed."""
        rng = np.random.default_rng(seed)
        tokens = []
        forced = 0
        closers = [self.tokenizer.encode(text, special=True) for text in closers]
        stopped = constraint.is_finished
        while not stopped and len(tokens) < limit:
            new_tokens = constraint.compute_forced_tokens()
            allowed_closers = []
            if not new_tokens and rng.random() < 0.2:
                allowed_closers = [ids for ids in closers if constraint.count_allowed_tokens(ids) == len(ids)]
            if new_tokens:
                forced += len(new_tokens)
            elif allowed_closers:
                new_tokens = allowed_closers[rng.integers(len(allowed_closers))]
            else:
                allowed = self.unpack_mask(constraint.compute_masks()[0])
                if rng.random() < 0.4 and (allowed & self._closing_tokens).any():
                    allowed = allowed & self._closing_tokens
                new_tokens = [int(rng.choice(np.flatnonzero(allowed)))]
                if not constraint.verify_token(new_tokens[0]):
                    continue
            if new_tokens == [self.end_token]:
                stopped = True
                break
            for token in new_tokens:
                constraint.accept_token(token)
            tokens += new_tokens
            stopped = constraint.is_finished
        return SampledOutput(b"".join(map(self.tokenizer.token_bytes, tokens)), stopped, forced, len(tokens) - forced)

    def accepts_text(self, constraint, text, must_end=True):
        """Return whether `constraint` allows `text`, and with `must_end`, an end token after it."""
        ids = self.tokenizer.encode(text, special=True)
        if constraint.count_allowed_tokens(ids) < len(ids):
            return False
        return not must_end or bool(self.unpack_mask(constraint.compute_masks(ids)[-1])[self.end_token])
