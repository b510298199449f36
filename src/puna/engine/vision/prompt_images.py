"""The images of one request: where their tokens are, and what a step needs to compute those tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from puna.backends.interface import ImageInputs, ImageRun, ScheduledSequence
from puna.graph.image_inputs import ImageAttention, ImageInputSpec

if TYPE_CHECKING:
    from puna.engine.vision.encoder import InputImage, VisionEncoder


class ImageToken(int):
    """The id of an image's first token. It equals only the same token of the same image.

    Every prefix cache compares token lists, so none of them can match a prefix past the start of a different image.
    """

    key: bytes

    def __new__(cls, token: int, key: bytes) -> Self:
        instance = super().__new__(cls, token)
        instance.key = key
        return instance

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return int.__hash__(self)


@dataclass(frozen=True)
class PlacedImage:
    image: InputImage
    runs: tuple[range, ...]  # the prompt positions of its embeddings, between which there may be text tokens

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].stop


class PromptImages:
    """Holds the embeddings of an image only while the prefill needs them. Only the engine thread calls it."""

    def __init__(self, placed_images: Sequence[PlacedImage], spec: ImageInputSpec, encoder: VisionEncoder) -> None:
        self.encoder = encoder
        self._placed_images = placed_images
        self._spec = spec
        self._embeddings: dict[bytes, NDArray[np.float32]] = {}

    def find_missing_image(self, length: int) -> InputImage | None:
        """Return the next image after `length` computed tokens, if it is not encoded yet."""
        remaining = [placed.image for placed in self._placed_images if placed.end > length]
        self._embeddings = {
            image.key: self._embeddings[image.key] for image in remaining if image.key in self._embeddings
        }
        return remaining[0] if remaining and not self._acquire_embeddings(remaining[0]) else None

    def is_waiting(self, length: int) -> bool:
        """Whether the token after `length` computed ones belongs to an image that is not encoded yet."""
        return any(
            placed.start <= length < placed.end and not self._acquire_embeddings(placed.image)
            for placed in self._placed_images
        )

    def limit_chunk_size(self, length: int, token_count: int) -> int:
        """Return the size of the chunk at `length`, which stops before any image that is not encoded.

        A bidirectional run cannot be split. A chunk stops before it, or if it starts in it, grows to include it.
        """
        end = length + token_count
        for placed in self._placed_images:
            if placed.end <= length or placed.start >= end:
                continue
            if not self._acquire_embeddings(placed.image):
                return placed.start - length
            if self._spec.attention is not ImageAttention.CAUSAL and end < placed.end:
                return (placed.start if placed.start > length else placed.end) - length
        return token_count

    def attach_inputs(self, sequence: ScheduledSequence, length: int) -> None:
        """Set the image inputs of `sequence`, whose tokens follow `length` computed ones."""
        end = length + len(sequence.tokens)
        image_runs = []
        for placed in self._placed_images:
            if placed.end <= length or placed.start >= end:
                continue
            embeddings = self._embeddings[placed.image.key]
            for run in placed.runs:
                first = max(run.start, length)
                if first < min(run.stop, end):
                    rows = embeddings[first - run.start : min(run.stop, end) - run.start]
                    image_runs.append(ImageRun(first - length, rows))
                embeddings = embeddings[len(run) :]
        if self._spec.mrope_sections:
            sequence.image_inputs = ImageInputs(self._spec, image_runs, self._compute_rope_positions(length, end))
        elif image_runs:
            sequence.image_inputs = ImageInputs(self._spec, image_runs)
        if self._spec.uses_pad_token and image_runs:
            tokens = sequence.tokens = list(sequence.tokens)
            for offset, rows in image_runs:
                tokens[offset : offset + len(rows)] = [0] * len(rows)

    def remove_image_tokens(self, tokens: Sequence[int]) -> list[int]:
        positions = {position for placed in self._placed_images for run in placed.runs for position in run}
        return [token for position, token in enumerate(tokens) if position not in positions]

    def release_embeddings(self) -> None:
        self._embeddings.clear()

    def _acquire_embeddings(self, image: InputImage) -> bool:
        if image.key not in self._embeddings:
            embeddings = self.encoder.get_embeddings(image)
            if embeddings is None:
                return False
            self._embeddings[image.key] = embeddings
        return True

    def _compute_rope_positions(self, start: int, end: int) -> NDArray[np.int32]:
        """Return M-RoPE's time, row and column for each token. An image advances the position by its longer side."""
        positions = np.repeat(np.arange(start, end, dtype=np.int32)[:, None], 3, axis=1)
        skipped_count = 0
        for placed in self._placed_images:
            grid = placed.image.layout.token_grid
            first = max(placed.start, start)
            stop = min(placed.end, end)
            if first < stop:
                row, column = np.divmod(np.arange(first, stop) - placed.start, grid.width)
                offsets = np.stack([np.zeros_like(row), row, column], axis=1)
                positions[first - start : stop - start] = placed.start - skipped_count + offsets
            image_skipped_count = placed.end - placed.start - max(grid)
            positions[max(placed.end - start, 0) :] -= image_skipped_count
            skipped_count += image_skipped_count
        return positions
