"""Parses a request body into a typed struct, as leniently as Ollama, with limits on size and nesting."""

import asyncio
import codecs
import io
import re
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect
from starlette.requests import Request

from puna.errors import RequestError, UnsupportedError
from puna.runtime.memory.admission import MemoryReservation
from puna.units import format_size

MAX_BODY_BYTES = 32_000_000
MAX_NESTING = 100
MAX_VALUES = 2_000_000
MAX_CONTAINERS = 200_000  # objects and arrays
# By field name. A list of token ids is one item.
MAX_ITEMS = {"messages": 32_768, "input": 32_768, "documents": 32_768, "tools": 4096}
# Memory estimates, which include the copies in the server, in the pipe and in the worker.
_MEMORY_PER_BODY_BYTE = 2
_MEMORY_PER_TEXT_BYTE = 6
_MEMORY_PER_WIDE_TEXT_BYTE = 16  # one character above U+FFFF makes Python store a whole string in UTF-32
_MEMORY_PER_VALUE = 120
_MEMORY_PER_CONTAINER = 700
_MAX_RESERVATION_FACTOR = 8  # the reserved length of a body, as a multiple of the part that has arrived
_SCAN_CHUNK_BYTES = 65_536
_MAX_INLINE_BODY_BYTES = 65_536
_BODY_DESCRIPTION = "the request body"
_WIDE_CHARACTER_MARKERS = (b"\xf0", b"\xf3", b"\xf4", b"\\ud8", b"\\uD8")
_INT64_RANGE = range(-(2**63), 2**63)
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)|(?P<half>\\u(?i:d[89a-f][0-9a-f]{2}))")


class BodyTooLargeError(RequestError):
    http_status = 413

    def __init__(self) -> None:
        super().__init__(f"the request body exceeds the limit of {format_size(MAX_BODY_BYTES)}. Split the request.")


class _JsonSize(NamedTuple):
    value_count: int
    container_count: int


async def read_body(request: Request, reservation: MemoryReservation) -> bytes:
    declared_bytes = int(request.headers.get("content-length", 0))
    if declared_bytes > MAX_BODY_BYTES:
        raise BodyTooLargeError
    body = bytearray()
    reserved_length = 0
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        if len(body) > reserved_length:
            # A client that declares a large body and does not send it must hold no memory that others wait for.
            length = min(_MAX_RESERVATION_FACTOR * len(body), declared_bytes or MAX_BODY_BYTES)
            byte_count = (length - reserved_length) * _MEMORY_PER_BODY_BYTE
            await reservation.reserve_bytes(byte_count, "Reading the request body")
            reserved_length = length
    match request.headers.get("content-encoding", "identity").lower():
        case "identity" | "":
            return bytes(body)
        case "zstd":
            return await _decompress_zstd(body, reservation)
        case encoding:
            raise RequestError(f"Content-Encoding {encoding!r} is not supported. Use identity or zstd.")


async def _decompress_zstd(body: bytearray, reservation: MemoryReservation) -> bytes:
    from compression import zstd  # imported lazily: some Python builds lack it

    decompressed = bytearray()
    try:
        with zstd.ZstdFile(io.BytesIO(body)) as file:
            while chunk := file.read(16 * _SCAN_CHUNK_BYTES):
                decompressed += chunk
                if len(decompressed) > MAX_BODY_BYTES:
                    raise BodyTooLargeError
                await reservation.reserve_bytes(len(chunk) * _MEMORY_PER_BODY_BYTE, "Decompressing the request body")
                await asyncio.sleep(0)
    except (zstd.ZstdError, EOFError) as error:
        raise RequestError(f"the request body is not valid zstd: {error}") from None
    return bytes(decompressed)


async def parse_large_body[Body](body: bytes, body_type: type[Body], reservation: MemoryReservation) -> Body | None:
    """Parse `body` on a thread, once the result fits in memory. Return None for a small body."""
    if len(body) <= _MAX_INLINE_BODY_BYTES:
        return None
    await reservation.reserve_bytes(await asyncio.to_thread(_estimate_parsing_memory, body), "Parsing the request body")
    return await asyncio.to_thread(parse_body, body, body_type)


def _estimate_parsing_memory(body: bytes) -> int:
    size = _measure_json(body, _BODY_DESCRIPTION)
    is_wide = any(marker in body for marker in _WIDE_CHARACTER_MARKERS)
    text_bytes = len(body) * (_MEMORY_PER_WIDE_TEXT_BYTE if is_wide else _MEMORY_PER_TEXT_BYTE)
    return text_bytes + size.value_count * _MEMORY_PER_VALUE + size.container_count * _MEMORY_PER_CONTAINER


