"""Compiles a small Q4_K model for a GPU architecture, and prints the kernels' names."""

import sys

from puna.backends.cuda.batch import QUERY_TILE_SIZE, GraphBucket
from puna.backends.cuda.compiler import KernelVariant, compile_variant
from puna.backends.cuda.device import CountingDevice
from puna.backends.cuda.device_buffers import DeviceBuffers
from puna.formats.views import ComputedTensor
from puna.models.build import build_graph
from puna.quant.types import GgmlType
from tests.support.runners import make_split_options
from tests.support.tiny import make_tiny_llama

MIN_SHARED_BYTES = 99 << 10  # among the GPUs that puna supports

metadata, tensors = make_tiny_llama(hidden_size=256, intermediate_size=256)
graph = build_graph(metadata, tensors)
tensors = {
    name: ComputedTensor(tensor.shape, name, None, GgmlType.Q4_K) if len(tensor.shape) == 2 else tensor
    for name, tensor in tensors.items()
}
buffers = DeviceBuffers(graph, tensors, make_split_options(tokens=256), CountingDevice())
for bucket in (GraphBucket(1, 1, 1, 1, False), GraphBucket(256, 1, 16, QUERY_TILE_SIZE, False)):
    for launch in buffers.lower_graph(bucket):
        print(compile_variant(KernelVariant.from_launch(launch), int(sys.argv[1]), MIN_SHARED_BYTES).metadata.name)
