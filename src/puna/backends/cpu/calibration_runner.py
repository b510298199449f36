"""A CPU runner that also exposes the activations inside a mixture of experts, which no buffer of the graph holds."""

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.moe import ExpertAssignment
from puna.backends.cpu.runner import CpuRunner
from puna.graph.ops import MoE


class CalibrationRunner(CpuRunner):
    def get_expert_activations(
        self, op: MoE, token_count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
        """Return the expert and the slot of each token's `top_k` assignments, and each slot's input to `op.down`.

        `op` must be the last MoE op of the last step, because all of them share the arrays of `lower_moe`.
        """
        slot_count = token_count * op.top_k
        key = op.top_k, self._graph.buffer_widths[op.router_logits]
        width = self._weights.get_matrix(op.up).layout.rows
        records = self._workspace.get_array(("assignments", *key), slot_count, 2 * len(ExpertAssignment.fields))
        activated = self._workspace.get_array(("activated", *key), slot_count, get_row_stride(width))
        experts, slots = records[:slot_count].view(np.int64).T
        return experts, slots, activated[:slot_count, :width]
