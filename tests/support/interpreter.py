"""A reference interpreter: runs a graph on one whole sequence in NumPy, following the ops' docstrings."""

import math

import numpy as np

from puna.graph import attention_ops, ops, recurrent_ops, stream_ops
from puna.graph.ops import Activation, Embed, Pool


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: lambda x: x * sigmoid(x),
    Activation.GELU: lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    Activation.GELU_TANH: lambda x: x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.SIGMOID: sigmoid,
    Activation.TANH: np.tanh,
    Activation.RELU_SQUARED: lambda x: np.maximum(x, 0) ** 2,
    Activation.SOFTPLUS: lambda x: np.logaddexp(0, x),
}


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def mask_largest(scores, count):
    """Return a mask of each row's `count` largest scores. Of equal scores, the first wins."""
    return np.argsort(np.argsort(-scores, kind="stable")) < count


def build_hadamard_matrix(block_size, width):
    """Return a block-diagonal matrix of normalized Walsh-Hadamard matrices."""
    indices = np.arange(block_size)
    block = (-1.0) ** np.bitwise_count(indices[:, None] & indices) / math.sqrt(block_size)
    return np.kron(np.eye(width // block_size), block).astype(np.float32)


def interpret_graph(graph, tensors, tokens, token_type_boundary=None):
    """Return one row of logits per token, or the single pooled row."""
    interpreter = _Interpreter(graph, tensors, np.asarray(tokens), token_type_boundary)
    for op in graph.ops:
        interpreter.run_op(op)
    return interpreter.buffers[graph.output_buffer]


class _Interpreter:
    def __init__(self, graph, tensors, tokens, token_type_boundary):
        self.graph = graph
        self.tensors = tensors
        self.tokens = tokens
        self.positions = np.arange(len(tokens))
        self.token_types = (self.positions >= (token_type_boundary or len(tokens))).astype(int)
        self.buffers = {}
        self.caches = {}

    def run_op(self, op):
        """Expose only `op.input_buffers` and keep only `op.output_buffers`, so that a wrong declaration fails."""
        run = {
            ops.Embed: self.run_embed,
            ops.Normalize: self.run_normalize,
            ops.Linear: self.run_linear,
            ops.GatedActivation: self.run_gated_activation,
            ops.Elementwise: self.run_elementwise,
            ops.StridedSlice: self.run_strided_slice,
            ops.HadamardTransform: self.run_hadamard_transform,
            ops.BroadcastGate: self.run_broadcast_gate,
            ops.Attention: self.run_attention,
            ops.MoE: self.run_moe,
            ops.GatedDeltaNet: self.run_gated_delta_net,
            recurrent_ops.CausalConv: self.run_causal_conv,
            recurrent_ops.SelectiveScan: self.run_selective_scan,
            stream_ops.MixStreams: self.run_mix_streams,
            stream_ops.StreamSimilarity: self.run_stream_similarity,
            stream_ops.NgramEmbed: self.run_ngram_embed,
            attention_ops.SelectKeyBlocks: self.run_select_key_blocks,
            attention_ops.SparseAttention: self.run_sparse_attention,
            attention_ops.LatentAttention: self.run_latent_attention,
            attention_ops.HeadwiseLinear: self.run_headwise_linear,
            ops.GatherOutputs: self.run_gather_outputs,
            ops.Pool: self.run_pool,
        }[type(op)]
        # Later ops have fewer rows, so they cannot read a buffer that these two ops do not write.
        retained = {} if isinstance(op, ops.GatherOutputs | ops.Pool) else self.buffers
        self.buffers = {name: self.buffers[name] for name in op.input_buffers}
        run(op)
        self.buffers = retained | {name: self.buffers[name] for name in op.output_buffers}

    def read_weight(self, name):
        return self.tensors[name].read_floats().reshape(self.tensors[name].shape)

    def write_buffer(self, target, values, accumulate=False):
        assert values.shape[1] == self.graph.buffer_widths[target]
        self.buffers[target] = self.buffers[target] + values if accumulate else values

    def apply_norm(self, x, norm, group_size=None):
        if norm is None:
            return x
        groups = x.reshape(len(x), -1, group_size or x.shape[-1])
        groups = groups - groups.mean(-1, keepdims=True) * norm.centered
        groups = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + norm.epsilon)
        groups = groups * self.read_weight(norm.weight).reshape(-1, groups.shape[-1]) if norm.weight else groups
        groups = groups + self.read_weight(norm.bias).reshape(-1, groups.shape[-1]) if norm.bias else groups
        return groups.reshape(x.shape)

    def apply_linear(self, x, matrix, expert=...):
        result = x @ np.atleast_2d(self.read_weight(matrix.weight)[expert]).T
        result = result + self.read_weight(matrix.bias)[expert] if matrix.bias else result
        return result[:, matrix.rows] if matrix.rows else result

    def run_embed(self, op):
        table = self.read_weight(op.table).reshape(-1, self.graph.buffer_widths[op.target])
        rows = {
            Embed.IndexBy.TOKEN: self.tokens,
            Embed.IndexBy.POSITION: self.positions,
            Embed.IndexBy.TOKEN_TYPE: np.minimum(self.token_types, len(table) - 1),
        }[op.index_by]
        self.write_buffer(op.target, op.scale * table[rows], op.accumulate)

    def run_normalize(self, op):
        self.write_buffer(op.target, self.apply_norm(self.buffers[op.source], op.norm, op.group_size), op.accumulate)

    def run_linear(self, op):
        x = self.apply_norm(self.buffers[op.source], op.norm)
        for target, matrix in op.outputs:
            self.write_buffer(target, op.scale * self.apply_linear(x, matrix), op.accumulate)

    def run_gated_activation(self, op):
        x = self.apply_norm(self.buffers[op.source], op.norm)
        activation = ACTIVATIONS[op.activation]
        up = self.apply_linear(x, op.up)
        self.write_buffer(op.target, activation(self.apply_linear(x, op.gate)) * up if op.gate else activation(up))

    def run_elementwise(self, op):
        values = op.scale * ACTIVATIONS[op.activation](op.inner_scale * self.buffers[op.source])
        if op.factor:
            values = values * self.buffers[op.factor][:, op.factor_offset :][:, : values.shape[1]]
        self.write_buffer(op.target, values, op.accumulate)

    def run_strided_slice(self, op):
        slice_index, offset = np.divmod(np.arange(self.graph.buffer_widths[op.target]), op.size)
        self.write_buffer(op.target, self.buffers[op.source][:, op.start + slice_index * op.stride + offset])

    def run_broadcast_gate(self, op):
        gates = op.scale * ACTIVATIONS[op.activation](self.buffers[op.gate])
        groups = self.buffers[op.source].reshape(len(gates), -1, self.graph.buffer_widths[op.target] // gates.shape[1])
        self.write_buffer(op.target, (gates[:, :, None] * groups).reshape(len(gates), -1), op.accumulate)

    def prepare_heads(self, buffer, size, norm, rope=None):
        x = self.apply_norm(self.buffers[buffer], norm, size).reshape(len(self.tokens), -1, size).astype(np.float64)
        if rope:
            uses_long_rope = self.graph.long_rope_threshold and len(self.tokens) > self.graph.long_rope_threshold
            frequencies = rope.long_frequencies if uses_long_rope else rope.frequencies
            angles = self.positions[:, None, None] * np.array(frequencies)
            pairs = np.arange(angles.shape[-1])
            real, imaginary = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
            rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles) * rope.attention_factor
            x[..., real] = rotated.real
            x[..., imaginary] = rotated.imag
        return x.swapaxes(0, 1)

    def run_attention(self, op):
        if op.key:
            keys = self.prepare_heads(op.key, op.head_size, op.key_norm, op.rope)
            self.caches[op.cache_index] = keys, self.prepare_heads(op.value, op.head_size, op.value_norm)
        group_size = op.num_heads // op.num_kv_heads
        keys, values = (np.repeat(heads, group_size, axis=0) for heads in self.caches[op.cache_index])
        scores = op.scale * self.prepare_heads(op.query, op.head_size, op.query_norm, op.rope) @ keys.swapaxes(1, 2)
        distances = self.positions - self.positions[:, None]
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        if op.alibi_slopes:
            scores += np.array(op.alibi_slopes)[:, None, None] * distances
        if bias := op.relative_bias:
            buckets = np.take(bias.buckets, distances + len(bias.buckets) // 2, mode="clip")
            scores += self.read_weight(bias.table).T[:, buckets]
        scores[:, ((distances > 0) & op.causal) | (abs(distances) >= (op.sliding_window or math.inf))] = -np.inf
        sinks = self.read_weight(op.sinks) if op.sinks else np.full(op.num_heads, -np.inf)
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], -1)
        attended = (softmax(scores)[..., :-1] @ values).swapaxes(0, 1)
        self.write_buffer(op.target, attended.reshape(len(self.tokens), -1).astype(np.float32))

    def run_hadamard_transform(self, op):
        slices = self.buffers[op.source].reshape(len(self.tokens), len(op.slice_order), -1)
        rows = slices[:, op.slice_order].reshape(len(self.tokens), -1)
        matrix = build_hadamard_matrix(op.block_size, len(op.signs)) * np.array(op.signs, np.float32)
        self.write_buffer(op.target, rows @ (matrix if op.is_inverse else matrix.T))

    def run_moe(self, op):
        x = self.apply_norm(self.buffers[op.source], op.norm)
        router_logits = self.buffers[op.router_logits]
        routing = op.routing
        scores = sigmoid(router_logits) if routing.sigmoid else softmax(router_logits)
        groups = scores + self.read_weight(routing.selection_bias) if routing.selection_bias else scores
        groups = groups.reshape(len(x), routing.group_count, -1)
        group_scores = np.sort(groups)[..., -2 if routing.sigmoid else -1 :].sum(-1)
        eligible = np.where(mask_largest(group_scores, routing.top_group_count)[..., None], groups, -np.inf)
        routing_weights = scores * mask_largest(eligible.reshape(scores.shape), op.top_k)
        if op.renormalize:
            routing_weights = routing_weights / routing_weights.sum(-1, keepdims=True)
        if op.expert_scales:
            routing_weights = routing_weights * self.read_weight(op.expert_scales)
        total = 0
        for expert in range(router_logits.shape[1]):
            gate = op.gate and self.apply_linear(x, op.gate, expert)
            up = self.apply_linear(x, op.up, expert)
            activated = ACTIVATIONS[op.activation](gate) * up if op.gate else ACTIVATIONS[op.activation](up)
            if op.swiglu_limit:
                gate = np.minimum(gate, op.swiglu_limit)
                activated = gate * sigmoid(1.702 * gate) * (np.clip(up, -op.swiglu_limit, op.swiglu_limit) + 1)
            total = total + routing_weights[:, expert, None] * self.apply_linear(activated, op.down, expert)
        self.write_buffer(op.target, routing.scale * total, op.accumulate)

    def run_gated_delta_net(self, op):
        length = len(self.tokens)
        conv_weight = self.read_weight(op.conv_weight)
        padded = np.pad(self.buffers[op.source], ((op.conv_kernel_size - 1, 0), (0, 0)))
        convolved = sum(padded[tap:][:length] * conv_weight[:, tap] for tap in range(op.conv_kernel_size))
        qkv = ACTIVATIONS[Activation.SILU](convolved)
        queries_and_keys, values = np.split(qkv, [2 * op.num_key_heads * op.key_size], axis=1)
        key_head_indices = np.arange(op.num_value_heads) % op.num_key_heads
        key_head_indices = np.sort(key_head_indices) if op.grouped_heads else key_head_indices
        queries_and_keys = queries_and_keys.reshape(length, 2, op.num_key_heads, op.key_size)[:, :, key_head_indices]
        queries_and_keys = queries_and_keys / np.sqrt((queries_and_keys**2).sum(-1, keepdims=True) + 1e-6)
        values = values.reshape(length, op.num_value_heads, op.value_size)
        decays = np.exp(
            self.read_weight(op.decay_rate) * np.logaddexp(0, self.buffers[op.alpha] + self.read_weight(op.decay_bias))
        )
        betas = self.buffers[op.beta]
        state = np.zeros((op.num_value_heads, op.key_size, op.value_size))
        rows = []
        for (query, key), value, decay, beta in zip(queries_and_keys, values, decays, betas, strict=True):
            state *= decay[:, None, None]
            delta = sigmoid(beta)[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
            state += key[:, :, None] * delta[:, None]
            rows.append(np.einsum("hk,hkv->hv", query, state).ravel() / op.key_size**0.5)
        self.write_buffer(op.target, np.array(rows, np.float32))

    def run_causal_conv(self, op):
        padded = np.pad(self.buffers[op.source], (((op.kernel_size - 1) * op.dilation, 0), (0, 0)))
        taps = enumerate(self.read_weight(op.weight).T)
        convolved = sum(padded[tap * op.dilation :][: len(self.tokens)] * weight for tap, weight in taps)
        convolved = convolved + self.read_weight(op.bias) if op.bias else convolved
        self.write_buffer(op.target, ACTIVATIONS[op.activation](convolved))

    def run_selective_scan(self, op):
        length = len(self.tokens)
        inputs, projections = np.split(self.buffers[op.source], [op.num_heads * op.head_size], axis=1)
        projections = projections.reshape(length, 2, op.group_count, -1).repeat(op.num_heads // op.group_count, axis=2)
        time_steps = np.logaddexp(0, self.buffers[op.time_step] + self.read_weight(op.time_step_bias))[..., None]
        state = np.zeros((op.num_heads, op.state_size, op.head_size))
        rows = []
        for x, (b, c), dt in zip(inputs.reshape(length, op.num_heads, -1), projections, time_steps, strict=True):
            state = np.exp(self.read_weight(op.decay_rate) * dt)[..., None] * state + b[..., None] * (dt * x)[:, None]
            rows.append((np.einsum("hn,hnp->hp", c, state) + self.read_weight(op.skip_weight) * x).ravel())
        self.write_buffer(op.target, np.array(rows, np.float32))

    def run_mix_streams(self, op):
        gated = sigmoid(self.buffers[op.gate]) * self.buffers[op.source]
        self.write_buffer(op.target, gated.reshape(len(gated), -1, self.graph.buffer_widths[op.target]).mean(1))

    def run_stream_similarity(self, op):
        products = self.buffers[op.query] * self.buffers[op.key]
        products = products.reshape(len(products), self.graph.buffer_widths[op.target], -1)
        dots = products.sum(-1) / products.shape[-1] ** 0.5
        self.write_buffer(op.target, np.sign(dots) * np.sqrt(np.maximum(abs(dots), 1e-6)))

    def run_ngram_embed(self, op):
        history = [op.boundary_token] * (len(op.multipliers) - 1)  # the latest token first
        hashes = []
        for token in self.tokens.tolist():
            hashes.append(np.bitwise_xor.accumulate(np.array([token, *history]) * op.multipliers)[1:])
            history = [token] * len(history) if token == op.boundary_token else [token, *history[:-1]]
        rows = np.repeat(hashes, len(op.head_sizes) // len(history), axis=1) % op.head_sizes + op.head_offsets
        self.write_buffer(op.target, op.scale * self.read_weight(op.table)[rows].reshape(len(rows), -1))

    def run_select_key_blocks(self, op):
        block_count = len(self.tokens) // op.block_size
        means = np.zeros_like(self.buffers[op.key])  # each at the position of its block's first token
        blocks = self.buffers[op.key][: block_count * op.block_size].reshape(-1, op.block_size, op.head_size)
        means[:: op.block_size][:block_count] = blocks.mean(1)
        self.buffers[op.key] = means
        keys = self.prepare_heads(op.key, op.head_size, op.key_norm, op.rope)[0, :: op.block_size]
        scores = np.maximum(self.prepare_heads(op.query, op.head_size, None, op.rope) @ keys.T, 0).sum(0)
        scores[np.arange(len(keys)) >= (self.positions[:, None] + 1) // op.block_size] = -np.inf
        width = self.graph.buffer_widths[op.target]
        scores = np.pad(scores, ((0, 0), (0, width)), constant_values=-np.inf)
        self.write_buffer(op.target, np.argsort(-scores, kind="stable")[:, :width])

    def attend_where(self, op, queries, keys, values, is_visible=True):
        is_visible = is_visible & (self.positions <= self.positions[:, None])
        attended = softmax(np.where(is_visible, op.scale * queries @ keys.swapaxes(1, 2), -np.inf)) @ values
        self.write_buffer(op.target, attended.swapaxes(0, 1).reshape(len(self.tokens), -1).astype(np.float32))

    def run_sparse_attention(self, op):
        blocks = self.positions // op.block_size
        is_selected = (self.buffers[op.selection][:, :, None] == blocks).any(1)
        is_in_tail = blocks >= (self.positions[:, None] + 1) // op.block_size
        group_size = op.num_heads // op.num_kv_heads
        queries = self.prepare_heads(op.query, op.head_size, None, op.rope)
        keys = self.prepare_heads(op.key, op.head_size, None, op.rope).repeat(group_size, axis=0)
        values = self.prepare_heads(op.value, op.head_size, None).repeat(group_size, axis=0)
        self.attend_where(op, queries, keys, values, is_selected | is_in_tail)

    def run_latent_attention(self, op):
        def join_parts(latent, rotated):
            rotated = self.prepare_heads(rotated, 2 * len(op.rope.frequencies), None, op.rope)
            return np.concatenate([self.prepare_heads(latent, op.latent_size, None), rotated], axis=-1)

        keys = join_parts(op.latent, op.rope_key)
        self.attend_where(op, join_parts(op.query, op.rope_query), keys, keys[..., : op.latent_size])

    def run_headwise_linear(self, op):
        weight = self.read_weight(op.matrix.weight)
        heads = self.buffers[op.source].reshape(len(self.tokens), len(weight), -1)[..., : weight.shape[-1]]
        self.write_buffer(op.target, np.einsum("thi,hoi->tho", heads, weight).reshape(len(heads), -1))

    def run_gather_outputs(self, op):
        self.buffers = {name: self.buffers[name] for name in op.buffers}

    def run_pool(self, op):
        rows = self.buffers[op.source]
        pooled = {Pool.Method.MEAN: rows.mean(0), Pool.Method.FIRST: rows[0], Pool.Method.LAST: rows[-1]}
        self.buffers = {op.target: pooled[op.method][None]}
