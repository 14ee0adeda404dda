"""Finds the response bodies in a log of calls, so that `tokens` counts outputs and never prompts."""

from typing import Any

from otel_stopreason._sources.envelopes import extract_record_fields, get_items, is_response
from otel_stopreason._sources.format_matching import get_matcher
from otel_stopreason._sources.formats import FORMATS, Format
from otel_stopreason._sources.json_paths import decode_embedded_json
from otel_stopreason._sources.logged_requests import has_prompt


def find_responses(value: Any, formats: tuple[Format, ...] = FORMATS) -> list[Any] | None:
    """Return the response bodies in a decoded JSON value, or None if it is not a log of calls."""
    bodies: list[Any] = []
    is_log = False
    for record in get_items(value):
        if type(record) is not dict:
            continue
        if reader := get_matcher(formats).find_format(record):
            is_log, fields = True, reader.extract_fields(record)
            for item in map(decode_embedded_json, reader.select_items(record)):
                bodies += find_responses(item, reader.format.item_formats or FORMATS) or ()
        elif formats is FORMATS:
            fields = extract_record_fields(record)
            is_call = "request" in fields and ("response" in record or has_prompt(fields["request"]))
            is_log = is_log or is_call or "custom_id" in record
        else:
            continue
        if type(body := decode_embedded_json(fields.get("response"))) is dict and is_response(body):
            bodies.append(body)
    return bodies if bodies or is_log else None
