"""Validates the quantization options, and applies them: a preset or a size limit, overrides and calibration."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from puna.checkpoint import Checkpoint
from puna.convert.allocation import Types, allocate_types, list_candidate_types
from puna.convert.options import QuantTuning
from puna.convert.presets import (
    QUANT_PRESETS,
    choose_tensor_types,
    find_nearest_preset,
    get_quant_preset,
)
from puna.convert.quantize import quantize_tensors, view_in_types
from puna.errors import OutOfMemoryError, RequestError
from puna.evaluation.data_file import read_data_file
from puna.evaluation.scratch_file import open_scratch_file
from puna.formats import checksum
from puna.formats.checksum_io import add_checksums
from puna.formats.gguf import Metadata, compute_gguf_size
from puna.formats.gguf.precision import is_quantizable
from puna.formats.tensor import Tensor
from puna.protocol import Options, Progress
from puna.quant.types import GgmlType
from puna.runtime.memory.budget import MemoryBudget, describe_limit
from puna.runtime.memory.plan import MemoryPlan
from puna.runtime.memory.planner import plan_memory
from puna.runtime.model_spec import ModelSpec
from puna.store import ProgressCallback, ResolvedModel
from puna.units import format_size

AUTO = "auto"
_WRITABLE_TYPES = {preset.default_type.name: preset.default_type for preset in QUANT_PRESETS.values()}
_AUTO_MEMORY_FRACTION = 0.9  # of the free memory, so that the model still loads when a little less is free

Quantized = tuple[dict[str, int | str], dict[str, Tensor]]  # as `quantize_tensors` returns


class QuantRecipe(ExitStack):
    """The constructor raises on invalid options. Tensors from `apply` are valid until the `with` block ends."""

    def __init__(
        self, quantize: str | None = None, imatrix: Path | None = None, tuning: QuantTuning | None = None
    ) -> None:
        super().__init__()
        self._tuning = tuning = tuning or QuantTuning()
        self._imatrix = imatrix
        self._is_auto = (quantize or "").strip().lower() == AUTO
        self._preset = get_quant_preset(quantize) if quantize and not self._is_auto else None
        self._is_sized = self._is_auto or tuning.target_bytes is not None
        self._overrides = [_parse_override(text) for text in tuning.tensor_types]
        self.calibrates = tuning.calibrate or (self._is_sized and not imatrix)
        has_quantized_type = self._is_sized or bool(self._preset and self._preset.default_type.block_weights > 1)
        if quantize and tuning.target_bytes is not None:
            raise RequestError("--target-size chooses the types itself. Remove -q, or use --tensor-type.")
        if imatrix and tuning.calibrate:
            raise RequestError("--calibrate measures its own importance matrix. Remove it or --imatrix.")
        if (imatrix or tuning.calibrate) and not has_quantized_type:
            flag = "--imatrix" if imatrix else "--calibrate"
            raise RequestError(f"{flag} requires a quantized type. Add one, such as -q q4_k_m.")
        if tuning.calibration_token_count and not (tuning.calibrate or self._is_sized):
            raise RequestError("--calibration-tokens requires --calibrate. Add it.")
        self._records = read_data_file(tuning.calibration_path) if tuning.calibration_path else None
        self.retypes_all = bool(self._preset) or self._is_sized
        self.changes_types = self.retypes_all or bool(self._overrides)
        self.description = self._preset.name if self._preset else "a mix of types"

    def apply(
        self,
        metadata: Metadata,
        tensors: Mapping[str, Tensor],
        model: tuple[Checkpoint, ResolvedModel] | None,
        report: ProgressCallback,
    ) -> Quantized:
        """Quantize `tensors`. `model` is what calibration runs: the same weights, with any adapters and template."""
        overrides = self._match_overrides(tensors)
        if not self.calibrates and not self._is_sized:
            types = choose_tensor_types(metadata, tensors, self._preset, bool(self._imatrix)) if self._preset else {}
            return self._quantize(metadata, tensors, types | overrides)
        assert model
        return self._apply_calibrated(metadata, tensors, overrides, *model, report)

    def _apply_calibrated(
        self,
        metadata: Metadata,
        tensors: Mapping[str, Tensor],
        overrides: Types,
        checkpoint: Checkpoint,
        resolved_model: ResolvedModel,
        report: ProgressCallback,
    ) -> Quantized:
        from puna.convert.calibration.feedback import quantize_calibrated
        from puna.convert.calibration.layerwise import LayerwiseModel
        from puna.convert.calibration.sensitivity import predict_divergences
        from puna.convert.calibration.text import select_calibration_samples

        token_count = self._tuning.calibration_token_count
        get_samples = cache(
            partial(select_calibration_samples, checkpoint, resolved_model, self._records, token_count, report)
        )
        if self._preset:
            types = choose_tensor_types(metadata, tensors, self._preset, has_imatrix=True) | overrides
        else:
            candidates = {
                name: [overrides[name]] if name in overrides else list_candidate_types(tensor)
                for name, tensor in tensors.items()
                if is_quantizable(name, tensor)
            }
            if self._is_auto:  # more than 8 bits only makes a model slower
                candidates = {name: _drop_float_types(types) for name, types in candidates.items()}
            smallest = {name: types[0] for name, types in candidates.items()}
            fits = self._make_size_check(metadata, tensors, checkpoint, smallest)
            types = {name: types[-1] for name, types in candidates.items()}
            if not fits(types):
                divergences = predict_divergences(LayerwiseModel(checkpoint), get_samples(), candidates, report)
                types = allocate_types(tensors, candidates, divergences, fits)
            report(Progress(f"types: {_describe_types(tensors, types)}"))
        added_metadata, converted = self._quantize(metadata, tensors, types)
        calibrated_bytes = sum(
            converted[name].nbytes
            for name, type in types.items()
            if type is not tensors[name].type and type.count_bytes(256) < 256
        )
        if self.calibrates and calibrated_bytes:
            file: IO[bytes] = self.enter_context(open_scratch_file(calibrated_bytes, "the quantized tensors"))
            converted |= quantize_calibrated(LayerwiseModel(checkpoint), get_samples(), tensors, types, file, report)
        elif self._tuning.calibrate:
            report(Progress("note: --calibrate has no effect, because no tensor is converted to fewer than 8 bits."))
        return added_metadata, converted

    def _quantize(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], types: Types) -> Quantized:
        preset = self._preset
        if self._is_sized:
            preset = find_nearest_preset(view_in_types(tensors, types))
        return quantize_tensors(metadata, tensors, preset, self._imatrix, types)

    def _match_overrides(self, tensors: Mapping[str, Tensor]) -> Types:
        matrices = {name: tensor for name, tensor in tensors.items() if is_quantizable(name, tensor)}
        types: Types = {}
        for pattern, type in self._overrides:
            names = [name for name in matrices if pattern.search(name)]
            if not names:
                raise RequestError(
                    f"--tensor-type: {pattern.pattern!r} matches no matrix. `puna show --verbose` lists the tensors."
                )
            types = dict.fromkeys(names, type) | types
        for name, type in types.items():
            if matrices[name].shape[-1] % type.block_weights:
                raise RequestError(
                    f"--tensor-type: the rows of {name} have {matrices[name].shape[-1]} weights, and {type.name} needs "
                    f"a multiple of {type.block_weights}. Choose another type for it."
                )
        return types

    def _make_size_check(
        self, metadata: Metadata, tensors: Mapping[str, Tensor], checkpoint: Checkpoint, smallest: Types
    ) -> Callable[[Types], bool]:
        """Return a function that tells whether the model fits with given types. Raise if `smallest` does not."""
        target_bytes = self._tuning.target_bytes
        if target_bytes is not None:
            full_metadata = metadata | self._quantize(metadata, tensors, smallest)[0]
            digests = dict.fromkeys(tensors, checksum.PLACEHOLDER_DIGEST)

            def compute_file_size(types: Types) -> int:
                converted = view_in_types(tensors, types)
                return compute_gguf_size(add_checksums(full_metadata, converted, digests), converted)

            if (min_bytes := compute_file_size(smallest)) > target_bytes:
                raise RequestError(
                    f"{checkpoint.origin}: --target-size is {format_size(target_bytes)}, but the smallest file for "
                    f"this model has {format_size(min_bytes)} ({min_bytes} bytes). Raise it."
                )
            return lambda types: compute_file_size(types) <= target_bytes
        checkpoint.tokenizer.warm_up()  # so that the limits account for it
        limits = [
            limit._replace(free_bytes=int(limit.free_bytes * _AUTO_MEMORY_FRACTION))
            for limit in MemoryBudget().get_limits()
        ]

        def plan_types(types: Types) -> MemoryPlan:
            # A tensor that an adapter replaces keeps the adapter's type.
            kept = {name: type for name, type in types.items() if checkpoint.tensors[name].shape == tensors[name].shape}
            spec = ModelSpec(replace(checkpoint, tensors=view_in_types(checkpoint.tensors, kept)))
            return plan_memory(spec, Options(), limits)

        plan = plan_types(smallest)
        if not plan.meets_targets:
            raise OutOfMemoryError(
                f"{checkpoint.origin}: no quantization runs with a context of {plan.requested_context_length} tokens "
                f"in the {format_size(plan.memory_limit.free_bytes)} free under {describe_limit(plan.memory_limit)}. "
                "Free some memory, or give --target-size or a type such as -q q2_k."
            )
        return lambda types: plan_types(types).meets_targets


def _parse_override(text: str) -> tuple[re.Pattern[str], GgmlType]:
    pattern, _, type_name = text.rpartition("=")
    type = _WRITABLE_TYPES.get(type_name.strip().upper())
    if not pattern or type is None:
        raise RequestError(
            f"--tensor-type: {text!r} is not PATTERN=TYPE, such as attn_v=q8_0. "
            f"The types are {', '.join(_WRITABLE_TYPES)}."
        )
    try:
        return re.compile(pattern), type
    except re.PatternError as error:
        raise RequestError(f"--tensor-type: {pattern!r} is not a regular expression: {error}.") from None


def _drop_float_types(types: list[GgmlType]) -> list[GgmlType]:
    return [type for type in types if type.block_weights > 1] or types


def _describe_types(tensors: Mapping[str, Tensor], types: Types) -> str:
    """Return the percentage of the weights that each type holds."""
    counts: Counter[str] = Counter()
    for name, type in types.items():
        counts[type.name] += tensors[name].row_count * tensors[name].shape[-1]
    return ", ".join(f"{name} {count / counts.total():.0%}" for name, count in counts.most_common())
