"""Defines `Dialect`, which each dialect module instantiates, and helpers that several dialects use."""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.json_decoding import Json, PartialSchema
from otel_stopreason._protocol.output_tail import OutputTail
from otel_stopreason._protocol.state import Request, ResponseState

NON_TEXT_MODELS = r"embed|rerank|image|canvas|stability\.|count-tokens"
"""Matches the names of models that are served on generation paths and produce no text."""
MAX_EMPTY_OUTPUT_TOKENS = 8
"""A body with more visible tokens and no text may be the last event of a stream."""


class DetectionRule(Enum):
    """The evidence that is required, in addition to the path, to treat an exchange as a generation."""

    PATH = auto()
    """No additional evidence: no other API uses the path."""
    MODEL = auto()
    """A request with a model and a prompt or cap, or a response in the dialect."""
    RESPONSE = auto()
    """A response in the dialect."""
    JOB = auto()
    """A background generation that this process has observed as pending."""


# See `response_parser.EOF` for the reason for these aliases.
DETECT_BY_PATH, DETECT_BY_MODEL, DETECT_BY_JOB = DetectionRule.PATH, DetectionRule.MODEL, DetectionRule.JOB


class PathRule(NamedTuple):
    """Matches POST requests whose path ends in `suffix`. A suffix with "stream" implies streaming."""

    suffix: str
    detection_rule: DetectionRule = DetectionRule.PATH
    required_pattern: str = ""
    """A regex that must also be found in the path."""


class Provider(NamedTuple):
    """A provider's name, from the GenAI semantic conventions where they have one, and its addresses."""

    name: str
    domains: tuple[str, ...] = ()
    """Each domain includes its subdomains."""
    url_pattern: str | None = None
    """A regex for host and path, which applies if no domain matches."""


class Quirks(NamedTuple):
    """How a provider or a model deviates from the usual meaning of reasons and token counts."""

    cap_excludes_reasoning: bool = False
    reasoning_rounding: int = 0
    """The maximum number of reasoning tokens that are missing from the reported counts."""
    may_sum_model_calls: bool = False
    """The cap applies to each of several model calls, and the usage is their sum."""
    omits_stop_reason: bool = False
    reason_codes: tuple[tuple[str, str], ...] = ()
    """Pairs of a numeric stop reason and its name."""


class MessageType(Enum):
    """The role of a WebSocket message in pairing requests with responses."""

    REQUEST = auto()
    STEER = auto()
    ACKNOWLEDGEMENT = auto()
    STARTED = auto()
    TERMINAL = auto()
    ERROR = auto()
    OTHER = auto()


class WebSocketMessage(msgspec.Struct, gc=False):
    """A message of either direction. Identifiers and `cap` are the request's or the embedded response's."""

    type: MessageType = MessageType.OTHER
    stream_id: str | None = None
    response_id: str | None = None
    previous_response_id: Any = None
    has_response: bool = False
    cap: Any = msgspec.UNSET
    request_body: dict[str, Any] | None = None
    """For a request: its settings without the prompt, as input for `parse_request`."""
    is_in_stream: bool = False
    """The message is an event of a response, not an acknowledgement of a client message."""
    status: Any = None


class WebSocketProtocol(NamedTuple):
    """How a dialect uses a WebSocket."""

    event_filter: re.Pattern[bytes]
    """Server messages without a match need not be parsed."""
    parse_message: Callable[[bytes], WebSocketMessage]
    """Never raises: an invalid message has the type `OTHER`."""
    unwrap_request: Callable[[dict[str, Any]], dict[str, Any]]


def _match_nothing(_document: Mapping[str, Any]) -> bool:
    return False


