"""Helpers that build, interpret or convert a model directory or GGUF."""

from puna.checkpoint.loader import open_checkpoint
from puna.formats.gguf import write_gguf
from puna.models.build import build_graph
from tests.support.interpreter import interpret_graph
from tests.support.model_configs import TOKENS


def load_graph(source):
    checkpoint = open_checkpoint(source)
    return build_graph(checkpoint.metadata, checkpoint.tensors)


def run_reference(source, tokens=TOKENS, token_type_boundary=None):
    checkpoint = open_checkpoint(source)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    return interpret_graph(graph, checkpoint.tensors, tokens, token_type_boundary)


def write_model_gguf(path, metadata, tensors):
    with path.open("wb") as file:
        write_gguf(file, metadata, tensors)
    return path


def convert_to_gguf(directory, path):
    checkpoint = open_checkpoint(directory)
    return write_model_gguf(path, checkpoint.metadata, checkpoint.tensors)
