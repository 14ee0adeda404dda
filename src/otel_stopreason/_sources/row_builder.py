"""Builds a row from the fields of a record. Outcomes and causes come from the protocol layer."""

import re
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from otel_stopreason._errors import ParseError
from otel_stopreason._generation import TRUNCATED_OUTCOMES, Cause, Generation, Outcome
from otel_stopreason._protocol.cause import determine_cause
from otel_stopreason._protocol.classify import is_stream_event, parse_events, parse_response
from otel_stopreason._protocol.json_decoding import FieldTypeError
from otel_stopreason._protocol.outcome import CallMetadata, build_generation
from otel_stopreason._protocol.state import Request, ResponseState
from otel_stopreason._protocol.stop_reasons import ReasonOverrides, get_outcome
from otel_stopreason._sources.field_aliases import Fields, extract_nested_fields
from otel_stopreason._sources.field_parsing import (
    parse_boolean,
    parse_count,
    parse_reasons,
    parse_string_list,
)
from otel_stopreason._sources.formats import FRAMEWORK_REASON_PATHS
from otel_stopreason._sources.json_paths import compile_path, decode_embedded_json
from otel_stopreason._sources.logged_requests import (
    extract_request_fields,
    find_cap,
    is_complete_without_cap,
    normalize_request,
)
from otel_stopreason._sources.read_status import InvalidRecordError
from otel_stopreason._sources.removed_text import (
    has_masked_text,
    has_removed_text,
    parse_body_outputs,
    parse_event_outputs,
)
from otel_stopreason._sources.row import Row
from otel_stopreason._sources.row_templates import create_row

_COUNT_FIELDS = ("input_tokens", "output_tokens", "reasoning_tokens")
_COUNT_KEY_PATTERN = re.compile(r"tokens?$|count$|^index$", re.IGNORECASE)
_FRAMEWORK_REASON_SELECTORS = [compile_path(path) for path in FRAMEWORK_REASON_PATHS.split()]
_INFERRED_OUTCOMES = (Outcome.EMPTY, Outcome.MALFORMED)
_TEXT_OUTCOMES = (*_INFERRED_OUTCOMES, Outcome.TRUNCATED)
_MAX_CACHED_GENERATIONS = 4096
_MAX_CACHED_REASONS = 256


