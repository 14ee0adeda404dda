"""Decides whether a request repeats or continues a truncated generation.

Digests hold per-process hashes and no text. Digests are in-memory only and are never recorded.
"""

import re
from typing import Any, NamedTuple

import msgspec

from otel_stopreason._errors import ParseError
from otel_stopreason._protocol.json_decoding import Json, parse_object
from otel_stopreason._protocol.request_parser import decode_body
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import ResponseState

MAX_REQUEST_BYTES = 8 * 2**20
_AFFIX_LENGTHS = (64, 16, 4)
_WHITESPACE_TOLERANCE_BYTES = 4
_MAX_INSTRUCTION_LENGTH = 400
_MODEL_TURN_TYPES = ("assistant", "model", "reasoning", "thought", "model_output")
_CONTINUE_VERB_ALTERNATIVES = r"(?:continue|resume|go on|keep going|carry on)"
_BARE_INSTRUCTION_PATTERN = re.compile(
    rf"\W*(?:please\W+)?{_CONTINUE_VERB_ALTERNATIVES}(?:\W+please)?\W*", re.IGNORECASE
)
_CONTINUE_VERB_PATTERN = re.compile(rf"\b(?:{_CONTINUE_VERB_ALTERNATIVES}|pick up)\b", re.IGNORECASE)
_TRUNCATION_REFERENCE = re.compile(
    r"where (?:you|it|the \w+) (?:\w+ )?(?:stopped|left off|ended)|cut (?:off|short)|truncated"
    r"|(?:token|length|output) limit",
    re.IGNORECASE,
)


class RequestDigest(NamedTuple):
    """The parts of a request that `is_retry` and `is_continuation` compare."""

    context: int
    """The hash of the model, the system prompt, the tools and the end user."""
    conversation: int
    """The hash of all turns."""
    base_conversation: int
    """The hash of the turns before the trailing model turns and the instruction to continue."""
    tail_hashes: tuple[int, ...]
    """The hashes of suffixes of the trailing model turn, or of a plain-text prompt."""
    head_hashes: tuple[int, ...]
    """The hashes of prefixes of a plain-text prompt."""
    plain_prompt_size: int | None
    """The UTF-8 size of a plain-text prompt."""
    has_new_input: bool
    """Whether the request has a turn other than an instruction to continue."""
    previous_response: int | None
    resumption_token: int | None


class ResponseDigest(NamedTuple):
    """The parts of a truncated response that a continuation refers to."""

    tail_hash: int | None
    output_size: int
    response_id: int | None
    resumption_token: int | None


def digest_request(route: Route, body: Json | None) -> RequestDigest | None:
    """Return the digest of `body`, or None if it has no prompt, is invalid or exceeds `MAX_REQUEST_BYTES`."""
    try:
        body = decode_body(route, body) if body else None
        if not body or len(body) > MAX_REQUEST_BYTES:
            return None
        document = parse_object(body)
        if route.dialect.websocket:
            document = route.dialect.websocket.unwrap_request(document)
        return _digest_document(route, document)
    except (ParseError, RecursionError, TypeError, UnicodeError):  # A dict body can hold any object.
        return None


def _digest_document(route: Route, document: dict[str, Any]) -> RequestDigest | None:
    dialect = route.dialect
    request = dialect.parse_request(document)
    prompt: Any = next((document[name] for name in dialect.prompt_fields if document.get(name)), [])
    if isinstance(prompt, dict) and len(prompt) == 1:  # The prompt is nested in a wrapper object.
        [prompt] = prompt.values()
    if not (prompt or request.previous_response_id or request.resumption_token):
        return None
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    turn_hashes = [_hash_json(turn) for turn in turns]
    end_index = len(turns)
    if turns and not _is_model_turn(turns[-1]) and _is_continue_instruction(_extract_text(turns[-1])):
        end_index -= 1
    start_index = end_index
    while start_index and _is_model_turn(turns[start_index - 1]):
        start_index -= 1
    is_plain = isinstance(prompt, str)
    text = (prompt if is_plain else _extract_text(turns[start_index:end_index])).rstrip()
    context_fields = dialect.context_fields + dialect.user_fields
    return RequestDigest(
        context=_hash_json([request.model or route.model, *map(document.get, context_fields)]),
        conversation=hash(tuple(turn_hashes)),
        base_conversation=hash(tuple(turn_hashes[:start_index])),
        tail_hashes=tuple(
            hash(text[-affix_length:]) for affix_length in _AFFIX_LENGTHS if len(text) >= affix_length
        ),
        head_hashes=tuple(
            hash(text[:affix_length])
            for affix_length in _AFFIX_LENGTHS
            if is_plain and len(text) >= affix_length
        ),
        plain_prompt_size=len(prompt.encode(errors="replace")) if is_plain else None,
        has_new_input=end_index > 0,
        previous_response=_hash_optional_value(request.previous_response_id),
        resumption_token=_hash_optional_value(request.resumption_token),
    )


