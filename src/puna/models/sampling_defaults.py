"""A model's own sampling defaults: from generation_config.json, and to and from GGUF's `general.sampling.*` keys.

The server imports this, so it must not import NumPy.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs, to_builtins

from puna.formats.gguf import MetadataValue, ValueType
from puna.formats.json_file import read_json
from puna.protocol import Options

GENERATION_CONFIG = "generation_config.json"
_PREFIX = "general.sampling."
_MAX_FLOAT = 1e6
_MAX_INT32 = 2**31 - 1
# llama.cpp samplers that puna does not implement. Each is enabled by a nonzero value.
_UNSUPPORTED_KEYS = (f"{_PREFIX}mirostat", f"{_PREFIX}xtc_probability")
# The same for generation_config.json: transformers' options that change the output, with their neutral values.
_UNSUPPORTED_CONFIG_KEYS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
}


class _Parameter(NamedTuple):
    option: str
    gguf_name: str  # as llama.cpp or Ollama reads it
    minimum: float
    maximum: float
    is_integer: bool = False
    config_aliases: tuple[str, ...] = ()  # other names in generation_config.json

    @property
    def gguf_key(self) -> str:
        return _PREFIX + self.gguf_name


_PARAMETERS = (
    _Parameter("temperature", "temp", 0, _MAX_FLOAT),
    _Parameter("top_k", "top_k", -1, _MAX_INT32, is_integer=True),
    _Parameter("top_p", "top_p", 0, 1),
    _Parameter("min_p", "min_p", 0, 1),
    _Parameter("typical_p", "typ_p", 0, 1),
    _Parameter("repeat_last_n", "penalty_last_n", -1, _MAX_INT32, is_integer=True, config_aliases=("penalty_last_n",)),
    _Parameter(
        "repeat_penalty", "penalty_repeat", 0, _MAX_FLOAT, config_aliases=("repetition_penalty", "penalty_repeat")
    ),
    _Parameter("presence_penalty", "penalty_present", -_MAX_FLOAT, _MAX_FLOAT),
    _Parameter("frequency_penalty", "penalty_freq", -_MAX_FLOAT, _MAX_FLOAT),
)


class SamplingDefaults(NamedTuple):
    options: Options
    warnings: tuple[str, ...]  # one for each value that is ignored


def read_generation_config(directory: Path) -> SamplingDefaults:
    """Accept transformers' and Ollama's parameter names. `do_sample: false` selects greedy decoding."""
    path = directory / GENERATION_CONFIG
    config = read_json(path) if path.exists() else {}
    if config.get("do_sample") is False:
        config = {**config, "temperature": 0}
    keys = {}
    for parameter in _PARAMETERS:
        names = (*parameter.config_aliases, parameter.option)
        keys[parameter] = next((name for name in names if config.get(name) is not None), parameter.option)
    options, warnings = _parse_values(config, keys, f"{GENERATION_CONFIG}: ")
    unsupported = [
        f"{GENERATION_CONFIG}: {key} is ignored, so output may differ from transformers'."
        for key, neutral_value in _UNSUPPORTED_CONFIG_KEYS.items()
        if config.get(key) not in (None, neutral_value)
    ]
    return SamplingDefaults(options, (*warnings, *unsupported))


def parse_sampling_metadata(metadata: Mapping[str, Any]) -> SamplingDefaults:
    options, warnings = _parse_values(metadata, {parameter: parameter.gguf_key for parameter in _PARAMETERS}, "")
    unsupported = [
        f"{key} is ignored: puna does not implement that sampler." for key in _UNSUPPORTED_KEYS if metadata.get(key)
    ]
    return SamplingDefaults(options, (*warnings, *unsupported))


def resolve_sampling_defaults(metadata: Mapping[str, Any], config_defaults: Options) -> Options:
    """Return a model's own defaults. As in Ollama, `metadata` overrides the config blob's `config_defaults`."""
    return structs.replace(config_defaults, **to_builtins(parse_sampling_metadata(metadata).options))


def encode_sampling_metadata(options: Options) -> dict[str, MetadataValue]:
    """Return the GGUF entries for the sampling parameters that `options` sets."""
    return {
        parameter.gguf_key: MetadataValue.encode(value, ValueType.INT32 if parameter.is_integer else ValueType.FLOAT32)
        for parameter in _PARAMETERS
        if (value := getattr(options, parameter.option)) is not None
    }


def _parse_values(values: Mapping[str, Any], keys: Mapping[_Parameter, str], prefix: str) -> SamplingDefaults:
    options: dict[str, Any] = {}
    warnings = []
    for parameter, key in keys.items():
        value = values.get(key)
        if value is None:
            continue
        is_in_range = type(value) in (int, float) and parameter.minimum <= value <= parameter.maximum
        if is_in_range and not (parameter.is_integer and value % 1):
            # Six digits survive float32, so a directory and its GGUF give the same value.
            options[parameter.option] = int(value) if parameter.is_integer else float(f"{value:.6g}")
        else:
            warnings.append(
                f"{prefix}{key} is {value!r:.40}, expected {'an integer' if parameter.is_integer else 'a number'} "
                f"from {parameter.minimum:.10g} to {parameter.maximum:.10g}. It is ignored; correct or remove it."
            )
    return SamplingDefaults(Options(**options), tuple(warnings))