def _measure_json(data: bytes, description: str) -> _JsonSize:
    """Count the values of `data` without decoding them, and raise RequestError if they exceed a limit."""
    value_count = 0
    container_count = 0
    is_in_string = False
    pending_escape = b""
    for start in range(0, len(data), _SCAN_CHUNK_BYTES):
        chunk = (pending_escape + data[start : start + _SCAN_CHUNK_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.split(b'"')
        structure = b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
        container_count += structure.count(b"{") + structure.count(b"[")
        value_count += structure.count(b",") + structure.count(b"[")
        if value_count > MAX_VALUES:
            raise RequestError(f"{description} exceeds the limit of {MAX_VALUES:,} values. Split the request.")
        if container_count > MAX_CONTAINERS:
            raise RequestError(
                f"{description} exceeds the limit of {MAX_CONTAINERS:,} objects and arrays. Split the request."
            )
    return _JsonSize(value_count, container_count)


def parse_body[Body](body: bytes, body_type: type[Body]) -> Body:
    """Parse `body` as `body_type`. Keys ignore case, null and empty values are unset, and unknown keys are skipped.

    A struct's `unsupported_fields` class variable lists the undeclared keys to reject instead, and its
    `option_aliases` lists the fields that may also be sent inside `options`.
    """
    if not body or body.isspace():
        raise RequestError("missing request body")
    return convert_body(parse_json(body, _BODY_DESCRIPTION), body_type)


def parse_json(data: bytes, description: str) -> Any:
    if len(data) > MAX_CONTAINERS:  # a decoded value takes far more memory than its JSON
        container_count = _measure_json(data, description).container_count
    else:
        container_count = data.count(b"{") + data.count(b"[")  # an upper bound
    depth_error = RequestError(f"{description} nests deeper than the limit of {MAX_NESTING} levels.")
    try:
        value = _decode_json(data)
    except RecursionError:
        raise depth_error from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{description} is not valid JSON: {error}") from None
    if container_count <= MAX_NESTING:
        return value
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [child for container in containers for child in container]
    raise depth_error


def _decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except msgspec.DecodeError as error:
        if "surrogate" not in str(error):
            raise
    text = data.decode("utf-8-sig")
    # JavaScript clients can slice a string inside a surrogate pair. As in Ollama, a lone surrogate becomes U+FFFD.
    return msgspec.json.decode(_SURROGATE_ESCAPE.sub(lambda match: "\ufffd" if match["half"] else match[0], text))


def convert_body[Body](value: Any, body_type: type[Body]) -> Body:
    runtime_type: type = body_type
    try:
        return msgspec.convert(_normalize_body(value, _get_type_info(runtime_type), "$"), body_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {_format_validation_error(str(error))}") from None


def _format_validation_error(message: str) -> str:
    return message.replace(" - at `$.", " in `").replace(" - at `$`", "").replace(" | null", "")


@cache
def _get_type_info(body_type: type) -> inspect.Type:
    return inspect.type_info(body_type)


def _normalize_body(value: Any, type_info: inspect.Type, json_path: str) -> Any:
    """Normalize the struct fields in `value`. Free-form JSON, such as schemas and tool arguments, is not modified."""
    for member_type in type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,):
        if isinstance(member_type, inspect.StructType) and type(value) is dict:
            present_fields = _normalize_keys(value)
            present_fields = _get_aliased_options(present_fields, member_type) | present_fields
            _reject_unsupported_fields(present_fields, member_type, json_path)
            return {
                field.encode_name: _normalize_body(
                    present_fields[field.encode_name], field.type, f"{json_path}.{field.encode_name}"
                )
                for field in member_type.fields
                if field.encode_name in present_fields
            }
        if isinstance(member_type, inspect.CollectionType) and type(value) is list:
            item_types = set(map(type, value))
            if item_types == {int} and min(value) in _INT64_RANGE and max(value) in _INT64_RANGE:
                return value
            _validate_item_count(value, json_path)
            if item_types == {str}:
                return value
            return [
                _normalize_body(item, member_type.item_type, f"{json_path}[{index}]")
                for index, item in enumerate(value)
            ]
        if isinstance(member_type, inspect.IntType) and type(value) in (int, float) and value == int(value):
            if int(value) not in _INT64_RANGE:
                raise msgspec.ValidationError(f"Expected an integer of at most 64 bits - at `{json_path}`")
            return int(value)
    return value


def _validate_item_count(items: list[Any], json_path: str) -> None:
    name = json_path.removeprefix("$.")
    if name in MAX_ITEMS and len(items) > MAX_ITEMS[name]:
        raise RequestError(f"`{name}` has {len(items):,} items, and the limit is {MAX_ITEMS[name]:,}. Send fewer.")


def _normalize_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in fields.items() if value not in (None, "", [], {})}


def _get_aliased_options(fields: dict[str, Any], struct_type: inspect.StructType) -> dict[str, Any]:
    if type(fields.get("options")) is not dict:
        return {}
    aliases = getattr(struct_type.cls, "option_aliases", ())
    return {name: value for name, value in _normalize_keys(fields["options"]).items() if name in aliases}


def _reject_unsupported_fields(present_fields: dict[str, Any], struct_type: inspect.StructType, json_path: str) -> None:
    no_op_tests = getattr(struct_type.cls, "unsupported_fields", {})
    for name, value in present_fields.items():
        if (
            name in no_op_tests
            and not no_op_tests[name](value)
            and all(field.encode_name != name for field in struct_type.fields)
        ):
            full_name = f"{json_path}.{name}".removeprefix("$.")
            raise UnsupportedError(f"`{full_name}` is not supported. Send the request without it.")
