"""OpenAI Chat Completions and legacy Completions, and the servers that are compatible with them."""

from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from otel_stopreason._errors import InputError
from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import (
    MAX_EMPTY_OUTPUT_TOKENS,
    NON_TEXT_MODELS,
    ContentPart,
    DetectionRule,
    Dialect,
    PathRule,
    Provider,
    Quirks,
    append_content,
    is_json_format,
    join_text_parts,
)
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.output_tail import OutputTail
from otel_stopreason._protocol.state import Request, ResponseState, is_populated, select_cap, sum_counts


class _ResponseFormat(PartialSchema):
    type: Any = None


class _Request(PartialSchema):
    model: str | None = None
    model_id: Any = None  # watsonx.ai
    n_predict: int | None = None  # llama.cpp; overrides the other cap fields
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    n: int | None = None
    response_format: _ResponseFormat | str | None = None
    stop: Any = None
    echo: Any = None
    logprobs: Any = None
    prompt_logprobs: Any = None  # vLLM


class _LegacyRequest(_Request):
    prompt: Any = None


class _Function(PartialSchema):
    name: Any = None
    arguments: Any = None


class _CustomTool(PartialSchema):
    input: Any = None


class _ToolCall(PartialSchema):
    index: int | None = None
    custom: _CustomTool | None = None
    function: _Function | None = None


class Message(PartialSchema):
    """A choice's `message` or `delta`."""

    content: str | list[ContentPart] | UnsetType | None = UNSET
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | str | None = None
    audio: PartialSchema | None = None
    images: list[PartialSchema] | None = None  # OpenRouter
    image: Any = None  # LiteLLM


class _Choice(PartialSchema):
    index: int | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter: the upstream provider's reason
    stop_reason: str | int | None = None  # vLLM: the matched stop sequence, or a token id
    message: Message | None = None
    delta: Message | None = None
    text: str | None = None
    error: Any = None
    content_filter_results: Any = None  # Azure


class _TokenDetails(PartialSchema):
    reasoning_tokens: float | None = None


class _Usage(PartialSchema):
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    total_tokens: float | None = None
    reasoning_tokens: float | None = None
    cache_read_input_tokens: float | None = None
    cache_creation_input_tokens: float | None = None
    completion_tokens_details: _TokenDetails | None = None
    completion_token_details: _TokenDetails | None = None  # Writer


class _GroqFields(PartialSchema):
    usage: _Usage | None = None
    error: Any = None


class _Timings(PartialSchema):  # llama.cpp
    cache_n: float | None = None
    prompt_n: float | None = None
    predicted_n: float | None = None


class _Response(PartialSchema):
    id: Any = None
    object: Any = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    x_groq: _GroqFields | None = None
    timings: _Timings | None = None


_MAX_UPSTREAM_REASONS = 16
_decode_request = Parser(_Request, strict=False).parse
_decode_legacy_request = Parser(_LegacyRequest, strict=False).parse
_decode_response = Parser(_Response).parse


def _build_request(body: _Request) -> Request:
    cap = select_cap(body.n_predict, body.max_completion_tokens, body.max_tokens)
    request = Request(body.model, cap, body.stream, body.n)
    if isinstance(body.model_id, str):
        request.model = body.model or body.model_id
    if body.response_format:
        request.expects_json = is_json_format(getattr(body.response_format, "type", body.response_format))
    is_scoring = body.echo or body.prompt_logprobs is not None
    if body.stop or is_scoring or body.max_tokens == 0 or (cap == 1 and body.logprobs):
        request.may_stop_early = True
        request.warm_up = bool(is_scoring) and body.max_tokens == 0 and cap is None
    return request


def _parse_request(data: Json) -> Request:
    return _build_request(_decode_request(data))


def _parse_legacy_request(data: Json) -> Request:
    body = _decode_legacy_request(data)
    request = _build_request(body)
    # Each of several prompts has its own choices. A list of integers is one tokenized prompt.
    if isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int):
        request.choices = (request.choices or 1) * len(body.prompt)
    return request


