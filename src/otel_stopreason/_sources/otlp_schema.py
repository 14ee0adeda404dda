"""Decodes a line of OTLP JSON with its span attributes as structs, and without the keys that no path reads.

An attribute is two nested objects. Structs take a quarter fewer instructions to decode and read than dicts.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import msgspec

from otel_stopreason._sources.formats import OTLP_FORMAT, SPAN_FORMAT


class AnyValue(msgspec.Struct, gc=False, rename="camel", forbid_unknown_fields=True):
    """An attribute value. One field is set."""

    string_value: Any = None
    int_value: Any = None
    bool_value: Any = None
    array_value: Any = None
    double_value: Any = None
    kvlist_value: Any = None
    bytes_value: Any = None


class Attribute(msgspec.Struct, gc=False):
    """An item of a span's `attributes`."""

    key: str
    value: AnyValue


def _define_object(field_types: dict[str, Any]) -> Any:
    """Return the type of a dictionary that keeps only the keys of `field_types`, each of them optional."""
    return TypedDict("Object", field_types, total=False)  # type: ignore[operator]


def _define_container(steps: Sequence[str], item_type: Any) -> Any:
    """Return the type of a value that has `item_type` at the path `steps`."""
    if not steps:
        return item_type
    child_type = _define_container(steps[1:], item_type)
    if steps[0] == "*":
        return list[child_type]  # type: ignore[valid-type]
    return _define_object(dict.fromkeys(steps[0].split("|"), child_type))


def _create_decoder() -> msgspec.json.Decoder[Any]:
    span_paths = " ".join(SPAN_FORMAT.paths.values()).split()
    span_keys = [key for path in span_paths for key in path.partition("/")[0].split("|")]
    span_type = _define_object(dict.fromkeys(span_keys, Any) | {"attributes": list[Attribute]})
    batches_type = _define_container(OTLP_FORMAT.items.split("/")[1:], span_type)
    return msgspec.json.Decoder(dict[Literal["resourceSpans"], batches_type])  # type: ignore[valid-type]


decode_otlp_line = _create_decoder().decode
"""Raises `msgspec.ValidationError` for a line that has another structure, and needs the untyped decoder."""
