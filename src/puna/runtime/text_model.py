"""Opens a model's tokenizer and chat template without its weights, to tokenize text and count tokens."""

from pathlib import Path

from puna import system
from puna.checkpoint import open_checkpoint
from puna.engine.inputs.processor import ModelProcessor
from puna.engine.inputs.prompt_builder import ContextLimit
from puna.engine.served_model import ServedModel
from puna.engine.vision.processor import create_image_processor
from puna.errors import OutOfMemoryError
from puna.graph.model_graph import Task
from puna.models.task import TASK_CAPABILITIES
from puna.protocol import ModelInfo
from puna.runtime.memory.budget import MemoryBudget, describe_limit
from puna.runtime.memory.load_planner import MAX_BYTES_PER_TOKEN, MIN_BYTES_PER_TOKEN
from puna.runtime.model_spec import ModelSpec
from puna.store.resolved_model import ResolvedModel
from puna.units import format_size


def open_text_model(resolved_model: ResolvedModel, budget: MemoryBudget) -> ServedModel:
    """Return a model that serves only requests that need no forward pass."""
    adapter_paths = [Path(path) for path in resolved_model.adapters]
    spec = ModelSpec(open_checkpoint(Path(resolved_model.weights), adapter_paths, resolved_model.projector_path))
    graph = spec.graph
    _require_tokenizer_memory(resolved_model.name, spec.vocabulary_size, budget)
    processor = ModelProcessor(spec.checkpoint, resolved_model, is_generative=graph.task is Task.GENERATE)
    system.trim_heap()
    return ServedModel(
        resolved_model=resolved_model,
        info=ModelInfo(kind=TASK_CAPABILITIES[graph.task], context_length=graph.context_length),
        processor=processor,
        max_context=ContextLimit(graph.context_length, "the model's trained length"),
        output_size=graph.buffer_widths[graph.output_buffer],
        adapter_id=None,
        model_fingerprint="",
        image_processor=create_image_processor(spec.checkpoint, resolved_model.name),
    )


def _require_tokenizer_memory(model_name: str, vocabulary_size: int, budget: MemoryBudget) -> None:
    """Evict idle models for the largest estimate, and raise OutOfMemoryError if even the smallest does not fit."""
    resident_bytes = system.get_resident_bytes()
    min_bytes = MIN_BYTES_PER_TOKEN * vocabulary_size
    if not any(
        budget.can_grow_to(resident_bytes + size) for size in (MAX_BYTES_PER_TOKEN * vocabulary_size, min_bytes)
    ):
        limit = min(budget.get_limits(), key=lambda limit: limit.free_bytes)
        raise OutOfMemoryError(
            f"{model_name}: its tokenizer needs at least {format_size(min_bytes)} of memory, and "
            f"{format_size(max(limit.free_bytes, 0))} is free under {describe_limit(limit)}. "
            "Stop another model, or raise the limit."
        )