def digest_response(state: ResponseState) -> ResponseDigest:
    """Return the digest of the end of the first choice."""
    output = state.outputs.get(0)
    text_tail = output.get_text_tail().rstrip() if output else ""
    return ResponseDigest(
        tail_hash=next(
            (
                hash(text_tail[-affix_length:])
                for affix_length in _AFFIX_LENGTHS
                if len(text_tail) >= affix_length
            ),
            None,
        ),
        output_size=output.get_visible_size() if output else 0,
        response_id=_hash_optional_value(state.response_id),
        resumption_token=_hash_optional_value(state.resumption_token),
    )


def is_retry(earlier_digest: RequestDigest, later_digest: RequestDigest) -> bool:
    """Return whether both requests have the same prompt, system prompt, tools and model."""
    return earlier_digest == later_digest


def is_continuation(
    earlier_digest: RequestDigest, later_digest: RequestDigest, response_digest: ResponseDigest
) -> bool:
    """Return whether `later_digest` requests the remainder of the truncated response to `earlier_digest`."""
    if (
        response_digest.resumption_token is not None
        and later_digest.resumption_token == response_digest.resumption_token
    ):
        return True
    if (
        response_digest.response_id is not None
        and later_digest.previous_response == response_digest.response_id
    ):
        return not later_digest.has_new_input
    if (
        later_digest.context != earlier_digest.context
        or response_digest.tail_hash not in later_digest.tail_hashes
    ):
        return False
    if later_digest.plain_prompt_size is None:
        return later_digest.base_conversation in (
            earlier_digest.conversation,
            earlier_digest.base_conversation,
        )
    has_same_prefix = set(earlier_digest.head_hashes) <= set(later_digest.head_hashes)
    if earlier_digest.plain_prompt_size is None or not has_same_prefix:
        return False
    added_size = later_digest.plain_prompt_size - earlier_digest.plain_prompt_size
    return abs(added_size - response_digest.output_size) <= _WHITESPACE_TOLERANCE_BYTES


def _hash_json(value: object) -> int:
    return hash(msgspec.json.encode(value, order="sorted"))


def _hash_optional_value(value: str | None) -> int | None:
    return hash(value) if value else None


def _is_model_turn(turn: object) -> bool:
    return isinstance(turn, dict) and (turn.get("role") or turn.get("type")) in _MODEL_TURN_TYPES


def _extract_text(value: object) -> str:
    """Return the visible text of a turn or a list of turns, in any dialect."""
    if isinstance(value, list):
        return "".join(map(_extract_text, value))
    if isinstance(value, dict):
        is_hidden = (
            value.get("thought")
            or value.get("type") in ("reasoning", "tool_result")
            or value.get("role") == "tool"
        )
        return (
            ""
            if is_hidden
            else _extract_text(value.get("content") or value.get("parts") or value.get("text"))
        )
    return value if isinstance(value, str) else ""


def _is_continue_instruction(text: str) -> bool:
    if len(text) > _MAX_INSTRUCTION_LENGTH:
        return False
    return bool(
        _BARE_INSTRUCTION_PATTERN.fullmatch(text)
        or (_CONTINUE_VERB_PATTERN.search(text) and _TRUNCATION_REFERENCE.search(text))
    )
