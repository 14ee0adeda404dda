"""Classifies saved responses, whose dialect is identified by their fields instead of a URL."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from otel_stopreason._errors import InputError, ParseError
from otel_stopreason._generation import Generation
from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.dialects.base import Dialect
from otel_stopreason._protocol.json_decoding import parse_object
from otel_stopreason._protocol.outcome import CallMetadata, build_generation
from otel_stopreason._protocol.state import Request, ResponseState
from otel_stopreason._protocol.stop_reasons import (
    NO_OVERRIDES,
    ReasonOverrides,
    load_reason_overrides,
    parse_reason_overrides,
)
from otel_stopreason._validation import require_positive_integer

Document = dict[str, Any]


class IncompleteResponseError(InputError):
    """The response is a warm-up, or a background generation that is still in progress."""


def classify(
    response: object, cap: int | None = None, *, reasons: Mapping[str, str] | None = None
) -> Generation:
    """Return why `response` stopped. Requires no instrumentation, and is not affected by it.

    Args:
        response: An SDK's response object, a dict, or JSON as bytes or text, in any dialect.
        cap: The output limit that was sent. Unless it is given or the response repeats it, a masked
            truncation is not detected and most causes are unknown.
        reasons: Additional stop reasons and their outcomes. Defaults to `OTEL_PYTHON_STOPREASON_REASONS`.

    Raises:
        ValueError: `response` is not a finished generation, or an argument is invalid.
        TypeError: `response` is a stream or another unsupported object.
    """
    return parse_response(response, cap, resolve_overrides(reasons))[0]


def resolve_overrides(reasons: Mapping[str, str] | None) -> ReasonOverrides:
    """Parse `reasons`, or the environment variable if it is None."""
    if reasons is not None:
        return parse_reason_overrides(reasons)
    try:
        return load_reason_overrides()
    except InputError:
        return NO_OVERRIDES  # The instrumentor reports an invalid value, which must not fail a request.


def parse_response(
    response: object,
    cap: int | None,
    overrides: ReasonOverrides = NO_OVERRIDES,
    *,
    provider: str | None = None,
    request: Document | None = None,
    may_be_event: bool = True,
) -> tuple[Generation, Dialect, Document]:
    """Return the generation, its dialect and its decoded body.

    `request` is the logged request body, whose cap applies if `cap` is None. With `may_be_event`, the output
    is not analyzed if `response` resembles one event of a stream. Raises what `classify` raises.
    """
    body = response if type(response) is dict else _convert_to_dict(response)
    dialect, state = find_dialect(body), ResponseState()
    if dialect.normalize_body:
        body = dialect.normalize_body(body)
    dialect.parse_body(state, body)
    if not (
        state.recognized
        or state.pending
        or "stop_reason" in body
        or "finish_reason" in body
        # An SDK returns only responses with a 2xx status. A saved error may have had any status.
        or (state.failed and hasattr(response, "model_dump"))
    ):
        raise InputError(f"not a generation: {_describe_non_generation(body)}")
    if may_be_event and (is_stream_event(body) if dialect.is_fallback else dialect.matches_event(body)):
        state.outputs.clear()
    state.ended = True
    return _build_saved_generation(dialect, state, cap, overrides, provider, request), dialect, body


def parse_events(
    events: Iterable[Document],
    cap: int | None,
    overrides: ReasonOverrides = NO_OVERRIDES,
    *,
    provider: str | None = None,
    request: Document | None = None,
) -> Generation:
    """Return the generation of a saved stream. The parameters and errors are those of `parse_response`."""
    documents = list(events)
    dialect = next(filter(None, map(_find_event_dialect, documents)), None) or _get_fallback_dialect()
    state = ResponseState()
    for document in documents:
        dialect.parse_event(state, dialect.normalize_body(document) if dialect.normalize_body else document)
    if not (state.stopped or state.blocked or (state.recognized and state.failed)):
        raise InputError("not a generation: the events have no stop reason in any known format")
    return _build_saved_generation(dialect, state, cap, overrides, provider, request)


def _build_saved_generation(
    dialect: Dialect,
    state: ResponseState,
    cap: int | None,
    overrides: ReasonOverrides,
    provider: str | None,
    logged_request: Document | None,
) -> Generation:
    if state.pending or state.warm_up:
        raise IncompleteResponseError("not a finished generation: response is a warm-up or in progress")
    try:
        request = dialect.parse_request(logged_request) if logged_request else Request()
    except ParseError:
        request = Request()
    if cap is not None:
        request.cap = require_positive_integer(cap, "cap")
    request.cap_known = request.cap is not None  # A logged request may omit fields.
    request.expects_json |= bool(state.echoed_request and state.echoed_request.expects_json)
    return build_generation(state, request, CallMetadata(provider), streamed=None, overrides=overrides)


def find_dialect(body: Document) -> Dialect:
    """Return the first dialect in the registry that recognizes the fields of `body`."""
    for dialect in load_dialects().values():
        if dialect.matches_body(body):
            return dialect
    return _get_fallback_dialect()


def _find_event_dialect(event: Document) -> Dialect | None:
    for dialect in load_dialects().values():
        if dialect.matches_event(event):
            return dialect
    return None


def is_stream_event(body: Document) -> bool:
    """Return whether `body` is one event of a stream, with or without a stop reason."""
    return _find_event_dialect(body) is not None


@cache
def get_repeated_events() -> Mapping[str, str]:
    """Map each event type with a stop reason to the type of a later event in which an SDK repeats it."""
    return dict(dialect.repeated_event for dialect in load_dialects().values() if dialect.repeated_event)


@cache
def _get_fallback_dialect() -> Dialect:
    return next(dialect for dialect in load_dialects().values() if dialect.is_fallback)


def _convert_to_dict(response: Any) -> Document:
    if isinstance(response, dict):
        return response
    if isinstance(response, str):
        response = response.encode(errors="replace")
    if isinstance(response, bytes | bytearray | memoryview):
        return parse_object(bytes(response))
    if isinstance(response, Mapping):
        return dict(response)
    if not hasattr(response, "model_dump"):
        raise TypeError(
            f"expected a finished response, a dict or JSON, not {type(response).__name__}. "
            "Await a coroutine, pass the body of a raw HTTP response, and use watch() for a stream"
        )
    excluded_fields = {name for dialect in load_dialects().values() for name in dialect.sdk_only_fields}
    body: Document = response.model_dump(mode="json", by_alias=True, warnings=False, exclude=excluded_fields)
    # Null fields from the server are significant ("no cap"); null defaults from the SDK are not.
    sent_fields = getattr(response, "model_fields_set", body)
    return {name: value for name, value in body.items() if value is not None or name in sent_fields}


def _describe_non_generation(body: Document) -> str:
    if hasattr(body.get("body"), "read"):
        return 'its body is unread; pass response["body"].read()'
    return "it is an error response" if body.get("error") else "it has no stop reason in any known format"
