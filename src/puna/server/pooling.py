"""Request schemas and helpers shared by the embedding and reranking routes of every API."""

import struct
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Annotated, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from puna import settings
from puna.errors import ModelNotFoundError
from puna.protocol import EmbedRequest, Json, Vectors
from puna.server.context import RequestContext
from puna.server.events import omit_empty
from puna.server.schemas import unsupported
from puna.server.schemas.fields import ModelBody, TextsOrIds, split_inputs

Inputs = tuple[str | tuple[int, ...], ...]

_MAX_BATCH_INPUTS = 512
_MAX_BATCH_LENGTH = 500_000  # characters or token ids
_KEEP_ALIVE_BETWEEN_BATCHES = 5.0  # seconds; replaces a `keep_alive` of 0, which would reload the model for each batch


class PoolingBody(ModelBody, kw_only=True):
    unsupported_fields: ClassVar = unsupported.POOLING

    truncate: bool = True
    prompt_name: str | None = None


class EmbedBody(PoolingBody, kw_only=True):
    input: TextsOrIds = ()
    dimensions: Annotated[int, Meta(ge=0)] = 0
    encoding_format: str = "float"

    @property
    def inputs(self) -> Inputs:
        return split_inputs(self.input, "input")


async def compute_embeddings(context: RequestContext, body: EmbedBody, inputs: Inputs) -> Vectors:
    """Embed `inputs` with the settings of `body`. With no inputs, only load or unload the model."""
    try:
        resolved_model = context.resolve_model(body.model)
    except ModelNotFoundError:
        raise ModelNotFoundError(f'model "{body.model}" not found, try pulling it first') from None
    if inputs:
        request = EmbedRequest(
            inputs=inputs,
            truncate=body.truncate,
            dimensions=body.dimensions or None,
            prompt_name=body.prompt_name,
            options=body.options,
            client_id=context.client_id,
        )

        def embed_batch(batch: slice, keep_alive: float | None) -> Awaitable[Vectors]:
            batch_request = replace(request, inputs=inputs[batch], first_index=batch.start)
            return context.runtime.embed(resolved_model, batch_request, keep_alive)

        vectors = await compute_in_batches(context, body, map(len, inputs), embed_batch)
        context.record.add_result(vectors)
        return vectors
    await context.load_or_unload(body)
    return Vectors(data=b"", width=1, prompt_tokens=0)


async def compute_in_batches(
    context: RequestContext,
    body: PoolingBody,
    input_lengths: Iterable[int],
    compute_batch: Callable[[slice, float | None], Awaitable[Vectors]],
) -> Vectors:
    """Call `compute_batch` with each batch and its keep-alive in turn, so that a worker holds only one at a time."""
    batches = _split_batches(input_lengths)
    keep_alive = body.keep_alive_seconds
    if len(batches) == 1:
        return await compute_batch(batches[0], keep_alive)
    interim_keep_alive = keep_alive
    if keep_alive == 0 or (keep_alive is None and settings.get_keep_alive() == 0):
        interim_keep_alive = _KEEP_ALIVE_BETWEEN_BATCHES
        keep_alive = 0
    results = [await compute_batch(batches[0], interim_keep_alive)]
    input_count = batches[-1].stop
    result_bytes = len(results[0].data) // batches[0].stop * input_count
    # Joining the results copies them once.
    await context.memory.reserve_bytes(2 * result_bytes, f"The result for {input_count:,} inputs")
    for batch in batches[1:]:
        results.append(await compute_batch(batch, keep_alive if batch is batches[-1] else interim_keep_alive))
    return replace(
        results[0],
        data=b"".join(result.data for result in results),
        prompt_tokens=sum(result.prompt_tokens for result in results),
        dropped_tokens=sum(result.dropped_tokens for result in results),
    )


def _split_batches(input_lengths: Iterable[int]) -> list[slice]:
    batches = [slice(0, 0)]
    batch_length = 0
    for index, length in enumerate(input_lengths):
        start = batches[-1].start
        if index - start == _MAX_BATCH_INPUTS or (index > start and batch_length + length > _MAX_BATCH_LENGTH):
            batches.append(slice(index, index + 1))
            batch_length = length
        else:
            batches[-1] = slice(start, index + 1)
            batch_length += length
    return batches


def unpack_rows(vectors: Vectors) -> Iterator[tuple[float, ...]]:
    return struct.iter_unpack(f"<{vectors.width}f", vectors.data)


def serialize_usage(vectors: Vectors) -> Json:
    return {"prompt_tokens": vectors.prompt_tokens, "total_tokens": vectors.prompt_tokens}


def serialize_truncation(vectors: Vectors) -> Json:
    return omit_empty({"dropped_tokens": vectors.dropped_tokens})
