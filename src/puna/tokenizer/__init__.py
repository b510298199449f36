"""Text to token ids, and token ids to exact bytes. The `tokenizers` library is imported on the first encoding."""

from puna.tokenizer.segment import PromptSegment
from puna.tokenizer.tokenizer import EncoderInput, Tokenizer

__all__ = ["EncoderInput", "PromptSegment", "Tokenizer"]
