"""Hadamard-folded weights, which a GGUF lists under `prism.hadamard.*`. Such a matrix needs a rotated input."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.graph.ops import Embed, GatedActivation, HadamardTransform, Linear, Normalize, Op
from puna.models.builder import GraphBuilder
from puna.models.hparams import ConfigReader

_REQUIRED_VALUES = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}


def insert_hadamard_transforms(builder: GraphBuilder, metadata: Mapping[str, Any]) -> None:
    """Rewrite `builder.ops` for the folded weights that `metadata` lists, if there are any."""
    if keys.HADAMARD_VERSION in metadata:
        rewriter = _HadamardRewriter(builder, ConfigReader(metadata, builder.hparams.origin, keys.HADAMARD_PREFIX))
        builder.ops = [
            replace(new_op, layer_index=op.layer_index) for op in builder.ops for new_op in rewriter.rewrite_op(op)
        ]


class _HadamardRewriter:
    def __init__(self, builder: GraphBuilder, config: ConfigReader) -> None:
        self._builder = builder
        self._config = config
        for key, expected_values in _REQUIRED_VALUES.items():
            if config.get(key) not in expected_values:
                raise self._make_unsupported_error(f"{keys.HADAMARD_PREFIX}{key} set to {config.get(key)!r:.80}")
        self._block_size = config.get_int("block_size")
        if self._block_size.bit_count() != 1:
            raise config.make_invalid_value_error("block_size", "a power of two")
        self._signs_by_width = self._read_signs() if config.get("sign_mode") == "explicit" else None
        self._folded_tables = set(config.get_string_list("inverse_weight_names"))
        # A folded embedding that is also the LM head needs a rotated input there.
        self._folded_matrices = self._folded_tables.union(config.get_string_list("weight_names"))
        if self._folded_tables - {keys.TOKEN_EMBD_WEIGHT}:
            raise self._make_unsupported_error("a folded table other than the token embedding")

    def rewrite_op(self, op: Op) -> Iterator[Op]:
        folded = [matrix for matrix in op.matrices if matrix.weight in self._folded_matrices]
        if not folded:
            yield op
        elif isinstance(op, Embed) and op.table in self._folded_tables:
            yield op
            yield replace(self._build_transform(op.target, op.target), is_inverse=True)
        elif isinstance(op, Linear):
            if plain_outputs := tuple(output for output in op.outputs if output[1] not in folded):
                yield replace(op, outputs=plain_outputs)
            yield from self._rotate_input(replace(op, outputs=tuple(item for item in op.outputs if item[1] in folded)))
        elif isinstance(op, GatedActivation) and len(folded) == len(op.matrices):
            yield from self._rotate_input(op)
        else:
            raise self._make_unsupported_error(f"{folded[0].weight} folded in a {type(op).__name__} op")

    def _rotate_input(self, op: Linear | GatedActivation) -> Iterator[Op]:
        source = op.source
        rotated = self._builder.declare_buffer("rotated", self._builder.buffer_widths[source])
        if op.norm:
            yield Normalize(source, rotated, op.norm)
            source = rotated
        transform = self._build_transform(source, rotated)
        if ".ssm_out." in op.matrices[0].weight and self._config.get("gdn_v_grouped"):
            transform = replace(transform, slice_order=self._list_grouped_value_heads())
        yield transform
        yield replace(op, source=rotated, norm=None)

    def _build_transform(self, source: str, target: str) -> HadamardTransform:
        width = self._builder.buffer_widths[source]
        if width % self._block_size:
            raise self._config.make_invalid_value_error("block_size", f"a divisor of the input size {width}")
        if self._signs_by_width is None:
            return HadamardTransform(source, target, self._block_size, (1,) * width)
        if width not in self._signs_by_width:
            raise self._config.make_invalid_value_error("sign_widths", f"a list that has the input size {width}")
        return HadamardTransform(source, target, self._block_size, self._signs_by_width[width])

    def _list_grouped_value_heads(self) -> tuple[int, ...]:
        """Return GGUF's value heads in the order in which the matrix was folded: grouped by their key head."""
        key_head_count = self._builder.hparams.get_int(keys.SSM_GROUP_COUNT)
        value_head_count = self._builder.hparams.get_int(keys.SSM_TIME_STEP_RANK)
        return tuple(sorted(range(value_head_count), key=lambda head: head % key_head_count))

    def _read_signs(self) -> dict[int, tuple[int, ...]]:
        widths = self._config.get_int_list("sign_widths")
        values = self._config.get("sign_values")
        if not isinstance(values, list) or len(values) != sum(widths) or any(value not in (1, -1) for value in values):
            raise self._config.make_invalid_value_error("sign_values", f"a list of {sum(widths)} values of 1 or -1")
        remaining = iter(values)
        return {width: tuple(islice(remaining, width)) for width in widths}

    def _make_unsupported_error(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._config.origin}: Hadamard-folded weights with {feature} are not supported. "
            "Choose another quantization of the model."
        )
