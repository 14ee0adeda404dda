"""Extracts the settings from a request body, with best-effort parsing of invalid bodies."""

from otel_stopreason._errors import ParseError
from otel_stopreason._protocol.decompression import Decompressor
from otel_stopreason._protocol.dialects.base import DETECT_BY_JOB, DETECT_BY_MODEL, DETECT_BY_PATH
from otel_stopreason._protocol.framing.base import append_bounded
from otel_stopreason._protocol.json_decoding import (
    OPENING_BRACE,
    Buffer,
    Json,
    compile_key_pattern,
    parse_leniently,
)
from otel_stopreason._protocol.prompt_elision import MIN_BODY_BYTES, elide_prompt
from otel_stopreason._protocol.response_parser import DETECTION_PREFIX_BYTES
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request

_CODING_BY_MAGIC_NUMBER = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


def parse_request(route: Route, body: Json | None) -> tuple[Request, ParseError | None]:
    """Return the request's settings, and the parse error if there was one. `body` is None if unavailable."""
    error = None
    try:
        body = decode_body(route, body) if body and route.detection_rule is not DETECT_BY_JOB else None
        if type(body) is bytes and len(body) >= MIN_BODY_BYTES and not route.dialect.reads_prompt:
            request = route.dialect.parse_request(elide_prompt(body, route.dialect.prompt_fields))
        else:
            request = route.dialect.parse_request(body) if body else Request(cap_known=False)
    except ParseError as parse_error:
        request, error = _parse_invalid_body(route, body), parse_error.without_traceback()
    if body and route.detection_rule is not DETECT_BY_PATH:
        request.has_prompt = request.cap is not None or _has_field(body, route.dialect.prompt_fields)
        is_streamed = request.stream and route.detection_rule is DETECT_BY_MODEL
        request.resembles_generation = bool(
            request.model and (request.has_prompt or is_streamed or route.known_server)
        )
    if route.stream:
        request.stream = True
    return request, error


def decode_body(route: Route, body: Json) -> Json | None:
    """Decompress a non-empty `body`. Return None if it is large and its prefix is that of another API."""
    if isinstance(body, dict):
        return body
    is_undecided = route.detection_rule is not DETECT_BY_PATH and not route.known_server
    content_coding = None if body[0] == OPENING_BRACE else _CODING_BY_MAGIC_NUMBER.get(bytes(body[:2]))
    if content_coding is None:
        is_foreign = (
            is_undecided and len(body) > DETECTION_PREFIX_BYTES and not _has_request_field(route, body)
        )
        return None if is_foreign else body
    decoded_body = bytearray()
    for decoded_chunk in Decompressor(content_coding).decompress(bytes(body)):
        append_bounded(decoded_body, decoded_chunk)
        if is_undecided and len(decoded_body) > DETECTION_PREFIX_BYTES:
            if not _has_request_field(route, decoded_body):
                return None
            is_undecided = False
    return decoded_body


def _parse_invalid_body(route: Route, body: Json | None) -> Request:
    try:
        request = (
            Request()
            if body is None or isinstance(body, dict)
            else parse_leniently(route.dialect.parse_request, body)
        )
    except ParseError:
        request = Request()
    request.cap_known = request.cap is not None  # The invalid field may have been the cap.
    return request


def _has_request_field(route: Route, body: Buffer) -> bool:
    return _has_field(body, route.dialect.prompt_fields + route.dialect.context_fields)


def _has_field(body: Json, names: tuple[str, ...]) -> bool:
    """Return whether one of `names` is a key in the prefix of `body`."""
    if isinstance(body, dict):
        return any(body.get(name) is not None for name in names)
    return bool(names and compile_key_pattern(names).search(body, 0, DETECTION_PREFIX_BYTES))
