"""Gemini's generateContent, on the Gemini API and on Vertex AI."""

import re
from functools import lru_cache
from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import (
    MAX_EMPTY_OUTPUT_TOKENS,
    Dialect,
    PathRule,
    Provider,
    Quirks,
    get_object,
    is_json_format,
    join_text_parts,
)
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.state import Request, ResponseState, select_cap, sum_counts

# Some SDKs request enums as integers. Both APIs share these codes; `quirks` has API-specific codes.
_FINISH_REASONS = dict(enumerate(["", "STOP", "MAX_TOKENS", "SAFETY", "RECITATION", "OTHER"]))
_BLOCK_REASONS = dict(enumerate(["", "SAFETY", "OTHER", "BLOCKLIST", "PROHIBITED_CONTENT"]))
_GEMINI_API_REASONS = "LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII MALFORMED_FUNCTION_CALL IMAGE_SAFETY"
_VERTEX_REASONS = (
    "BLOCKLIST PROHIBITED_CONTENT SPII MALFORMED_FUNCTION_CALL MODEL_ARMOR IMAGE_SAFETY "
    "IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION IMAGE_OTHER UNEXPECTED_TOOL_CALL NO_IMAGE"
)
# google-genai serializes its objects in snake case.
_SNAKE_CASE_KEYS = frozenset({"usage_metadata", "prompt_feedback", "model_version", "sdk_http_response"})
_SNAKE_CASE_BOUNDARY = re.compile(r"_([a-z])")


class _Config(PartialSchema):
    """The API accepts each field in camel case and in snake case."""

    maxOutputTokens: int | None = None
    max_output_tokens: int | None = None
    candidateCount: int | None = None
    candidate_count: int | None = None
    responseMimeType: Any = None
    response_mime_type: Any = None
    stopSequences: Any = None
    stop_sequences: Any = None


class _Request(PartialSchema):
    generationConfig: _Config | None = None
    generation_config: _Config | None = None


class _Part(PartialSchema):
    thought: bool | None = None
    text: str | None = None
    functionCall: PartialSchema | None = None


class _Content(PartialSchema):
    parts: list[_Part] | None = None


class _Rating(PartialSchema):
    category: str | int | None = None
    blocked: bool | None = None


class _Candidate(PartialSchema):
    index: int | None = None
    content: _Content | None = None
    finishReason: str | int | None = None
    safetyRatings: list[_Rating] | None = None


class _Feedback(PartialSchema):
    blockReason: str | int | None = None
    safetyRatings: list[_Rating] | None = None


class _Usage(PartialSchema):
    promptTokenCount: float | None = None
    candidatesTokenCount: float | None = None
    thoughtsTokenCount: float | None = None


class _Response(PartialSchema):
    responseId: str | None = None
    modelVersion: str | None = None
    candidates: list[_Candidate] | None = None
    promptFeedback: _Feedback | None = None
    usageMetadata: _Usage | None = None
    error: Any = None


_decode_request = Parser(_Request, strict=False).parse
_decode_response = Parser(_Response).parse


def _parse_request(data: Json) -> Request:
    body = _decode_request(data)
    config = body.generationConfig or body.generation_config or _Config()
    return Request(
        cap=select_cap(config.maxOutputTokens, config.max_output_tokens),
        choices=config.candidateCount or config.candidate_count,
        expects_json=is_json_format(config.responseMimeType or config.response_mime_type),
        may_stop_early=bool(config.stopSequences or config.stop_sequences),
    )


def _get_enum_name(value: str | int | None, names: dict[int, str]) -> str | None:
    return names.get(value, str(value)) if isinstance(value, int) else value