class Dialect(msgspec.Struct, frozen=True, eq=False):
    """One API format. docs/adding-a-provider.md has an example."""

    name: str
    paths: tuple[PathRule, ...]
    parse_request: Callable[[Json], Request]
    parse_body: Callable[[ResponseState, Json], None]
    """Updates the state from a response that is not streamed."""
    parse_event: Callable[[ResponseState, Json], None]
    """Updates the state from one event of a stream."""
    extract_text: Callable[[Any], str]
    """Returns the visible text of the first choice of a decoded body."""
    operation: str = "chat"
    """The value of `gen_ai.operation.name`."""
    reasons: Mapping[Outcome, str] = MappingProxyType({})
    """The stop reasons of each outcome, in lower case and separated by spaces."""
    providers: tuple[Provider, ...] = ()
    default_provider: str | None = None
    """The provider of an unknown host, where the format identifies it."""
    default_port: int | None = None
    """A port that identifies a server of this dialect."""
    quirks: Mapping[str, Quirks] = MappingProxyType({})
    """Quirks keyed by a regex that is searched in the lower-case string `"{provider} {model}"`."""
    model_pattern: str | None = None
    """A regex whose last group is the model in the path."""
    prompt_fields: tuple[str, ...] = ("messages",)
    """The request keys that can hold the conversation or the prompt text."""
    reads_prompt: bool = False
    """`parse_request` reads a prompt field, which therefore cannot be removed from a large body."""
    context_fields: tuple[str, ...] = ("tools",)
    """The other request keys that are model input, such as the system prompt."""
    user_fields: tuple[str, ...] = ()
    """The request keys that identify the end user. Requests of different users are not retries."""
    response_marker: bytes | None = None
    """A regex that identifies a large response from its beginning."""
    streams_json_lines: bool = False
    job_collection: str | None = None
    """The path segment that precedes the id of a background generation."""
    parse_headers: Callable[[ResponseState, Mapping[str, str]], None] | None = None
    websocket: WebSocketProtocol | None = None
    matches_body: Callable[[dict[str, Any]], bool] = _match_nothing
    """Returns whether a saved response is in this dialect."""
    matches_event: Callable[[dict[str, Any]], bool] = _match_nothing
    """Returns whether a saved document is one event of a stream in this dialect."""
    is_fallback: bool = False
    """This dialect parses the saved responses that no dialect matches."""
    normalize_body: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Converts a response that an SDK has serialized to the wire format."""
    sdk_only_fields: tuple[str, ...] = ()
    """Fields that an SDK adds to its response objects."""
    repeated_event: tuple[str, str] | None = None
    """The type of the event with the stop reason, and of a later event in which an SDK repeats it."""


class ContentPart(PartialSchema):
    """One item of a message's `content` list."""

    type: str | None = None
    text: Any = None
    thinking: Any = None


def append_content(output: OutputTail, content: str | Iterable[ContentPart] | None) -> None:
    """Add `content`, which is a string or a list of parts, to `output`."""
    if content is None or isinstance(content, str):
        output.append_text(content)
        return
    for part in content:
        if part.thinking or part.type == "thinking":
            output.has_reasoning = True
            is_nested = isinstance(part.thinking, list)  # Mistral
            for thinking_part in part.thinking if is_nested else [part.thinking]:
                output.append_text(
                    thinking_part.get("text") if isinstance(thinking_part, dict) else thinking_part,
                    "reasoning",
                )
        elif isinstance(part.text, str):
            output.append_text(part.text)
        elif part.type != "text":
            output.add_non_text_output()


def join_text_parts(content: str | Iterable[Mapping[str, Any]] | None) -> str:
    """Return the visible text of decoded `content`, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(
        part.get("text") or ""
        for part in content or ()
        if part.get("type") in (None, "text", "output_text") and not part.get("thought")
    )


def get_object(document: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return `document[key]` if it is an object, else an empty dict."""
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def is_json_format(response_format: object) -> bool:
    """Return whether a request's format setting, a type name or an object with a `type`, specifies JSON."""
    format_type = response_format.get("type") if isinstance(response_format, dict) else response_format
    return isinstance(format_type, str) and "json" in format_type