class RowBuilder:
    """Builds rows, with `overrides` as the user's additional stop reasons."""

    def __init__(self, overrides: ReasonOverrides) -> None:
        self._overrides = overrides
        # Exports repeat the same reason, cap and length often. A classification takes 20 times a lookup.
        self._classify_counts = lru_cache(_MAX_CACHED_GENERATIONS)(self._build_generation)
        self._parse_reasons = lru_cache(_MAX_CACHED_REASONS)(partial(parse_reasons, overrides=overrides))

    def build_row(self, fields: Fields, *, may_be_output: bool = False) -> Row | None:
        """Return the row for `fields`, which may include a `response` and a `request`, or None.

        With `may_be_output`, the `response` field may instead hold JSON that the model wrote. Raises
        InvalidRecordError, and the parser's error if neither the response nor the fields give a row.
        """
        request = decode_embedded_json(fields["request"]) if "request" in fields else None
        if type(request) is not dict:
            request = None
        response = decode_embedded_json(fields["response"]) if "response" in fields else None
        row, parse_error = None, None
        if type(response) is list and not may_be_output and _has_untyped_events(response):
            response, fields["is_last_event"] = response[-1], True
        if type(response) is dict or type(response) is list:
            try:
                row = self._parse_response(response, request and normalize_request(request), fields)
            except InvalidRecordError:
                raise
            except ValueError as error:
                parse_error = error
            if may_be_output and not (row and _is_provider_response(row, fields)):
                row, parse_error = None, None
                fields["reasons"] = fields.get("reasons") or self._find_framework_reasons(response)
            if row and row.reasons:
                self._add_missing_counts(row, response if type(response) is dict else {}, fields)
                return row
            if type(response) is dict and not may_be_output:
                fields = extract_nested_fields(response) | fields
        if request:
            fields = extract_request_fields(request) | fields
        row = self.build_flat_row(fields) or row
        if parse_error and not row:
            raise parse_error
        return row

    def build_flat_row(self, fields: Fields, decimal_mark: str = ".") -> Row | None:
        """Return the row for a stop reason and token counts, or None if `fields` has no reason or outcome."""
        get_field = fields.get
        reasons = get_field("reasons") or self._infer_reason(fields)
        if not reasons and "outcome" not in fields:
            return None
        row, recorded_outcome = create_row(fields, decimal_mark)
        if type(reasons) is not str:
            reasons = parse_string_list(reasons or (), "the stop reason")
        row.input_tokens = parse_count(get_field("input_tokens"), "input_tokens", decimal_mark)
        row.output_tokens = parse_count(get_field("output_tokens"), "output_tokens", decimal_mark)
        if row.output_tokens == 0 == row.input_tokens:  # Every prompt has tokens, so zero means unknown.
            row.input_tokens = row.output_tokens = None
        if "reasoning_tokens" in fields:
            row.reasoning_tokens = parse_count(fields["reasoning_tokens"], "reasoning_tokens", decimal_mark)
        if row.output_tokens is None and "visible_tokens" in fields:
            visible_tokens = parse_count(fields["visible_tokens"], "output_tokens", decimal_mark)
            row.output_tokens = (visible_tokens or 0) + (row.reasoning_tokens or 0)
        if recorded_outcome and ("masked" in fields or "cause" in fields):
            # The recorded outcome is based on more evidence than `fields`.
            row.reasons = self._parse_reasons(reasons)
            return row
        model = row.response_model or row.request_model
        generation = self._classify_counts(reasons, row.provider, model)
        # The length can change the result only if it reaches the cap, or if the reasons report a truncation.
        # Omitting it from the cache key of all other rows saves 2 µs each.
        if generation.outcome in TRUNCATED_OUTCOMES or (row.cap and (row.output_tokens or 0) >= row.cap):
            generation = self._classify_counts(
                reasons, row.provider, model, row.cap, row.cap_known, row.output_tokens, row.reasoning_tokens
            )
        row.reasons = generation.reasons
        if recorded_outcome is None or recorded_outcome is generation.outcome:
            row.outcome, row.cause, row.masked = generation.outcome, generation.cause, generation.masked
        return row if row.reasons or recorded_outcome else None

    def _infer_reason(self, fields: Fields) -> str | None:
        if (reason := str(fields.get("possible_reason", ""))).lower() in self._overrides:
            return reason
        if "output_tokens" in fields and parse_boolean(fields.get("was_cancelled")):
            return "cancelled"
        return None

    def _build_generation(
        self,
        reasons: str | tuple[str, ...],
        provider: str | None,
        model: str | None,
        cap: int | None = None,
        cap_known: bool = False,
        output_tokens: int | None = None,
        reasoning_tokens: int | None = None,
    ) -> Generation:
        state = ResponseState(model=model, ended=True)
        state.set_usage(None, output_tokens, reasoning_tokens)
        for choice_index, reason in enumerate(self._parse_reasons(reasons)):
            state.set_stop_reason(reason, choice_index)
        request, metadata = Request(cap=cap, cap_known=cap_known), CallMetadata(provider=provider)
        return build_generation(state, request, metadata, streamed=None, overrides=self._overrides)

    def _find_framework_reasons(self, result: Any) -> list[str]:
        for selector in _FRAMEWORK_REASON_SELECTORS:
            reasons = [reason for reason in selector(result) if type(reason) is str]
            if any(get_outcome(reason, self._overrides) is not Outcome.UNEXPECTED for reason in reasons):
                return reasons
        return []

    def _parse_response(self, response: Any, request: dict[str, Any] | None, fields: Fields) -> Row:
        row, _ = create_row(fields)
        generation, row.output_inspected = self._run_parser(response, row.cap, row.provider, request)
        # An SDK's arguments can name the cap differently from the HTTP body.
        if request and generation.cap is None and (cap := find_cap(request)):
            generation, row.output_inspected = self._run_parser(response, cap, row.provider, request)
        _copy_generation(generation, row)
        if request and not row.cap_known and is_complete_without_cap(request):
            row.cap_known = True
            row.cause = row.cause or determine_cause(
                row.outcome,
                cap=None,
                cap_known=True,
                configured_cap=None,
                output_tokens=None,
                reasoning_tokens=None,
            )
        return row

    def _run_parser(
        self, response: Any, cap: int | None, provider: str | None, request: dict[str, Any] | None
    ) -> tuple[Generation, bool]:
        """Return the generation, and whether it is truncated and its text was checked for repetition."""
        if type(response) is list:
            if not (
                response and all(type(event) is dict for event in response) and is_stream_event(response[0])
            ):
                raise ParseError("the response field must be a list of stream events")
            generation = parse_events(response, cap, self._overrides, provider=provider, request=request)
            if _may_depend_on_text(generation) and has_masked_text(parse_event_outputs(response)):
                return self._classify_without_text(generation), False
            return generation, True
        try:
            result = parse_response(response, cap, self._overrides, provider=provider, request=request)
        except FieldTypeError:  # A database or a data frame can turn 512 into "512" or 512.0.
            response = _convert_counts(response)
            result = parse_response(response, cap, self._overrides, provider=provider, request=request)
        generation, dialect, body = result
        if generation.output_tokens == 0 == generation.input_tokens and response.get("usage"):
            return self._run_parser(response | {"usage": None}, cap, provider, request)
        if generation.outcome in _INFERRED_OUTCOMES and has_removed_text(generation, dialect, body):
            return self._classify_without_text(generation), False
        if not _may_depend_on_text(generation):
            return generation, False
        if has_masked_text(parse_body_outputs(dialect, body)):
            return self._classify_without_text(generation), False
        if generation.outcome not in TRUNCATED_OUTCOMES:
            return generation, False
        try:
            return generation, bool(dialect.extract_text(body))
        except (AttributeError, LookupError, TypeError, ValueError):
            return generation, False

    def _classify_without_text(self, generation: Generation) -> Generation:
        result = self._classify_counts(
            generation.reasons,
            generation.provider,
            generation.response_model or generation.request_model,
            generation.cap,
            generation.cap_known,
            generation.output_tokens,
            generation.reasoning_tokens,
        )
        outcome = result.outcome if generation.outcome in _INFERRED_OUTCOMES else generation.outcome
        cause = result.cause if outcome is result.outcome else None
        return replace(generation, outcome=outcome, cause=cause, estimated_output_tokens=None)

    def _add_missing_counts(self, row: Row, response: dict[str, Any], fields: Fields) -> None:
        """Classify `row` again if `fields` has token counts or a spelling that its dialect does not read."""
        is_partial = "is_last_event" in fields
        is_minimal = "stop_reason" in response or "finish_reason" in response
        if row.output_tokens is not None and not (is_partial or is_minimal):
            return
        fields = extract_nested_fields(response) | fields
        has_more_counts = (
            (row.input_tokens is None and "input_tokens" in fields)
            or (row.output_tokens is None and "output_tokens" in fields)
            or (row.reasoning_tokens is None and "reasoning_tokens" in fields)
        )
        if not (is_partial or has_more_counts or row.outcome is Outcome.UNEXPECTED):
            return
        reasons = fields.get("reasons", row.reasons) if row.outcome is Outcome.UNEXPECTED else row.reasons
        known_fields = {"reasons": reasons, "cap": row.cap, "cap_known": row.cap_known}
        known_fields |= {name: count for name in _COUNT_FIELDS if (count := getattr(row, name)) is not None}
        flat_row = self.build_flat_row(fields | known_fields) or row
        # Keep an outcome parsed from the body, such as a refusal, unless the body is a stream event.
        if (
            row.outcome is Outcome.UNEXPECTED
            or (row.outcome is Outcome.COMPLETE and row.output_tokens is None)
            or (is_partial and row.outcome in _TEXT_OUTCOMES)
        ):
            row.outcome, row.masked, row.reasons = flat_row.outcome, flat_row.masked, flat_row.reasons
        if row.outcome is flat_row.outcome and (is_partial or row.cause is not Cause.REPETITION):
            row.cause = flat_row.cause
        if is_partial:
            row.estimated_output_tokens, row.output_inspected = None, False
        for name in _COUNT_FIELDS:
            setattr(row, name, getattr(flat_row, name))
        if row.output_tokens is not None:
            row.estimated_output_tokens = None