def _parse_response(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    state.set_identifiers(response.modelVersion, response.responseId)
    usage, candidates = response.usageMetadata, response.candidates or []
    for position, candidate in enumerate(candidates):
        # The API omits `index` when it is 0.
        index = candidate.index or (0 if candidates[0].index else position)
        state.set_stop_reason(_get_enum_name(candidate.finishReason, _FINISH_REASONS), index)
        _parse_ratings(state, candidate.safetyRatings)
        if candidate.content or (usage and not usage.candidatesTokenCount):
            _parse_parts(state, index, (candidate.content and candidate.content.parts) or [])
    if (prompt_feedback := response.promptFeedback) and prompt_feedback.blockReason:
        reason = _get_enum_name(prompt_feedback.blockReason, _BLOCK_REASONS) or ""
        state.set_stop_reason(f"BLOCK_REASON_{reason}" if reason.isdigit() else reason)
        state.blocked = True
        _parse_ratings(state, prompt_feedback.safetyRatings)
    if response.error:
        state.mark_failed()
    if usage:
        reasoning_tokens = usage.thoughtsTokenCount
        state.set_usage(
            usage.promptTokenCount, sum_counts(usage.candidatesTokenCount, reasoning_tokens), reasoning_tokens
        )


def _parse_parts(state: ResponseState, index: int, parts: list[_Part]) -> None:
    output = state.get_output(index)
    for part in parts:
        if part.functionCall:
            state.add_tool_call(output)
        elif part.thought:
            output.has_reasoning = True
            output.append_text(part.text, "reasoning")
        elif part.text is None:
            output.add_non_text_output()
        else:
            output.append_text(part.text)


def _parse_ratings(state: ResponseState, ratings: list[_Rating] | None) -> None:
    for safety_rating in ratings or ():
        if safety_rating.blocked and isinstance(safety_rating.category, str):
            state.category = state.category or safety_rating.category


def _extract_text(body: Any) -> str:
    candidate = (body.get("candidates") or [{}])[0]
    return join_text_parts((candidate.get("content") or {}).get("parts"))


def _matches_body(body: dict[str, Any]) -> bool:
    return "candidates" in body or "promptFeedback" in body or "prompt_feedback" in body


def _matches_event(document: dict[str, Any]) -> bool:
    """Return whether `document` has no stop reason, or counts output tokens that it does not contain."""
    candidates = _normalize_body(document)["candidates"] if document.get("candidates") else None
    if not (isinstance(candidates, list) and isinstance(candidates[0], dict)):
        return False
    if not candidates[0].get("finishReason"):
        return True
    if get_object(candidates[0], "content").get("parts") not in (None, [], [{"text": ""}]):
        return False
    token_count = get_object(_normalize_body(document), "usageMetadata").get("candidatesTokenCount")
    return isinstance(token_count, int | float) and token_count > MAX_EMPTY_OUTPUT_TOKENS


def _normalize_body(body: dict[str, Any]) -> dict[str, Any]:
    normalized_body: dict[str, Any] = body if _SNAKE_CASE_KEYS.isdisjoint(body) else _convert_keys(body)
    return normalized_body


def _convert_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_keys(item) for item in value]
    if isinstance(value, dict):
        return {_to_camel_case(key): _convert_keys(item) for key, item in value.items() if item is not None}
    return value


@lru_cache(256)
def _to_camel_case(key: object) -> str:
    return _SNAKE_CASE_BOUNDARY.sub(lambda match: match[1].upper(), str(key))


def _build_reason_code_quirks(names: str) -> Quirks:
    numbered_names = enumerate(names.split(), len(_FINISH_REASONS))
    return Quirks(reason_codes=tuple((str(enum_number), name) for enum_number, name in numbered_names))


GEMINI = Dialect(
    name="gemini",
    paths=(PathRule(":generateContent"), PathRule(":streamGenerateContent")),
    parse_request=_parse_request,
    parse_body=_parse_response,
    parse_event=_parse_response,
    extract_text=_extract_text,
    operation="generate_content",
    reasons={
        Outcome.PAUSED: "continuation",
        Outcome.FILTERED: (
            "safety recitation language blocklist prohibited_content spii image_safety "
            "image_prohibited_content image_recitation model_armor escalation pup_limited_disabled "
            "jailbreak blocked_reason_unspecified"
        ),
        Outcome.MALFORMED: "malformed_function_call malformed_response unexpected_tool_call",
        Outcome.FAILED: "too_many_tool_calls missing_thought_signature no_image",
        Outcome.UNEXPECTED: "other image_other",
    },
    providers=(
        Provider("gcp.gemini", ("generativelanguage.googleapis.com",)),
        Provider("gcp.vertex_ai", url_pattern=r"^[^/]*aiplatform\.|/publishers/"),
    ),
    default_provider="gcp.gemini",
    quirks={
        r"^gcp\.gemini ": _build_reason_code_quirks(_GEMINI_API_REASONS),
        r"^gcp\.vertex_ai ": _build_reason_code_quirks(_VERTEX_REASONS),
    },
    model_pattern=r"/(?:models|tunedModels|endpoints)/([^/]+):\w+$",
    prompt_fields=("contents",),
    context_fields=("systemInstruction", "system_instruction", "tools", "cachedContent"),
    matches_body=_matches_body,
    matches_event=_matches_event,
    normalize_body=_normalize_body,
    sdk_only_fields=("automatic_function_calling_history", "parsed", "sdk_http_response"),
)
