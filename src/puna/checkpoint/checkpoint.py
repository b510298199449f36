"""`Checkpoint`: a model's metadata and lazy tensors in GGUF conventions, independent of the source format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from puna.checkpoint.lora.lora_weights import LoraWeights
from puna.checkpoint.tokenizer_cache import load_tokenizer
from puna.formats.file_version import FileVersion
from puna.formats.gguf import Metadata, keys
from puna.formats.tensor import Tensor
from puna.graph.lora import LoraAdapter
from puna.tokenizer import Tokenizer

EOS_IDS_KEY = "tokenizer.ggml.eos_token_ids"

# A fine-tuned base model often ends its reply with the base model's end-of-text token.
_END_OF_TEXT_TOKENS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS_TOKEN>", "<｜end▁of▁sentence｜>"}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Metadata keys, tensor names and row order follow GGUF. Tensor data is read on demand."""

    origin: str  # the path that error messages name
    files: tuple[Path, ...]  # weight files, including those of adapters
    metadata: Metadata
    tensors: Mapping[str, Tensor]
    lora_weights: Mapping[str, LoraWeights] = field(default_factory=dict)  # keyed by base tensor name
    notes: tuple[str, ...] = ()  # warnings that every load, `create`, `convert` and `check` reports
    part_count: int = 1  # number of GGUF parts, which come first in `files`
    file_versions: tuple[FileVersion, ...] = ()  # of every file that was read to open the base model
    projector: Checkpoint | None = None  # the vision tower and its projector, in the form of an mmproj file
    projector_error: str = ""  # why the model's vision tower could not be opened

    @property
    def architecture(self) -> str:
        return str(self.metadata.get(keys.ARCHITECTURE, ""))

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def chat_templates(self) -> dict[str, str]:
        """Jinja templates by name, such as `default` and `tool_use`. Blank templates are omitted."""
        template_keys = [key for key in self.metadata if f"{key}.".startswith(f"{keys.CHAT_TEMPLATE}.")]
        sources = {key[len(keys.CHAT_TEMPLATE) + 1 :] or "default": self.metadata[key] for key in template_keys}
        return {name: source for name, source in sources.items() if isinstance(source, str) and source.strip()}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, resized to one token id per embedding row."""
        embeddings = self.tensors.get(keys.TOKEN_EMBD_WEIGHT)
        row_count = embeddings.row_count if embeddings else None

        def parse_tokenizer() -> Tokenizer:
            tokenizer = Tokenizer.from_gguf(self.metadata, self.origin)
            return (
                tokenizer if row_count is None else tokenizer.resize_to_embeddings(row_count, self.chat_template or "")
            )

        return load_tokenizer(self.metadata, row_count, self.origin, parse_tokenizer)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The declared stop token ids and known end-of-text tokens. The chat template may add an end-of-turn token."""
        tokenizer = self.tokenizer
        end_of_text_ids = {
            token_id for token_id in tokenizer.control_ids if tokenizer.get_token_text(token_id) in _END_OF_TEXT_TOKENS
        }
        return frozenset(get_declared_stop_ids(tokenizer, self.metadata) | end_of_text_ids)

    @cached_property
    def adapter(self) -> LoraAdapter | None:
        """`lora_weights` read into memory for `ModelRunner.add_adapter`, or None if there are none."""
        return {name: lora.load(name) for name, lora in self.lora_weights.items()} or None


def get_declared_stop_ids(tokenizer: Tokenizer, metadata: Metadata) -> set[int]:
    """Return the in-range ids among the EOS id list and the EOS, EOT and EOM tokens."""
    listed_ids = metadata[EOS_IDS_KEY] if metadata.get_length(EOS_IDS_KEY) else []
    token_ids = [*listed_ids, *map(tokenizer.vocabulary.roles.get, ("eos", "eot", "eom"))]
    return {token_id for token_id in token_ids if type(token_id) is int and 0 <= token_id < len(tokenizer)}
