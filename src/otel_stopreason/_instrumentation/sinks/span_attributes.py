"""Declares the span attributes, and builds them from a request and from a `Generation`."""

from typing import Any

import msgspec
from msgspec.structs import astuple

from otel_stopreason._errors import sanitize_text
from otel_stopreason._generation import Generation
from otel_stopreason._protocol.routing import Route

OPERATION_ATTRIBUTE = "gen_ai.operation.name"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
REQUEST_STREAM = "gen_ai.request.stream"
CHOICE_COUNT = "gen_ai.request.choice.count"
ERROR_TYPE = "error.type"
OUTCOME_ATTRIBUTE = "stopreason.outcome"
ATTRIBUTES = {
    "reasons": "gen_ai.response.finish_reasons",
    "cap": "gen_ai.request.max_tokens",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "provider": "gen_ai.provider.name",
    "request_model": "gen_ai.request.model",
    "response_model": "gen_ai.response.model",
    "response_id": "gen_ai.response.id",
    "outcome": OUTCOME_ATTRIBUTE,
    "cause": "stopreason.cause",
    "masked": "stopreason.masked",
    "endpoint": "stopreason.endpoint",
    "configured_cap": "stopreason.configured_cap",
    "refusal_category": "stopreason.refusal_category",
    "prompt_version": "stopreason.prompt_version",
    "call_site": "stopreason.call_site",
    "libraries": "stopreason.libraries",
    "cap_known": "stopreason.cap_known",
    "estimated_output_tokens": "stopreason.estimated_output_tokens",
    "generation_id": "stopreason.generation_id",
    "retry_of": "stopreason.retry_of",
    "call_stack": "stopreason.call_stack",
    "unfinished_choices": "stopreason.unfinished_choices",
}
"""The attribute name for each field of `Generation`."""

_FieldNames = tuple[str | None, ...]
"""For each field of `Generation` in order, its attribute name, or None to omit the field."""
_FIELD_NAMES: _FieldNames = tuple(map(ATTRIBUTES.get, Generation.__struct_fields__))
_MISSING_FINISH_REASON = "error"


def build_attributes(generation: Generation, field_names: _FieldNames = _FIELD_NAMES) -> dict[str, Any]:
    """Return the span attributes of the known fields of `generation`."""
    attributes = {}
    for name, value in zip(field_names, astuple(generation)):  # noqa: B905
        if value is not None and name is not None:
            attributes[name] = value
    attributes[OUTCOME_ATTRIBUTE] = str(generation.outcome)
    if generation.cause:
        attributes[ATTRIBUTES["cause"]] = str(generation.cause)
    if generation.cap is not None:  # Redundant with the cap attribute.
        del attributes[ATTRIBUTES["cap_known"]]
    if not generation.reasons:
        del attributes[ATTRIBUTES["reasons"]]
    elif generation.unfinished_choices:
        reasons = attributes[ATTRIBUTES["reasons"]] = list(generation.reasons)
        for reason_index in generation.unfinished_choices:
            reasons.insert(reason_index, _MISSING_FINISH_REASON)
    return attributes


class SpanTemplate(msgspec.Struct, frozen=True, gc=False):
    """The parts of a span that are the same for all calls with one route, model and response mode."""

    name: str
    request_attributes: dict[str, Any]
    """The attributes that are set at the start of the span, where samplers can read them."""
    remaining_field_names: _FieldNames


def build_template(
    route: Route, model: str | None, is_streamed: bool | None, choice_count: int | None
) -> SpanTemplate:
    name = route.dialect.operation
    attributes: dict[str, Any] = {
        OPERATION_ATTRIBUTE: name,
        ATTRIBUTES["provider"]: route.provider,
        SERVER_ADDRESS: route.host,
    }
    if route.port:
        attributes[SERVER_PORT] = route.port
    if model:
        model = attributes[ATTRIBUTES["request_model"]] = sanitize_text(model)
        name = f"{name} {model}"
    if is_streamed:
        attributes[REQUEST_STREAM] = True
    if choice_count not in (None, 1):
        attributes[CHOICE_COUNT] = choice_count
    remaining_field_names = tuple(
        None if field_name in attributes else field_name for field_name in _FIELD_NAMES
    )
    return SpanTemplate(name, attributes, remaining_field_names)
