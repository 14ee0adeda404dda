"""Minimal formats: text, a stop reason and token counts, under different field names.

Covers the native APIs of TGI, llama.cpp, SGLang and watsonx.ai, Anthropic's legacy Text Completions,
Bedrock's older model families, and flat log records.
"""

import re
from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import DetectionRule, Dialect, PathRule, is_json_format
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.state import Request, ResponseState, select_cap, sum_counts

_CHOICE_LIST_KEYS = ("results", "outputs", "choices", "generations", "completions")
_TEXT_KEYS = ("outputText", "generation", "completion", "generated_text", "text", "content")
_TOOL_REASON = re.compile("tool|function", re.IGNORECASE)


class _Config(PartialSchema):
    maxTokens: int | None = None
    max_new_tokens: int | None = None
    maxTokenCount: int | None = None
    stop: Any = None
    stop_sequences: Any = None
    stopSequences: Any = None
    json_schema: Any = None
    n: int | None = None


class _Request(_Config):
    model: Any = None
    model_id: Any = None
    n_predict: int | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_tokens_to_sample: int | None = None
    max_gen_len: int | None = None
    inferenceConfig: _Config | None = None
    textGenerationConfig: _Config | None = None
    parameters: _Config | None = None
    sampling_params: _Config | list[_Config] | None = None
    stream: bool | None = None
    response_format: Any = None
    output_config: Any = None


class _Reason(PartialSchema):
    reason: str | None = None  # AI21
    type: str | None = None  # SGLang
    matched: Any = None  # SGLang: the matched stop sequence, or a token id


class _Choice(PartialSchema):
    finish_reason: _Reason | str | None = None
    finishReason: _Reason | str | None = None
    stop_reason: str | None = None
    stop_type: str | None = None
    completionReason: str | None = None
    tokenCount: float | None = None
    totalOutputTextTokenCount: float | None = None
    generation_token_count: float | None = None
    generated_tokens: float | None = None
    generated_token_count: float | None = None
    tokens_predicted: float | None = None
    input_token_count: float | None = None
    outputText: Any = None
    generation: Any = None
    completion: Any = None
    generated_text: Any = None
    text: Any = None
    content: Any = None
    tool_calls: Any = None
    data: "_Choice | list[Any] | str | None" = None


class _Usage(PartialSchema):
    input_tokens: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    completion_tokens: float | None = None


class _SglangInfo(_Usage):
    id: Any = None
    finish_reason: _Reason | str | None = None


class _Token(PartialSchema):
    text: Any = None
    special: Any = None


class _Response(_Choice):
    model: str | None = None
    model_id: Any = None
    results: list[_Choice] | None = None
    outputs: list[_Choice] | None = None
    choices: list[_Choice] | None = None
    generations: list[_Choice] | None = None
    completions: list[_Choice] | None = None
    details: _Choice | None = None
    index: Any = None
    meta_info: _SglangInfo | None = None
    token: _Token | str | None = None
    inputTextTokenCount: float | None = None
    prompt_token_count: float | None = None
    tokens_evaluated: float | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_request = Parser(_Request, strict=False).parse
_decode_response = Parser(_Response).parse


def _parse_request(data: Json) -> Request:
    body = _decode_request(data)
    nested_config = (
        body.inferenceConfig or body.textGenerationConfig or body.parameters or body.sampling_params
    )
    config = nested_config if isinstance(nested_config, _Config) else body
    cap = select_cap(
        *(body.n_predict, body.max_completion_tokens, body.max_tokens, body.max_tokens_to_sample),
        *(body.max_gen_len, body.max_new_tokens, body.maxTokens),
        *(config.maxTokens, config.max_new_tokens, config.maxTokenCount),
    )
    model = body.model or body.model_id
    output_format = body.output_config.get("format") if isinstance(body.output_config, dict) else None
    has_stop_sequences = config.stop or config.stop_sequences or config.stopSequences
    return Request(
        model if isinstance(model, str) else None,
        cap,
        body.stream,
        choices=config.n if body.sampling_params else None,
        # llama.cpp and SGLang then only process the prompt, to cache it or to score it.
        warm_up=body.n_predict == 0 or (bool(body.sampling_params) and config.max_new_tokens == 0),
        cap_known=not isinstance(nested_config, list),  # Each prompt of a batch has its own cap.
        expects_json=bool(config.json_schema) or is_json_format(body.response_format or output_format),
        may_stop_early=bool(has_stop_sequences) or config.max_new_tokens == 0,
    )


def _get_reason(choice: _Choice | _SglangInfo) -> str | None:
    reason = choice.finish_reason
    if isinstance(choice, _Choice):
        reason = (
            reason or choice.stop_reason or choice.completionReason or choice.finishReason or choice.stop_type
        )
    return (reason.reason or reason.type) if isinstance(reason, _Reason) else reason