def _parse_body(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    _parse_response(state, response, is_event=False)
    message = response.choices[0].message if response.choices else None
    # Tokens without a `content` field mean that the text was removed from a log, or is in an unknown field.
    if message and message.content is UNSET:
        visible_tokens = (state.output_tokens or 0) - (state.reasoning_tokens or 0)
        has_output = any(output.has_output or output.has_reasoning for output in state.outputs.values())
        if visible_tokens > MAX_EMPTY_OUTPUT_TOKENS and not has_output:
            state.outputs.clear()


def _parse_event(state: ResponseState, data: Json) -> None:
    _parse_response(state, _decode_response(data), is_event=True)


def _parse_response(state: ResponseState, response: _Response, *, is_event: bool) -> None:
    state.set_identifiers(response.model, response.id)
    if choices := response.choices:
        for position, choice in enumerate(choices):
            # Other APIs have a list of `choices` too.
            if choice.delta or choice.message or choice.finish_reason or response.object or response.id:
                # Choices may be in any order, or all have the index 0.
                _parse_choice(state, choice, choice.index or (0 if choices[0].index else position), is_event)
    groq_metadata = response.x_groq
    if (
        (response.error and is_populated(response.error))
        or response.object == "error"
        or (groq_metadata and groq_metadata.error)
    ):
        state.mark_failed()
    if usage := response.usage or (groq_metadata and groq_metadata.usage):
        _parse_usage(state, usage)
    elif timings := response.timings:
        state.set_usage(sum_counts(timings.cache_n, timings.prompt_n), timings.predicted_n)


def _parse_choice(state: ResponseState, choice: _Choice, index: int, is_event: bool) -> None:
    state.set_stop_reason(choice.finish_reason, index)
    # Perplexity sends both `message` and `delta`. In an event, `message` repeats the earlier deltas.
    if message := (choice.delta or choice.message) if is_event else (choice.message or choice.delta):
        output = state.get_output(index)
        if is_event and not choice.delta:
            parse_snapshot(state, output, message)
        else:
            _parse_message(state, output, message)
            if is_event and choice.message and choice.finish_reason and not output.has_output:
                parse_snapshot(state, output, choice.message)
    if choice.text is not None and not (message and message.content):
        state.get_output(index).append_text(choice.text)
    if choice.error and is_populated(choice.error):
        state.mark_failed()
    if not choice.finish_reason:
        return
    if choice.native_finish_reason and len(state.upstream_reasons) < _MAX_UPSTREAM_REASONS:
        state.upstream_reasons |= {choice.native_finish_reason}
    if choice.stop_reason and isinstance(choice.stop_reason, str):
        state.imply_outcome(Outcome.STOP_SEQUENCE)
    if isinstance(choice.content_filter_results, dict):
        for category, filter_result in choice.content_filter_results.items():
            if isinstance(filter_result, dict) and filter_result.get("filtered"):
                state.category = state.category or category


def parse_snapshot(state: ResponseState, output: OutputTail, message: Message) -> None:
    """Add `message`, which is a delta or a cumulative snapshot, to `output`."""
    texts = [message.reasoning or message.reasoning_content]
    texts += (
        [part.text for part in message.content] if isinstance(message.content, list) else [message.content]
    )
    texts += [tool_call.function.arguments for tool_call in message.tool_calls or () if tool_call.function]
    output.discard_if_repeated("".join(text for text in texts if isinstance(text, str)))
    _parse_message(state, output, message)


def _parse_message(state: ResponseState, output: OutputTail, message: Message) -> None:
    """Add the reasoning, content and tool calls of `message` to `output`."""
    if message.refusal:
        state.imply_outcome(Outcome.REFUSED)
    if reasoning_text := message.reasoning or message.reasoning_content:
        output.has_reasoning = True
        output.append_text(reasoning_text, "reasoning")
    if message.content:
        append_content(output, message.content)
    if message.audio or message.images or message.image:
        output.add_non_text_output()
    if message.tool_calls:
        state.add_tool_call(output)
        for position, tool_call in enumerate(message.tool_calls):
            if tool_call.function:
                output.append_arguments(
                    tool_call.function.arguments, position if tool_call.index is None else tool_call.index
                )
            elif tool_call.custom:
                output.append_text(tool_call.custom.input, "tool_input")
    elif isinstance(function_call := message.function_call, _Function) and (
        function_call.name or function_call.arguments
    ):
        state.add_tool_call(output)
        output.append_arguments(function_call.arguments, 0)


def _parse_usage(state: ResponseState, usage: _Usage) -> None:
    token_details = usage.completion_tokens_details or usage.completion_token_details
    reasoning_tokens = token_details.reasoning_tokens if token_details else None
    if reasoning_tokens is None:
        reasoning_tokens = usage.reasoning_tokens
    input_tokens, output_tokens = usage.prompt_tokens, usage.completion_tokens
    if input_tokens == 0 and not output_tokens:
        return  # Zero `prompt_tokens` is a placeholder or means that usage is not reported.
    if input_tokens is not None and output_tokens is not None and usage.total_tokens:
        # Gateways include cached tokens, and xAI and Gemini include reasoning, in the total only.
        remaining_tokens = usage.total_tokens - input_tokens - output_tokens
        if remaining_tokens > 0 and remaining_tokens == sum_counts(
            usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        ):
            input_tokens += remaining_tokens
        elif remaining_tokens > 0 and reasoning_tokens in (None, remaining_tokens):
            output_tokens, reasoning_tokens = output_tokens + remaining_tokens, remaining_tokens
    state.set_usage(input_tokens, output_tokens, reasoning_tokens)


def _extract_text(body: Any) -> str:
    choice = (body.get("choices") or [{}])[0]
    if choice.get("delta") is not None and not choice.get("message"):
        raise InputError("the response is one chunk of a stream; use watch() for a stream")
    return join_text_parts((choice.get("message") or {}).get("content") or choice.get("text"))


def _matches_event(document: dict[str, Any]) -> bool:
    choices = document.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if choice.get("message"):
        return False
    # The last event of a legacy stream differs from a body in having neither text nor usage.
    is_last_legacy_event = choice.get("text") == "" and not document.get("usage")
    return (
        str(document.get("object")).endswith(".chunk")
        or choice.get("delta") is not None
        or is_last_legacy_event
    )


_VERTEX_TEXT_MODEL = rf"/(?![^/]*(?:{NON_TEXT_MODELS}))[^/]+$"

CHAT = Dialect(
    name="chat",
    paths=(
        PathRule("/chat/completions"),
        PathRule("/agents/completions"),
        PathRule(":rawPredict", DetectionRule.RESPONSE, _VERTEX_TEXT_MODEL),
        PathRule(":streamRawPredict", DetectionRule.RESPONSE, _VERTEX_TEXT_MODEL),
        PathRule("/invocations", DetectionRule.RESPONSE),  # Databricks and SageMaker, also for embeddings
        PathRule("/text/chat", DetectionRule.MODEL),
        PathRule("/text/chat_stream", DetectionRule.MODEL),
    ),
    parse_request=_parse_request,
    parse_body=_parse_body,
    parse_event=_parse_event,
    extract_text=_extract_text,
    reasons={
        Outcome.COMPLETE: "stop end eos",
        Outcome.TOOL_CALL: "tool_calls function_call",
        Outcome.TRUNCATED: "length",
        Outcome.CONTEXT_EXCEEDED: "model_length",
        Outcome.FILTERED: "content_filter sensitive",
        Outcome.FAILED: "error network_error insufficient_system_resource abort repetition",
        Outcome.ABANDONED: "aborted",
    },
    providers=(
        Provider("openai", ("openai.com",)),
        Provider(
            "azure.ai.openai",
            ("openai.azure.com", "cognitiveservices.azure.com", "api.cognitive.microsoft.com"),
            url_pattern="/openai/deployments/",
        ),
        Provider("azure.ai.inference", ("ai.azure.com",)),
        Provider("mistral_ai", ("mistral.ai",)),
        Provider("groq", ("groq.com",)),
        Provider("deepseek", ("deepseek.com",)),
        Provider("x_ai", ("x.ai",)),
        Provider("perplexity", ("perplexity.ai",)),
        Provider("openrouter", ("openrouter.ai",)),
        Provider("together", ("together.xyz", "together.ai")),
        Provider("fireworks", ("fireworks.ai",)),
        Provider("cerebras", ("cerebras.ai",)),
        Provider("huggingface", ("huggingface.co",)),
        Provider("writer", ("writer.com",)),
        Provider("moonshot_ai", ("moonshot.ai", "moonshot.cn")),
        Provider("ibm.watsonx.ai", ("ml.cloud.ibm.com",)),
    ),
    quirks={
        # Matching models report reasoning tokens rounded down to a multiple of 64.
        r"[ /](?:gpt-5(?:-mini|-nano)?(?:-\d|$)|o\d\b)": Quirks(reasoning_rounding=63),
        r"^x_ai |\bgrok": Quirks(cap_excludes_reasoning=True),
        r"^\S*snowflake": Quirks(omits_stop_reason=True),
    },
    model_pattern=r"/(?:models|endpoints)/([^/]+):\w+$|/(?:deployments|(?:serving-)?endpoints)/([^/]+)/",
    context_fields=("tools", "functions"),
    user_fields=("user", "safety_identifier"),
    response_marker=rb'"object"\s*:\s*"(?:chat\.|text_)completion|"(?:finish_reason|reasoning_content)"\s*:',
    matches_body=lambda body: body.get("object") == "chat.completion",
    matches_event=_matches_event,
)
COMPLETIONS = replace(
    CHAT,
    name="completions",
    paths=(PathRule("/completions", DetectionRule.MODEL),),
    parse_request=_parse_legacy_request,
    operation="text_completion",
    providers=(),
    prompt_fields=("prompt",),
    reads_prompt=True,
    context_fields=("suffix",),
)
