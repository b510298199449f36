"""Typed, validated access to a model's hyperparameters, in GGUF metadata or a JSON config."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from puna.errors import ModelFileError
from puna.formats.gguf import keys

MAX_INT_VALUE = 2**31 - 1
MTP_LAYER_COUNT_KEY = "nextn_predict_layers"


class ConfigReader:
    """A key may list aliases, as in "n_embd|hidden_size". Null counts as absent. Without a default, it is required."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.values = values
        self.origin = origin
        self._prefix = prefix

    def get(self, key: str, default: Any = None) -> Any:
        for name in key.split("|"):
            if (value := self.values.get(self._prefix + name)) is not None:
                return value.tolist() if hasattr(value, "tolist") else value
        return default

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get_int(self, key: str, default: int | None = None, *, layer: int | None = None, minimum: int = 1) -> int:
        """If `layer` is given, the value may also be a list with one entry per layer."""
        value = self.get(key, default)
        if layer is not None and isinstance(value, list | tuple) and layer < len(value):
            value = value[layer]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, Integral) or not minimum <= int(value) <= MAX_INT_VALUE:
            raise self.make_invalid_value_error(key, f"an integer of at least {minimum}")
        return int(value)

    def get_float(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value):
            raise self.make_invalid_value_error(key, "a number")
        return float(value)

    def get_positive_float(self, key: str, default: float | None = None) -> float:
        if (value := self.get_float(key, default)) <= 0:
            raise self.make_invalid_value_error(key, "a positive number")
        return value

    def get_float_list(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_number, values)):
            raise self.make_invalid_value_error(key, f"a list of {length} numbers")
        return [float(value) for value in values]

    def get_int_list(self, key: str, length: int | None = None) -> list[int]:
        """Return a list of integers from 0 to 2**63 - 1. Without a `length`, it may be absent."""
        values = self.get(key, [])
        is_valid = isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
        if not is_valid or length not in (None, len(values)):
            raise self.make_invalid_value_error(key, f"a list of {length or 'some'} non-negative integers")
        return list(values)

    def get_string(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.make_invalid_value_error(key, "a string")
        return value

    def get_string_list(self, key: str) -> list[str]:
        values = self.get(key, [])
        if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
            raise self.make_invalid_value_error(key, "a list of strings")
        return list(values)

    def get_section(self, key: str) -> ConfigReader:
        if not isinstance(values := self.get(key, {}), Mapping):
            raise self.make_invalid_value_error(key, "an object")
        return ConfigReader(values, self.origin)

    def make_invalid_value_error(self, key: str, expected: str) -> ModelFileError:
        actual = f"is {self.get(key)!r:.80}" if key in self else "is missing"
        names = [self._prefix + name for name in key.split("|")]
        reported_name = next((name for name in names if self.values.get(name) is not None), " or ".join(names))
        return ModelFileError(
            f"{self.origin}: the setting {reported_name} {actual}, but must be {expected}. "
            "Correct it, or fetch the model again."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e38


class HParams(ConfigReader):
    """The GGUF keys that start with the architecture's name, addressed without that prefix."""

    def __init__(self, metadata: Mapping[str, Any], origin: str) -> None:
        self.architecture = ConfigReader(metadata, origin).get_string(keys.ARCHITECTURE)
        super().__init__(metadata, origin, f"{self.architecture}.")

    @property
    def hidden_size(self) -> int:
        return self.get_int(keys.EMBEDDING_LENGTH)

    @property
    def layer_count(self) -> int:
        """Excludes multi-token prediction (MTP) layers, which only draft tokens."""
        return self.get_int(keys.BLOCK_COUNT, minimum=1 + self.mtp_layer_count) - self.mtp_layer_count

    @property
    def mtp_layer_count(self) -> int:
        return self.get_int(MTP_LAYER_COUNT_KEY, 0, minimum=0)

    def get_head_count(self, layer: int = 0) -> int:
        return self.get_int(keys.HEAD_COUNT, layer=layer)

    def get_kv_head_count(self, layer: int = 0) -> int:
        head_count = self.get_head_count(layer)
        kv_head_count = self.get_int(keys.HEAD_COUNT_KV, head_count, layer=layer)
        if head_count % kv_head_count:
            raise self.make_invalid_value_error(keys.HEAD_COUNT_KV, f"a divisor of the head count, {head_count}")
        return kv_head_count

    def get_head_size(self, is_sliding: bool = False) -> int:
        size = self.get_int(keys.KEY_LENGTH, self.hidden_size // self.get_head_count())
        return self.get_int(keys.KEY_LENGTH_SWA, size) if is_sliding else size

    def is_layer_in_pattern(self, key: str, period: int, layer: int, excludes_first: bool = False) -> bool:
        """`key` holds one flag per layer, or a period N that excludes every Nth layer. A period of 0 excludes none.

        The excluded layer is the last of each period, or the first if `excludes_first` is set.
        """
        value = self.get_int(key, period, layer=layer, minimum=0)
        if isinstance(self.get(key), list | tuple):
            return bool(value)
        return value == 0 or layer % value != (0 if excludes_first else value - 1)