def _parse_response(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    state.set_identifiers(
        response.model or (response.model_id if isinstance(response.model_id, str) else None)
    )
    if response.error:
        state.mark_failed()
    if meta_info := response.meta_info:
        _parse_sglang_fields(state, meta_info, response.text, response.index)
        return
    token = (
        response.token
        if isinstance(response.token, _Token) and isinstance(response.token.text, str)
        else None
    )
    if token:  # The last TGI event also repeats the entire text.
        state.get_output().append_text(None if token.special else token.text)
    state.recognized |= token is not None or response.tokens_predicted is not None
    choices = (
        response.results
        or response.outputs
        or response.choices
        or response.generations
        or response.completions
    )
    output_tokens = None
    for index, choice in enumerate(choices or [response]):
        stop_fields = choice if choices else response.details or response
        if reason := _get_reason(stop_fields):
            state.set_stop_reason(reason, index)
        output_tokens = sum_counts(
            output_tokens,
            stop_fields.tokenCount,
            stop_fields.totalOutputTextTokenCount,
            stop_fields.tokens_predicted,
            stop_fields.generation_token_count,
            stop_fields.generated_tokens,
            stop_fields.generated_token_count,
        )
        state.set_usage(stop_fields.input_token_count or None, None)
        text_source = choice.data if isinstance(choice.data, _Choice) else choice
        text = next(
            (value for key in _TEXT_KEYS if isinstance(value := getattr(text_source, key), str)), None
        )
        # A flat record may indicate a tool call only by its stop reason.
        is_tool_call = choice.tool_calls or _TOOL_REASON.search(reason or "")
        if text is not None and not token and (text.strip() or not is_tool_call):
            state.get_output(index).append_text(text)
    input_tokens = sum_counts(
        response.inputTextTokenCount, response.prompt_token_count, response.tokens_evaluated
    )
    # watsonx.ai sends zero in events without tokens, such as moderation results.
    state.set_usage(input_tokens, output_tokens or (None if state.output_tokens else output_tokens))
    if usage := response.usage:
        state.set_usage(usage.input_tokens, usage.output_tokens)
        state.set_usage(usage.prompt_tokens, usage.completion_tokens)


def _parse_sglang_fields(state: ResponseState, meta_info: _SglangInfo, text: object, index: object) -> None:
    """Only the events of a request for several choices have an `index`. Token counts are per choice."""
    if meta_info.completion_tokens is None and meta_info.finish_reason is None:
        return
    choice_index, reason = 0, _get_reason(meta_info)
    if isinstance(index, int):
        choice_index, state.has_single_output = index, False
        if reason and not state.reasons.get(choice_index):
            state.set_usage(
                meta_info.prompt_tokens, sum_counts(state.output_tokens, meta_info.completion_tokens)
            )
    else:
        state.set_usage(meta_info.prompt_tokens, meta_info.completion_tokens)
    state.set_identifiers(None, meta_info.id)
    state.set_stop_reason(reason, choice_index)
    if isinstance(meta_info.finish_reason, _Reason) and isinstance(meta_info.finish_reason.matched, str):
        state.imply_outcome(Outcome.STOP_SEQUENCE)
    if isinstance(text, str):
        output = state.get_output(choice_index)
        output.discard_if_repeated(text)  # By default, each event repeats all earlier text.
        output.append_text(text)


def _extract_text(body: Any) -> str:
    choice = next((body[key][0] for key in _CHOICE_LIST_KEYS if body.get(key)), body)
    choice = choice.get("data") or choice.get("message") or choice
    return next((choice[key] for key in _TEXT_KEYS if isinstance(choice.get(key), str)), "")


NATIVE = Dialect(
    name="native",
    paths=(
        *(
            PathRule(path, DetectionRule.RESPONSE)
            for path in ("/generate", "/generate_stream", "/completion", "/infill")
        ),
        *(
            PathRule(path, DetectionRule.MODEL)
            for path in ("/v1/complete", "/text/generation", "/text/generation_stream")
        ),
    ),
    parse_request=_parse_request,
    parse_body=_parse_response,
    parse_event=_parse_response,
    extract_text=_extract_text,
    operation="text_completion",
    reasons={
        Outcome.COMPLETE: "eos_token finish finished endoftext",
        Outcome.STOP_SEQUENCE: "stop_criteria_met word",
        Outcome.TRUNCATED: "limit token_limit",
        Outcome.FAILED: "time_limit",
    },
    prompt_fields=("prompt", "inputs", "text", "input", "input_prefix", "input_ids"),
    context_fields=("input_suffix", "input_extra", "image_data", "audio_data", "video_data", "input_embeds"),
    response_marker=rb'"(?:generated_text|meta_info|tokens_predicted|stop_type)"\s*:|^\{"index":\d+,"content":"',
)
