"""Extracts fields from the span attributes of this package and of other instrumentations."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from msgspec.structs import astuple

from otel_stopreason._sources.code_generation import compile_function
from otel_stopreason._sources.field_aliases import Fields, compile_extractor, map_columns
from otel_stopreason._sources.json_paths import decode_embedded_json
from otel_stopreason._sources.otlp_schema import Attribute
from otel_stopreason._sources.read_status import InvalidRecordError

_COLUMN_PREFIX = "attributes."
_ATTRIBUTE_NAMESPACES = ("gen_ai.", "llm.", "stopreason.", "ai.")
_NESTED_NAMESPACES = ("gen_ai", "llm", "stopreason", "openinference", "output")
_ATTRIBUTE_FIELDS = {
    "openinference.span.kind": "span_kind",
    "gen_ai.operation.name": "span_kind",
    "llm.invocation_parameters": "request",
    "gen_ai.output.messages": "response",
    "output.value": "response",
    "stopreason.outcome": "own_outcome",
}
"""The attributes that `FIELD_ALIASES` does not cover. Of two with the same field, the later is preferred."""
_NUMBERED_REASON_PATTERN = re.compile(r"gen_ai\.completion\.\d+\.finish_reason")
_READ_STATEMENTS: dict[type | None, tuple[str, ...]] = {
    Attribute: (
        "value = value.value",
        "value = value.string_value or value.int_value or value.bool_value or select_content(astuple(value))",
    ),
    dict: (
        "if type(value := value.get('value')) is dict:",
        "    value = value.get('stringValue') or value.get('intValue') or select_content(value.values())",
    ),
    None: (),
}
"""The statements that replace `value`, an item of an attribute list, by its content, for each item type."""

_get_key = itemgetter("key")


def extract_attribute_fields(attributes: Any) -> Fields:
    """Return the fields in `attributes`, which is an object or a list of `{key, value}` objects."""
    try:
        if type(attributes) is not list:
            attributes = _flatten_attributes(decode_embedded_json(attributes))
            return _compile_attribute_extractor(None, *attributes)(attributes)
        if attributes and type(attributes[0]) is Attribute:
            return _compile_attribute_extractor(Attribute, *[attribute.key for attribute in attributes])(
                attributes
            )
        return _compile_attribute_extractor(dict, *map(_get_key, attributes))(attributes)
    except (AttributeError, KeyError, TypeError):
        raise InvalidRecordError(
            "span attributes must be an object or a list of {key, value} objects"
        ) from None


@lru_cache(maxsize=1024)
def _compile_attribute_extractor(item_type: type | None, *names: str) -> Callable[[Any], Fields]:
    """Return the extractor for the attributes `names`. `item_type` is None if they are in an object."""
    keys = {
        name.removeprefix(_COLUMN_PREFIX): index if item_type else name for index, name in enumerate(names)
    }
    columns = map_columns([name for name in keys if name.startswith(_ATTRIBUTE_NAMESPACES)])
    columns += [(field, name) for name, field in _ATTRIBUTE_FIELDS.items() if name in keys]
    statements, constants = (
        _READ_STATEMENTS[item_type],
        {"select_content": _select_content, "astuple": astuple},
    )
    extract_fields = compile_extractor(
        [(field, keys[name]) for field, name in columns if field != "time"],  # The span has its own time.
        *statements,
        **constants,
    )
    reason_keys = [key for name, key in keys.items() if _NUMBERED_REASON_PATTERN.fullmatch(name)]
    if "gen_ai.response.finish_reasons" in keys or len(reason_keys) < 2:
        return extract_fields
    read_value = compile_function("value", *statements, "return value", **constants)
    return lambda attributes: (
        extract_fields(attributes) | {"reasons": [read_value(attributes[key]) for key in reason_keys]}
    )


def _select_content(alternatives: Iterable[Any]) -> Any:
    """Return the content of an OTLP `AnyValue`, given its fields, of which one is set."""
    for value in alternatives:
        if value is not None:
            if type(value) is dict:
                return tuple([_select_content(item.values()) for item in value.get("values") or ()])
            return value
    return None


def _flatten_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` with dotted names for nested namespaces, which Phoenix stores as objects."""
    pending_namespaces = [
        (name, value) for name in _NESTED_NAMESPACES if type(value := attributes.get(name)) is dict
    ]
    flattened_attributes = dict(attributes) if pending_namespaces else attributes
    while pending_namespaces:
        prefix, namespace = pending_namespaces.pop()
        for key, value in namespace.items():
            flattened_attributes[name := f"{prefix}.{key}"] = value
            if type(value) is dict and name not in _ATTRIBUTE_FIELDS:
                pending_namespaces.append((name, value))
    return flattened_attributes
