"""Combines a model with its draft head, which is embedded in its own file or is a separate one."""

from dataclasses import dataclass, replace

from puna.backends import registry
from puna.backends.cpu.backend import CpuBackend
from puna.backends.interface import RunnerOptions
from puna.checkpoint import Checkpoint
from puna.errors import ModelFileError, UnsupportedError
from puna.graph.draft_head import DraftHeadGraph
from puna.graph.model_graph import Task
from puna.models.draft_heads import ASSISTANT_ARCHITECTURE, ASSISTANT_TARGET_ARCHITECTURE, build_draft_head_graph
from puna.runtime.model_spec import ModelSpec


@dataclass(frozen=True, eq=False)
class DraftHeadSpec(ModelSpec):
    """`checkpoint` has the tensors and files of both the model and the head."""

    head_graph: DraftHeadGraph

    @property
    def graph(self) -> DraftHeadGraph:
        return self.head_graph


def create_draft_head_spec(spec: ModelSpec, head: Checkpoint) -> DraftHeadSpec:
    """Raise a `PunaError` if `head` cannot draft for `spec`. It may be the checkpoint of `spec` itself."""
    target = spec.checkpoint
    architecture = ASSISTANT_TARGET_ARCHITECTURE if head.architecture == ASSISTANT_ARCHITECTURE else head.architecture
    if architecture != target.architecture or spec.graph.task is not Task.GENERATE:
        raise ModelFileError(
            f"{head.origin}: this draft head is for a generative {architecture} model, which {target.origin} is not. "
            "Use the model's own head."
        )
    if not isinstance(registry.select_backend(spec.graph), CpuBackend):
        raise UnsupportedError(f"{head.origin}: the llama.cpp back end does not run draft heads.")
    graph, tensors = build_draft_head_graph(spec.graph, target.tensors, head.metadata, head.tensors)
    checkpoint = replace(
        target,
        tensors=tensors,
        files=tuple(dict.fromkeys((*target.files, *head.files))),
        file_versions=tuple(sorted({*target.file_versions, *head.file_versions})),
    )
    head_spec = DraftHeadSpec(checkpoint, graph)
    head_spec.estimate_memory(RunnerOptions(cache_bytes=0))  # raises for an unsupported tensor type
    return head_spec
