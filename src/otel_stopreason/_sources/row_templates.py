"""Parses the fields that need no classification: names, caps, identifiers and a recorded outcome."""

from functools import lru_cache
from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._sources.field_aliases import Fields
from otel_stopreason._sources.field_parsing import (
    parse_boolean,
    parse_count,
    parse_identifier,
    parse_string_list,
    parse_trace_id,
    redact_name,
)
from otel_stopreason._sources.row import CAUSES, OUTCOMES, Row
from otel_stopreason._sources.timestamps import parse_timestamp

_NAME_FIELDS = ("provider", "request_model", "response_model", "endpoint", "prompt_version")
_TEMPLATE_FIELDS = (
    *_NAME_FIELDS,
    *("cap", "cap_known", "configured_cap", "streamed"),
    *("outcome", "cause", "masked", "call_site", "call_stack", "libraries"),
)
"""The fields with few distinct values. Each combination is parsed once, which halves the cost of a row."""


def create_row(fields: Fields, decimal_mark: str = ".") -> tuple[Row, Outcome | None]:
    """Return a row without reasons or token counts, and the outcome that `fields` records, if any."""
    values = tuple(map(fields.get, _TEMPLATE_FIELDS))
    try:
        template, outcome = _get_template(values, decimal_mark)
    except TypeError:  # A list or an object is not hashable.
        template, outcome = _build_template(values, decimal_mark)
    row: Row = template.__copy__()  # type: ignore[attr-defined]
    if "time" in fields:
        row.time = parse_timestamp(fields["time"])
    if "trace_id" in fields:
        row.trace_id = parse_trace_id(fields["trace_id"])
    if "response_id" in fields:
        row.response_id = parse_identifier(fields["response_id"])
    if "generation_id" in fields:
        if outcome:
            row.generation_id, row.output_inspected = parse_identifier(fields["generation_id"]), True
        else:  # OpenRouter's name for the response id.
            row.response_id = row.response_id or parse_identifier(fields["generation_id"])
    if outcome and "retry_of" in fields:
        row.retry_of = parse_identifier(fields["retry_of"])
    if outcome and (estimated_tokens := fields.get("estimated_output_tokens")) is not None:
        row.estimated_output_tokens = parse_count(estimated_tokens, "estimated_output_tokens", decimal_mark)
    return row, outcome


def _build_template(values: tuple[Any, ...], decimal_mark: str) -> tuple[Row, Outcome | None]:
    fields = {name: value for name, value in zip(_TEMPLATE_FIELDS, values, strict=True) if value is not None}
    outcome = OUTCOMES.get(str(fields.get("outcome")).lower())
    row = Row(1, outcome or Outcome.UNEXPECTED)
    for name in _NAME_FIELDS:
        setattr(row, name, _parse_name(fields.get(name)))
    row.cap = parse_count(fields.get("cap"), "cap", decimal_mark)
    row.configured_cap = parse_count(fields.get("configured_cap"), "configured_cap", decimal_mark)
    row.streamed = parse_boolean(fields["streamed"]) if "streamed" in fields else None
    row.cap_known = row.cap is not None or parse_boolean(fields.get("cap_known"))
    if outcome:
        row.cause = CAUSES.get(str(fields.get("cause")).lower())
        row.masked = parse_boolean(fields.get("masked"))
        row.call_site = redact_name(_parse_name(fields.get("call_site")))
        for name in ("call_stack", "libraries"):
            setattr(row, name, tuple(map(redact_name, parse_string_list(fields.get(name, ()), name))) or None)
        if "cap_known" not in fields:
            row.cap_known = row.infer_cap_known()
    return row, outcome


_get_template = lru_cache(maxsize=4096)(_build_template)


def _parse_name(value: Any) -> str | None:
    return str(value) if type(value) in (str, int, float) else None
