"""Encodes images with a vision tower that is loaded on first use, and caches their embeddings by content hash."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from puna import system
from puna.backends.interface import RunnerOptions
from puna.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import enable_verification, verify_unread_tensors
from puna.errors import OutOfMemoryError, UnsupportedError
from puna.graph.image_inputs import ImageInputSpec
from puna.jit.memory import allocate_array
from puna.units import format_size

if TYPE_CHECKING:
    from puna.backends.cpu.vision_runner import CpuVisionRunner
    from puna.models.vision.build import VisionModel
    from puna.multimodal.layout import ImageLayout

MAX_CACHED_BYTES = 128 << 20  # of embeddings; the latest image is kept regardless of its size

_POLL_SECONDS = 0.002  # how long a step waits for the background thread


@dataclass(frozen=True, eq=False)
class InputImage:
    """An image that is known to decode. Its pixels are not kept, since a cache may make them unnecessary."""

    key: bytes  # a hash of the content, the tower, the preprocessing and the cache salt
    data: bytes = field(repr=False)
    label: str  # for error messages
    decoding_bytes: int
    layout: ImageLayout
    model: VisionModel
    projector: Checkpoint


class VisionEncoder:
    """The tower of one set of text weights. The engine thread calls it, for one image at a time.

    `can_allocate` says whether the process may grow by a number of bytes. `backend` is the text model's.
    """

    def __init__(self, options: RunnerOptions, backend: str, can_allocate: Callable[[int], bool]) -> None:
        self.options = options
        self._backend = backend
        self._can_allocate = can_allocate
        self._executor = ThreadPoolExecutor(1, "puna-vision")  # loads the tower, and decodes and resizes images
        self._input_spec: ImageInputSpec | None = None
        self._runner: CpuVisionRunner | None = None
        self._projector: Checkpoint | None = None  # of `_runner`
        self._embeddings: dict[bytes, NDArray[np.float32]] = {}  # least recently used first
        self._tower_bytes = 0
        self._job_bytes = 0
        self._cached_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self._tower_bytes + self._job_bytes + self._cached_bytes

    def validate_model(self, model: VisionModel, model_name: str) -> None:
        """Raise UnsupportedError unless the text model's runner can take the embeddings of `model`."""
        if self._backend != "cpu":
            raise UnsupportedError(
                f"{model_name} is loaded on the {self._backend} back end, which does not take images. "
                "Set PUNA_BACKEND=cpu to use images."
            )
        self._input_spec = self._input_spec or model.input_spec
        if model.input_spec != self._input_spec:
            raise UnsupportedError(
                f"{model_name} shares its weights with a loaded model that has another type of vision tower. "
                "Stop that model."
            )

    def require_decoding_memory(self, byte_count: int, label: str) -> None:
        """Any thread may call this."""
        if not self._can_allocate(byte_count):
            raise OutOfMemoryError(
                f"{label}: decoding it needs {format_size(byte_count)}, which exceeds the free memory. "
                "Resize it, or free some memory."
            )

    def get_embeddings(self, image: InputImage) -> NDArray[np.float32] | None:
        embeddings = self._embeddings.pop(image.key, None)
        if embeddings is not None:
            self._embeddings[image.key] = embeddings
        return embeddings

    def encode_image(self, image: InputImage) -> Generator[bool]:
        """Encode `image` into the cache, in short units of work. After each, yield whether the next can start now."""
        from puna.multimodal.patches import PatchSequence

        layout = image.layout
        future = None
        try:
            self._reserve_memory(image)
            future = self._executor.submit(self._prepare_inputs, image)
            while wait([future], _POLL_SECONDS).not_done:
                yield False
            runner, crops = future.result()
            embeddings = allocate_array((layout.token_count, image.model.graph.output_width), np.float32)
            for crop, output in zip(crops, np.split(embeddings, layout.crop_count), strict=True):
                for _ in runner.encode_crop(PatchSequence(image.model, crop), output):
                    yield True
        except MemoryError:
            raise _make_memory_error(image, self._job_bytes) from None
        finally:
            if future:
                future.cancel()
            self._job_bytes = 0
        self._embeddings[image.key] = embeddings
        self._cached_bytes += embeddings.nbytes
        self._evict_embeddings(max(MAX_CACHED_BYTES, embeddings.nbytes))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._close_runner()
        self._evict_embeddings(0)

    def _reserve_memory(self, image: InputImage) -> None:
        """Raise OutOfMemoryError unless `image` can be encoded, and its tower loaded if necessary."""
        from puna.backends.cpu.vision_runner import estimate_vision_memory

        layout = image.layout
        estimate = estimate_vision_memory(image.model)
        pixel_bytes = 7 * max(size.width * size.height for size in (layout.crop_size, *layout.resize_steps[-1:]))
        embedding_bytes = 4 * layout.token_count * image.model.graph.output_width
        job_bytes = estimate.get_cache_bytes(layout.tokens_per_crop) + embedding_bytes + pixel_bytes
        job_bytes = max(job_bytes, image.decoding_bytes + pixel_bytes)  # the source is freed before the tower runs
        needs_loading = not self._has_tower(image)
        required_bytes = job_bytes + needs_loading * (estimate.weight_bytes + estimate.scratch_bytes)
        if not self._can_allocate(required_bytes):
            self._evict_embeddings(0)
            if not self._can_allocate(required_bytes):
                raise _make_memory_error(image, required_bytes)
        self._job_bytes = job_bytes
        self._tower_bytes = estimate.weight_bytes + estimate.scratch_bytes

    def _has_tower(self, image: InputImage) -> bool:
        projector = self._projector
        return projector is not None and projector.tensors is image.projector.tensors

    def _prepare_inputs(self, image: InputImage) -> tuple[CpuVisionRunner, list[NDArray[np.uint8]]]:
        from puna.multimodal.crops import make_crops
        from puna.multimodal.decode import decode_image

        crops = make_crops(image.model.config, image.layout, decode_image(image.data, image.label))
        system.trim_heap()
        return self._load_tower(image), crops

    def _load_tower(self, image: InputImage) -> CpuVisionRunner:
        """Return the runner of `image.projector`, which replaces that of any other model."""
        from puna.backends.cpu.vision_runner import CpuVisionRunner

        if self._runner is None or not self._has_tower(image):
            self._close_runner()
            verified = enable_verification(replace(image.projector, tensors=image.model.tensors))
            self._runner = CpuVisionRunner(replace(image.model, tensors=verified.tensors), self.options)
            verify_unread_tensors(image.projector)
            self._projector = image.projector
        return self._runner

    def _close_runner(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = self._projector = None

    def _evict_embeddings(self, max_bytes: int) -> None:
        while self._cached_bytes > max_bytes:
            self._cached_bytes -= self._embeddings.pop(next(iter(self._embeddings))).nbytes


def _make_memory_error(image: InputImage, required_bytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{image.label}: encoding its {image.layout.token_count} tokens needs {format_size(required_bytes)} for the "
        "vision tower and its activations, which exceeds the free memory. Free some memory, or lower "
        "PUNA_MAX_IMAGE_TOKENS."
    )
