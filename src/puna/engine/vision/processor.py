"""Puts a request's images into its prompt: as markers while the template renders, and then as runs of image tokens.

A marker contains a secret, and a template's placeholder is a control token, so a user's text can produce neither.
"""

import hashlib
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import structs

from puna import settings
from puna.chat import Prompt
from puna.chat.conversation import IMAGE_PART_MARKER, TemplateError
from puna.checkpoint import Checkpoint
from puna.engine.vision.encoder import InputImage, VisionEncoder
from puna.engine.vision.prompt_images import ImageToken, PlacedImage, PromptImages
from puna.errors import RequestError
from puna.graph.image_inputs import ImageAttention
from puna.protocol import MAX_IMAGE_COUNT, Image, Message, Request
from puna.system.file_io import stat_file
from puna.tokenizer import PromptSegment, Tokenizer
from puna.tokenizer.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from puna.models.vision.build import VisionModel
    from puna.multimodal.layout import Size

_MARKER_PREFIX = f"IMAGE{secrets.token_hex(16)}N"
_MARKER_PATTERN = re.compile(rf"{_MARKER_PREFIX}(\d+)E")
_MAX_CACHED_SIZES = 1024
_decode_lock = threading.Lock()  # a decoded image may take hundreds of megabytes


class ImageProcessor:
    """One model's image inputs. `encoder` is None if its weights are not loaded. Thread-safe."""

    def __init__(self, checkpoint: Checkpoint, model_name: str, encoder: VisionEncoder | None = None) -> None:
        self._checkpoint = checkpoint
        self._model_name = model_name
        self._encoder = encoder
        self._sizes: dict[bytes, Size] = {}  # of validated images, by key

    @cached_property
    def model(self) -> VisionModel:
        from puna.checkpoint.projector import build_vision_model

        return build_vision_model(self._checkpoint)

    def read_image(self, image: Image, label: str, cache_salt: str) -> InputImage:
        """Validate `image` by decoding it, unless an earlier request has."""
        from puna.multimodal.decode import decode_image, estimate_decoding_bytes, open_image
        from puna.multimodal.layout import Size, compute_layout

        model = self.model
        projector = self._checkpoint.projector
        assert projector is not None
        max_tokens = settings.get_max_image_tokens()
        fields = self._tower_fingerprint, max_tokens, cache_salt, hashlib.sha256(image.data).hexdigest()
        key = hashlib.sha256(ascii(fields).encode()).digest()
        decoding_bytes = estimate_decoding_bytes(open_image(image.data, label))
        size = self._sizes.get(key)
        if size is None:
            with _decode_lock:
                raise_if_cancelled()
                if self._encoder:
                    self._encoder.require_decoding_memory(decoding_bytes, label)
                size = self._sizes[key] = Size(*decode_image(image.data, label).size)
                if len(self._sizes) > _MAX_CACHED_SIZES:
                    del self._sizes[next(iter(self._sizes))]
        layout = compute_layout(model.config, size, max_tokens)
        return InputImage(key, image.data, label, decoding_bytes, layout, model, projector)

    def create_prompt_images(self, request: Request, placed_images: Sequence[PlacedImage]) -> PromptImages:
        """Raise a PunaError if the loaded model cannot compute the tokens of `placed_images` for `request`."""
        encoder = self._encoder
        assert encoder is not None
        encoder.validate_model(self.model, self._model_name)
        spec = self.model.input_spec
        if spec.attention is not ImageAttention.CAUSAL:
            if request.prompt_logprobs is not None:
                raise RequestError(
                    f"`prompt_logprobs` is not supported with images for {self._model_name}, whose image tokens "
                    "attend to later ones. Send the request without it."
                )
            largest = max((placed.image for placed in placed_images), key=lambda image: image.layout.token_count)
            if largest.layout.token_count > encoder.options.max_num_batched_tokens:
                raise RequestError(
                    f"{largest.label}: its {largest.layout.token_count} tokens must be computed in one batch, but "
                    f"{self._model_name} is loaded with a batch size of {encoder.options.max_num_batched_tokens}. "
                    "Raise `num_batch`, free some memory, or lower PUNA_MAX_IMAGE_TOKENS."
                )
        return PromptImages(placed_images, spec, encoder)

    @cached_property
    def _tower_fingerprint(self) -> str:
        """Models that share text weights also share a prefix cache, but may have different towers or tower LoRAs."""
        projector = self._checkpoint.projector
        assert projector is not None
        stats = [stat_file(path) for path in (*projector.files, *self._checkpoint.files)]
        files = [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        return ascii((files, self.model.config, self.model.graph, self.model.input_spec))


class ImagePromptBuilder:
    """Builds the prompts of one request that has images. A prompt's markers hold indices into `images`."""

    def __init__(
        self, processor: ImageProcessor, request: Request, images: Sequence[Image], tokenizer: Tokenizer
    ) -> None:
        self._processor = processor
        self._request = request
        self._tokenizer = tokenizer
        self._tokens = processor.model.config.tower.tokens
        self._images = images
        if len(self._images) > MAX_IMAGE_COUNT:
            raise RequestError(
                f"The request has {len(self._images)} images, and the limit is {MAX_IMAGE_COUNT}. Send fewer."
            )
        if request.images and request.messages:
            raise RequestError("`images` belongs to `prompt`, which `messages` replaces. Put each image in a message.")
        self._indices = {id(image): index for index, image in enumerate(self._images)}
        self._input_images: dict[int, InputImage] = {}

    def render_chat(self, messages: Sequence[Message], render: Callable[[Sequence[Message]], Prompt]) -> Prompt:
        """Render `messages`, with a marker for each of their images.

        The template gets content parts, as in transformers. If it does not write a placeholder for every image, as
        for some roles or in Go templates, the markers are passed to it as text.
        """
        indices = [self._indices[id(image)] for message in messages for image in message.images]
        image_count = len(indices)
        # A fallback for strict templates moves system messages, and placeholders do not say which image they are.
        may_reorder = any(message.role == "system" and message.images for message in messages)
        if not may_reorder:
            try:
                prompt = render(_insert_into_messages(messages, iter([IMAGE_PART_MARKER] * image_count)))
            except TemplateError:
                prompt = Prompt(())
            if self._has_control_placeholder and self._count_placeholders(prompt) == image_count:
                return self._replace_placeholders(prompt, indices)
        prompt = render(_insert_into_messages(messages, map(_format_marker, indices)))
        if omitted := set(indices).difference(map(int, _MARKER_PATTERN.findall(prompt.text))):
            raise RequestError(
                f"image {min(omitted) + 1}: the model's chat template omits the message that has it. "
                "Send it in a user message."
            )
        return prompt

    def render_raw(self, text: str) -> Prompt:
        """The images replace the model's placeholders in `text`. If it has none, they stand at their offsets."""
        prompt = Prompt.from_raw_text(text)
        indices = range(len(self._images))
        placeholder_count = self._count_placeholders(prompt)
        if not placeholder_count:
            return Prompt.from_raw_text(_insert_markers(text, self._images, map(_format_marker, indices)))
        if placeholder_count != len(indices):
            raise RequestError(
                f"The prompt has {placeholder_count} of the placeholder {self._tokens.placeholder}, but the request "
                f"has {len(indices)} images. Write one placeholder for each image, or none."
            )
        return self._replace_placeholders(prompt, indices)

    def create_prompt_images(self, placed_images: Sequence[PlacedImage]) -> PromptImages:
        return self._processor.create_prompt_images(self._request, placed_images)

    def remove_markers(self, prompt: Prompt) -> Prompt:
        """Return `prompt` with the model's placeholder for each image."""
        return _map_trusted_text(prompt, lambda text: _MARKER_PATTERN.sub(lambda _: self._tokens.placeholder, text))

    def encode_prompt(
        self, prompt: Prompt, encode: Callable[[Prompt], list[int] | None]
    ) -> tuple[list[int] | None, list[PlacedImage]]:
        """Return the ids of a `prompt` with markers, or None if `encode` does, and the positions of its images.

        Each run of image tokens is tokenized as one control token, the sentinel, and is then expanded.
        """
        tokenizer = self._tokenizer
        image_token = tokenizer.find_token_id(self._tokens.image_token)
        # The vocabularies of LLaVA's and some of Gemma 3's GGUFs lack the image token.
        sentinel = image_token if image_token in tokenizer.control_ids else max(tokenizer.control_ids)
        assert sentinel is not None
        sentinel_text = tokenizer.get_token_text(sentinel)
        run_lengths: list[int | None] = []  # for each sentinel; None if it is the prompt's own token
        images: list[InputImage] = []

        def expand_markers(text: str) -> str:
            pieces = []
            for index, piece in enumerate(_MARKER_PATTERN.split(text)):
                if index % 2:
                    images.append(self._read_image(int(piece)))
                for part in images[-1].layout.parts if index % 2 else (piece,):
                    run_lengths.extend([part] if isinstance(part, int) else [None] * part.count(sentinel_text))
                    pieces.append(sentinel_text if isinstance(part, int) else part)
            return "".join(pieces)

        sentinel_ids = encode(_map_trusted_text(prompt, expand_markers))
        if sentinel_ids is None:
            return None, []
        # Any sentinels before these are BOS, or belong to the request's `context`.
        sentinel_indices = [index for index, token in enumerate(sentinel_ids) if token == sentinel]
        lengths_by_index = dict(
            zip(sentinel_indices[len(sentinel_indices) - len(run_lengths) :], run_lengths, strict=True)
        )
        ids: list[int] = []
        runs = []
        for index, token in enumerate(sentinel_ids):
            if run_length := lengths_by_index.get(index):
                runs.append(range(len(ids), len(ids) + run_length))
            ids += [image_token or 0] * run_length if run_length else [token]
        return ids, _place_images(images, runs)

    def _read_image(self, index: int) -> InputImage:
        if index not in self._input_images:
            label = f"image {index + 1}"
            self._input_images[index] = self._processor.read_image(self._images[index], label, self._request.cache_salt)
        return self._input_images[index]

    @cached_property
    def _has_control_placeholder(self) -> bool:
        return not self._tokenizer.control_ids.isdisjoint(
            self._tokenizer.encode(self._tokens.placeholder, special=True)
        )

    def _count_placeholders(self, prompt: Prompt) -> int:
        return sum(segment.text.count(self._tokens.placeholder) for segment in prompt.segments if segment.trusted)

    def _replace_placeholders(self, prompt: Prompt, indices: Sequence[int]) -> Prompt:
        next_indices = iter(indices)
        pattern = re.compile(re.escape(self._tokens.placeholder))
        return _map_trusted_text(prompt, lambda text: pattern.sub(lambda _: _format_marker(next(next_indices)), text))


def create_image_processor(
    checkpoint: Checkpoint, model_name: str, encoder: VisionEncoder | None = None
) -> ImageProcessor | None:
    """Return None if `checkpoint` has no vision tower. For an unsupported one, every image raises its error."""
    has_tower = checkpoint.projector is not None or checkpoint.projector_error
    return ImageProcessor(checkpoint, model_name, encoder) if has_tower else None


def tag_image_tokens(ids: Sequence[int], placed_images: Sequence[PlacedImage]) -> list[int]:
    """Return a copy of `ids` in which each image starts with an ImageToken."""
    tagged = list(ids)
    for placed in placed_images:
        tagged[placed.start] = ImageToken(ids[placed.start], placed.image.key)
    return tagged


def _format_marker(index: int) -> str:
    return f"{_MARKER_PREFIX}{index}E"


def _insert_markers(text: str, images: Sequence[Image], markers: Iterator[str]) -> str:
    pieces: list[str] = []
    start = 0
    for image in images:
        end = max(image.offset, start)
        pieces += text[start:end], next(markers)
        start = end
    return "".join([*pieces, text[start:]])


def _insert_into_messages(messages: Sequence[Message], markers: Iterator[str]) -> list[Message]:
    return [
        structs.replace(message, content=_insert_markers(message.content, message.images, markers), images=())
        for message in messages
    ]


def _map_trusted_text(prompt: Prompt, transform: Callable[[str], str]) -> Prompt:
    segments = [
        PromptSegment(transform(segment.text), True) if segment.trusted else segment for segment in prompt.segments
    ]
    return replace(prompt, segments=segments)


def _place_images(images: Sequence[InputImage], runs: Sequence[range]) -> list[PlacedImage]:
    remaining_runs = iter(runs)
    return [
        PlacedImage(image, tuple(next(remaining_runs) for part in image.layout.parts if isinstance(part, int)))
        for image in images
    ]
