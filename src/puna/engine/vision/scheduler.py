"""Schedules image encoding in time slices between steps, and fits prefill chunks to the images that they contain."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from puna.engine.request import LogitsRequest
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.engine.vision.encoder import InputImage


@dataclass
class EncoderJob:
    """The encoding of one image. The engine loop runs it in time slices."""

    key: bytes
    steps: Generator[bool]  # see `VisionEncoder.encode_image`
    slice_seconds: float
    requests: list[LogitsRequest] = field(default_factory=list)  # those that wait for it
    is_finished: bool = False
    error: PunaError | None = None

    def run_slice(self) -> None:
        deadline = time.perf_counter() + self.slice_seconds
        try:
            for can_continue in self.steps:
                if not can_continue or time.perf_counter() >= deadline:
                    return
        except PunaError as error:
            self.error = error
        self.is_finished = True


class ImageScheduler:
    """One image is encoded at a time, which bounds the memory of activations. The oldest request's comes first."""

    def __init__(self, fail_request: Callable[[LogitsRequest, PunaError], None]) -> None:
        self._fail_request = fail_request
        self._job: EncoderJob | None = None

    def plan_encoding(self, requests: Sequence[LogitsRequest], slice_seconds: float) -> EncoderJob | None:
        """Return the job to run before the next step, if any of the running `requests` waits for an image."""
        missing_images = {request: image for request in requests if (image := _find_missing_image(request))}
        if not missing_images:
            return None
        if self._job is None:
            request, image = next(iter(missing_images.items()))
            assert request.images is not None
            self._job = EncoderJob(image.key, request.images.encoder.encode_image(image), slice_seconds)
        self._job.requests = [request for request, image in missing_images.items() if image.key == self._job.key]
        return self._job

    def select_ready_requests(self, requests: Sequence[LogitsRequest]) -> list[LogitsRequest]:
        """Return those of `requests` whose next token can be computed. Fail the requests of a job that has failed."""
        job = self._job
        if job and job.is_finished:
            self._job = None
            if job.error:
                for request in job.requests:
                    self._fail_request(request, job.error)
        return [
            request
            for request in requests
            if request.handle and not (request.images and request.images.is_waiting(request.handle.length))
        ]

    def limit_chunks(self, token_counts: dict[LogitsRequest, int], max_token_count: int) -> None:
        """Fit each chunk to its images. One that must grow displaces the largest others, unless an older one grew."""
        has_grown = False
        for request in [request for request in token_counts if request.images]:
            if request not in token_counts:
                continue
            assert request.images is not None and request.handle is not None
            allocated_count = token_counts.pop(request)
            token_count = request.images.limit_chunk_size(request.handle.length, allocated_count)
            while not has_grown and sum(token_counts.values()) + token_count > max_token_count:
                del token_counts[max(token_counts, key=token_counts.__getitem__)]
            if sum(token_counts.values()) + token_count <= max_token_count:
                token_counts[request] = token_count
            has_grown |= token_count > allocated_count

    def release_request(self, request: LogitsRequest) -> None:
        if request.images:
            request.images.release_embeddings()
        if self._job and request in self._job.requests:
            self._job.requests.remove(request)
            if not self._job.requests:
                self.clear()

    def clear(self) -> None:
        if self._job:
            self._job.steps.close()
        self._job = None


def _find_missing_image(request: LogitsRequest) -> InputImage | None:
    assert request.handle is not None
    return request.images.find_missing_image(request.handle.length) if request.images else None