def _has_untyped_events(events: list[Any]) -> bool:
    """Return whether `events` is a stream whose events have the form of responses, as Llama's on Bedrock."""
    return bool(events) and all(type(event) is dict and not is_stream_event(event) for event in events)


def _may_depend_on_text(generation: Generation) -> bool:
    """Return whether the cause or the length of `generation` may have been derived from its text."""
    return generation.outcome in TRUNCATED_OUTCOMES or generation.estimated_output_tokens is not None


def _is_provider_response(row: Row, fields: Fields) -> bool:
    """Return whether `row` came from a response body, and not from model output that resembles one."""
    has_known_reason = bool(row.reasons) and row.outcome is not Outcome.UNEXPECTED
    return row.output_tokens is not None or (has_known_reason and "reasons" not in fields)


def _copy_generation(generation: Generation, row: Row) -> None:
    """Copy the parsed fields of `generation` to `row`. Parsed names override those of the envelope."""
    row.outcome, row.cause, row.masked = generation.outcome, generation.cause, generation.masked
    row.reasons, row.cap, row.cap_known = generation.reasons, generation.cap, generation.cap_known
    row.input_tokens, row.output_tokens = generation.input_tokens, generation.output_tokens
    row.reasoning_tokens = generation.reasoning_tokens
    row.estimated_output_tokens = generation.estimated_output_tokens
    row.request_model = generation.request_model or row.request_model
    row.response_model = generation.response_model or row.response_model
    row.response_id = generation.response_id or row.response_id


def _convert_counts(value: Any, key: str = "") -> Any:
    """Return `value` with an integer under each key that names a count."""
    if type(value) is dict:
        return {name: _convert_counts(item, name) for name, item in value.items()}
    if type(value) is list:
        return [_convert_counts(item) for item in value]
    try:
        return parse_count(value, "a token count") if _COUNT_KEY_PATTERN.search(key) else value
    except InvalidRecordError:
        return value
