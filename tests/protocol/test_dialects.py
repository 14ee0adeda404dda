"""Replays constructed exchanges that the recorded corpus lacks."""

import gzip
import io
import json

import pytest
import zstandard

from otel_stopreason import endpoint
from tests.protocol.parsing import split_by_size
from tests.support import payloads
from tests.support.exchanges import (
    CHAT,
    CONVERSE,
    DIALECTS,
    GEMINI,
    GEMINI_STREAM,
    INTERACTIONS,
    INVOKE,
    MESSAGES,
    RESPONSES,
    assert_fields,
    build_request,
    build_truncated_exchange,
    replay_exchange,
)

VERTEX_PATH_PREFIX = "/v1/projects/p/locations/l/publishers"
INVOKE_STREAM = f"{INVOKE}-with-response-stream"
PARTIAL_TOOL_CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"ci'}}]
TOOL_CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
FIRST_EVENTS = payloads.build_chat_events()[:2]
REQUEST_BYTES = json.dumps(build_request(9)).encode()
EMPTY_ERROR = {"message": "", "type": "", "param": "", "code": None}
REASONING_ONLY_BODY = {
    "candidates": [{"content": {"role": "model"}, "finishReason": "MAX_TOKENS"}],
    "usageMetadata": {"promptTokenCount": 5, "thoughtsTokenCount": 97},
}


def build_choices_body(*reasons, output_tokens=128):
    body = payloads.build_chat_body(output_tokens=output_tokens)
    return body | {
        "choices": [
            body["choices"][0] | {"index": index, "finish_reason": reason}
            for index, reason in enumerate(reasons)
        ]
    }


def build_body_with_choice(**fields):
    body = payloads.build_chat_body()
    return body | {"choices": [body["choices"][0] | fields]}


def build_anthropic_stream(**usage):
    final_event = payloads.encode_sse(
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    )
    return [*payloads.build_anthropic_events()[:-2], final_event]


def build_case(name, path, request, response, outcome, **fields):
    return pytest.param(path, request, response, {"outcome": outcome, **fields}, id=name)


# The table is more readable with one or two long lines per case.
# ruff: noqa: E501
# fmt: off
CASES = [
    build_case("tool call truncated at the cap", CHAT, build_request(64), payloads.build_chat_body("tool_calls", 64, tool_calls=PARTIAL_TOOL_CALLS),
         "truncated", masked=True, reasons=("tool_calls",), cause="requested_cap"),
    build_case("gateway limit is not visible in one response", CHAT, build_request(8192), payloads.build_chat_body("stop", 1000), "complete", masked=False),
    build_case("small cap is not masked", CHAT, build_request(15), payloads.build_chat_body("stop", 15), "complete"),
    build_case("spelling of another dialect", CHAT, build_request(7), payloads.build_chat_body("MAX_TOKENS"), "truncated", reasons=("MAX_TOKENS",)),
    build_case("reason repeated and then empty", CHAT, build_request(7),
         [*FIRST_EVENTS, payloads.build_chat_chunk({}, "length"), payloads.build_chat_chunk({}, "length"), payloads.build_chat_chunk({}, ""),
          payloads.build_chat_chunk({}, None, usage={"completion_tokens": 7}), payloads.DONE],
         "truncated", reasons=("length",), output_tokens=7, input_tokens=None),
    build_case("all reasoning", CHAT, build_request(512), payloads.build_chat_body("length", 512, 512, ""), "truncated", cause="reasoning_budget"),
    build_case("all reasoning, uncounted", CHAT, build_request(64), payloads.build_chat_body("length", 64, None, "", reasoning_content="Hm"),
         "truncated", cause="reasoning_budget", reasoning_tokens=None),
    build_case("all reasoning, streamed", CHAT, build_request(64),
         [*[payloads.build_chat_chunk({"reasoning": "Hm"})] * 3, payloads.build_chat_chunk({}, "length"), payloads.DONE],
         "truncated", cause="reasoning_budget", output_tokens=None),
    build_case("reasoning then text", CHAT, build_request(4),
         [*[payloads.build_chat_chunk({"reasoning": "Hm"})] * 3, payloads.build_chat_chunk({"content": "So it is."}), payloads.build_chat_chunk({}, "length")],
         "truncated", cause="requested_cap"),
    build_case("ignored cap", CHAT, build_request(200), payloads.build_chat_body("stop", 1400), "complete", cap=200, output_tokens=1400),
    build_case("clean close with no reason", CHAT, build_request(), FIRST_EVENTS, "interrupted", reasons=()),
    build_case("end marker with no reason", CHAT, build_request(), [*FIRST_EVENTS, payloads.DONE], "interrupted"),
    build_case("empty stream", CHAT, build_request(stream=True), [], "interrupted", streamed=True),
    build_case("no reason in a body", CHAT, build_request(), payloads.build_chat_body(None), "unexpected"),
    build_case("unknown reason", CHAT, build_request(), payloads.build_chat_body("novel"), "unexpected", reasons=("novel",)),
    build_case("refusal field", CHAT, build_request(), payloads.build_chat_body(refusal="No"), "refused", reasons=("stop",)),
    build_case("refusal delta", CHAT, build_request(), [*FIRST_EVENTS, payloads.build_chat_chunk({"refusal": "No"}), *payloads.build_chat_events()[2:]], "refused"),
    build_case("forced tool call", CHAT, build_request(),
         [*FIRST_EVENTS, payloads.build_chat_chunk({"tool_calls": TOOL_CALLS}), *payloads.build_chat_events()[2:]], "tool_call"),
    build_case("no cap", CHAT, build_request(), payloads.build_chat_body("length", 4096), "truncated", cause="provider_default", cap=None),
    build_case("below the cap", CHAT, build_request(1024), payloads.build_chat_body("length", 1000), "truncated", cause="below_cap"),
    build_case("within the tolerance of the cap", CHAT, build_request(100), payloads.build_chat_body("length", 97), "truncated", cause="requested_cap"),
    build_case("newer cap field has precedence", CHAT, build_request(5, max_completion_tokens=9), payloads.build_chat_body(), "complete", cap=9),
    build_case("n_predict has precedence", CHAT, build_request(5, n_predict=9), payloads.build_chat_body(), "complete", cap=9),
    build_case("cap as a string", CHAT, build_request("9"), payloads.build_chat_body(), "complete", cap=9),
    build_case("nested keys with the same names", CHAT, build_request(9, tools=[{"model": "x", "max_completion_tokens": 1}]), payloads.build_chat_body(),
         "complete", cap=9, request_model="asked"),
    build_case("lone surrogate and NaN", CHAT, build_request(9, messages=["\ud83d"], seed=float("nan")),
         payloads.build_chat_body(text="\udc00"), "complete", cap=9),
    build_case("streamed request body", CHAT, iter([b"{}"]), payloads.build_chat_body("length"), "truncated", cause=None, cap=None),
    build_case("request in a file", CHAT, io.BytesIO(REQUEST_BYTES), payloads.build_chat_body(), "complete", cap=9, request_model="asked"),
    build_case("request in gzip", CHAT, gzip.compress(REQUEST_BYTES), payloads.build_chat_body(), "complete", cap=9, request_model="asked"),
    build_case("request in Zstandard", CHAT, zstandard.compress(REQUEST_BYTES), payloads.build_chat_body(), "complete", cap=9),
    build_case("model between two lists of messages", CHAT,
         {"messages": [{"role": "user", "content": "a" * 30_000}], "model": "asked", "examples": [{"role": "user"}],
          "max_tokens": 9}, payloads.build_chat_body(), "complete", cap=9, request_model="asked"),
    build_case("pings that are not JSON", CHAT, build_request(), [*[b"event: ping\ndata: 10:00\n\n"] * 200, *payloads.build_chat_events()], "complete"),
    build_case("JSON lines for events", CHAT, build_request(stream=True), [event[6:-1] for event in payloads.build_chat_events("length")[:-1]],
         "truncated", output_tokens=7, streamed=True),
    build_case("worst choice", CHAT, build_request(64, n=3), build_choices_body("stop", "length", "tool_calls"),
         "truncated", reasons=("stop", "length", "tool_calls"), masked=False),
    build_case("choices out of order", CHAT, build_request(n=2),
         {"choices": [{"index": 1, "finish_reason": "length"}, {"index": 0, "finish_reason": "stop"}]},
         "truncated", reasons=("stop", "length")),
    build_case("choices all numbered 0", CHAT, build_request(n=2),
         {"choices": [{"index": 0, "finish_reason": "length"}, {"index": 0, "finish_reason": "stop"}]},
         "truncated", reasons=("length", "stop")),
    build_case("each event has a new choice index", CHAT, build_request(64),
         [*FIRST_EVENTS, payloads.build_chat_chunk({}, "stop", index=2), *payloads.build_chat_events(output_tokens=64)[3:]], "truncated", masked=True),
    build_case("forced function call", CHAT, build_request(), payloads.build_chat_body(function_call=TOOL_CALLS[0]["function"]), "tool_call"),
    build_case("empty function call", CHAT, build_request(), payloads.build_chat_body(function_call={"name": "", "arguments": ""}), "complete"),
    build_case("empty error", CHAT, build_request(), payloads.build_chat_body() | {"error": EMPTY_ERROR}, "complete"),
    build_case("error as the object", CHAT, build_request(), [*FIRST_EVENTS, payloads.encode_sse({"object": "error", "message": "x"}), payloads.DONE], "failed"),
    build_case("cache outside the prompt", CHAT, build_request(),
         payloads.build_chat_body() | {"usage": {"prompt_tokens": 10, "completion_tokens": 7, "total_tokens": 2017,
                                    "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 0}},
         "complete", input_tokens=2010, output_tokens=7),
    build_case("usage of zeros", CHAT, build_request(64), payloads.build_chat_body("length") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}},
         "truncated", cause=None, input_tokens=None, output_tokens=None, estimated_output_tokens=2),
    build_case("reasoning beside empty details", CHAT, build_request(),
         payloads.build_chat_body() | {"usage": {"completion_tokens": 7, "reasoning_tokens": 3, "completion_tokens_details": {}}},
         "complete", reasoning_tokens=3),
    build_case("a sum is not masked", CHAT, build_request(64, n=2), build_choices_body("stop", "stop", output_tokens=64), "complete"),
    build_case("one choice has no reason", CHAT, build_request(n=2),
         [*FIRST_EVENTS, payloads.build_chat_chunk({"content": "b"}, index=1), payloads.build_chat_chunk({}, "stop"), payloads.DONE], "interrupted"),
    build_case("n is ignored", CHAT, build_request(n=2), payloads.build_chat_events(), "complete"),
    build_case("error in a stream", CHAT, build_request(), [*FIRST_EVENTS, payloads.encode_sse({"error": {"message": "x"}})], "failed"),
    build_case("error event", CHAT, build_request(), [*FIRST_EVENTS, payloads.encode_sse({"message": "x"}, "error")], "failed"),
    build_case("the word error", CHAT, build_request(), payloads.build_chat_events(text='error "error": {} data: [DONE]\n\n'), "complete"),
    build_case("vLLM stop string", CHAT, build_request(), build_body_with_choice(stop_reason="END"), "stop_sequence"),
    build_case("vLLM stop token", CHAT, build_request(), build_body_with_choice(stop_reason=128009), "complete"),
    build_case("OpenRouter upstream truncation", CHAT, build_request(), build_body_with_choice(native_finish_reason="MAX_TOKENS"), "truncated", masked=True),
    build_case("xAI reasoning outside completion_tokens", CHAT, build_request(),
         payloads.build_chat_body() | {"usage": {"prompt_tokens": 10, "completion_tokens": 7, "total_tokens": 47,
                                    "completion_tokens_details": {"reasoning_tokens": 30}}},
         "complete", output_tokens=37, reasoning_tokens=30),
    build_case("Groq early stop", CHAT, build_request(), [*FIRST_EVENTS, payloads.build_chat_chunk({}, x_groq={"error": "over_capacity"})], "failed"),
    build_case("llama.cpp timings", CHAT, build_request(64),
         [*FIRST_EVENTS, payloads.build_chat_chunk({}, "length", timings={"cache_n": 3, "prompt_n": 2, "predicted_n": 64}), payloads.DONE],
         "truncated", output_tokens=64, input_tokens=5),
    build_case("Mistral context", CHAT, build_request(), payloads.build_chat_body("model_length"), "context_exceeded", cause="context_window"),
    build_case("negative count", CHAT, build_request(), payloads.build_chat_body(output_tokens=-1), "complete", output_tokens=None),
    build_case("Responses truncated", RESPONSES, build_request(max_output_tokens=7), payloads.build_responses_events("incomplete", 7, "max_output_tokens"),
         "truncated", reasons=("max_output_tokens",), masked=False),
    build_case("Responses mislabelled", RESPONSES, build_request(max_output_tokens=64), payloads.build_responses_body(output_tokens=64), "truncated", masked=True),
    build_case("Responses with no status", RESPONSES, build_request(), payloads.build_responses_body(None, reason="max_output_tokens"), "truncated"),
    build_case("Responses empty error", RESPONSES, build_request(), payloads.build_responses_events(error=EMPTY_ERROR), "complete"),
    build_case("Responses filter", RESPONSES, build_request(), payloads.build_responses_body("incomplete", reason="content_filter"), "filtered"),
    build_case("Responses failed", RESPONSES, build_request(), payloads.build_responses_events("failed", error={"code": "server_error"}), "failed"),
    build_case("Responses policy", RESPONSES, build_request(), payloads.build_responses_body("failed", error={"code": "bio_policy"}),
         "filtered", refusal_category="bio_policy"),
    build_case("Responses cancelled", RESPONSES, build_request(), payloads.build_responses_body("cancelled"), "abandoned"),
    build_case("Responses refusal", RESPONSES, build_request(),
         payloads.build_responses_body(items=[{"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}]), "refused"),
    build_case("Responses hosted shell", RESPONSES, build_request(),
         payloads.build_responses_body(items=[{"type": "shell_call", "call_id": "1"}, {"type": "shell_call_output", "call_id": "1"}]),
         "complete"),
    build_case("Responses error event", RESPONSES, build_request(), [*payloads.build_responses_events()[:4], payloads.encode_sse({"type": "error"})], "failed"),
    build_case("Anthropic refusal", MESSAGES, build_request(64), payloads.build_anthropic_events("refusal", stop_details={"category": "cyber"}),
         "refused", refusal_category="cyber"),
    build_case("Anthropic input zeroed", MESSAGES, build_request(64), build_anthropic_stream(input_tokens=0, output_tokens=7),
         "complete", input_tokens=10),
    build_case("Anthropic input all cached", MESSAGES, build_request(64), build_anthropic_stream(input_tokens=0, cache_read_input_tokens=9),
         "complete", input_tokens=9),
    build_case("Anthropic empty error", MESSAGES, build_request(64), payloads.build_anthropic_body(error=EMPTY_ERROR), "complete"),
    build_case("Anthropic context", MESSAGES, build_request(64), payloads.build_anthropic_body("model_context_window_exceeded"),
         "context_exceeded", cause="context_window"),
    build_case("Anthropic only thinking", MESSAGES, build_request(64), payloads.build_anthropic_events("max_tokens", 64, block_type="thinking"),
         "truncated", cause="reasoning_budget"),
    build_case("Anthropic overloaded", MESSAGES, build_request(64),
         [*payloads.build_anthropic_events()[:3], payloads.encode_sse({"type": "error", "error": {"type": "overloaded_error"}})],
         "failed", output_tokens=None, input_tokens=10),
    build_case("Anthropic fallback", MESSAGES, build_request(64),
         [payloads.build_anthropic_events()[0],
          payloads.encode_sse({"type": "content_block_start", "content_block": {"type": "fallback", "to": {"model": "other"}}}),
          *payloads.build_anthropic_events()[1:]], "complete", response_model="other"),
    build_case("Anthropic on Vertex", f"{VERTEX_PATH_PREFIX}/anthropic/models/claude@1:streamRawPredict", {"max_tokens": 7},
         payloads.build_anthropic_events("max_tokens"), "truncated", request_model="claude@1", provider="gcp.vertex_ai"),
    build_case("Mistral on Vertex", f"{VERTEX_PATH_PREFIX}/mistralai/models/large:rawPredict", build_request(7), payloads.build_chat_body("length"), "truncated"),
    build_case("Gemini only thoughts", GEMINI, {"generation_config": {"max_output_tokens": 100}}, REASONING_ONLY_BODY,
         "truncated", cause="reasoning_budget", output_tokens=97, cap=100),
    build_case("Gemini candidates out of order", GEMINI, {},
         {"candidates": [{"index": 1, "finishReason": "MAX_TOKENS"}, {"finishReason": "STOP"}]},
         "truncated", reasons=("STOP", "MAX_TOKENS")),
    build_case("Gemini array", GEMINI_STREAM, {},
         json.dumps([payloads.build_gemini_body(None, 1, '}"\\'), payloads.build_gemini_body("RECITATION")], indent=1).encode(),
         "filtered", streamed=True, output_tokens=7),
    build_case("Gemini error without data field", GEMINI_STREAM, {},
         [payloads.build_gemini_events()[0], json.dumps({"error": {"code": 500}}, indent=1).encode()], "failed"),
    build_case("Gemini usage before the reason", GEMINI_STREAM, {},
         [payloads.build_gemini_events()[0], payloads.encode_sse(payloads.build_gemini_body(None, 9)), payloads.encode_sse({"candidates": [{"finishReason": "STOP"}]})],
         "complete", output_tokens=9),
    build_case("Gemini blocked for OTHER", GEMINI, {}, {"promptFeedback": {"blockReason": "OTHER"}}, "filtered"),
    build_case("Gemini OTHER", GEMINI, {}, payloads.build_gemini_body("OTHER"), "unexpected"),
    build_case("Interactions thoughts", INTERACTIONS, build_request(), payloads.build_interactions_body("requires_action", total_thought_tokens=5),
         "tool_call", output_tokens=12, reasoning_tokens=5),
    build_case("Bedrock exception", f"{CONVERSE}-stream", {},
         [*payloads.build_converse_events()[:2], payloads.encode_aws_frame("throttlingException", {"message": "x"}, "exception")], "failed"),
    build_case("Bedrock filter", CONVERSE, {}, payloads.build_converse_body("content_filtered"), "filtered", provider="aws.bedrock"),
    build_case("Llama stream", INVOKE_STREAM, {"max_gen_len": 7},
         payloads.encode_invoke_frames([{"generation": "a", "prompt_token_count": 3, "generation_token_count": 1, "stop_reason": None},
                          {"generation": "b", "generation_token_count": 7, "stop_reason": "length"}]),
         "truncated", cap=7, output_tokens=7, input_tokens=3),
    build_case("Mistral on Bedrock", INVOKE, {"max_tokens": 7}, {"outputs": [{"text": "a", "stop_reason": "length"}]},
         "truncated", output_tokens=None),
    build_case("DeepSeek on Bedrock", INVOKE, {}, {"choices": [{"text": "a", "stop_reason": "stop"}]}, "complete"),
    build_case("Claude thinking on Bedrock", INVOKE_STREAM, {"max_tokens": 64},
         payloads.encode_invoke_frames(payloads.build_anthropic_documents("max_tokens", 64, repeat=3, block_type="thinking")),
         "truncated", cause="reasoning_budget"),
    build_case("Cohere error", "/v2/chat", build_request(), payloads.build_cohere_events("ERROR"), "failed"),
    build_case("Cohere v1 truncated", "/v1/chat", build_request(7, stream=True),
         [b'{"is_finished":true,"event_type":"stream-end","finish_reason":"MAX_TOKENS"}'], "truncated"),
    build_case("Ollama no cap", "/api/chat", build_request(options={"num_predict": -1}), payloads.build_ollama_events("length"),
         "truncated", cap=None, cause="provider_default", provider="ollama"),
    build_case("Ollama streamed request body", "/api/chat", iter([b"{}"]), payloads.build_ollama_events("length"), "truncated", streamed=True),
    build_case("Ollama tool call", "/api/chat", build_request(stream=False), payloads.build_ollama_body(tool_calls=TOOL_CALLS), "tool_call"),
    build_case("Ollama error", "/api/chat", build_request(), [payloads.build_ollama_events()[0], b'{"error":"x"}\n'], "failed"),
    build_case("TGI", "/generate", {"parameters": {"max_new_tokens": 7}},
         {"generated_text": "a", "details": {"finish_reason": "length", "generated_tokens": 7}},
         "truncated", cap=7, output_tokens=7),
    build_case("cap between two lists of messages", CHAT,
         {"model": "asked", "max_tokens": 4096, "messages": [{"role": "user", "content": "a" * 20_000}],
          "max_completion_tokens": 100, "documents": [{"role": "x"}]}, payloads.build_chat_body("stop", 100), "truncated", cap=100),
    build_case("streamed request body has no known cap", GEMINI, iter([b"{}"]), payloads.build_gemini_body(), "complete", cap_known=False),
    build_case("request without a cap", GEMINI, {"contents": []}, payloads.build_gemini_body(), "complete", cap_known=True, cap=None),
    build_case("unfinished choice position", CHAT, build_request(n=3), build_choices_body("stop", None, "length"),
         "unexpected", reasons=("stop", "length"), unfinished_choices=(1,)),
    build_case("upstream network error", CHAT, build_request(), build_body_with_choice(native_finish_reason="network_error"), "failed"),
    build_case("Vertex integer reason", f"{VERTEX_PATH_PREFIX}/google/models/g:generateContent", {}, payloads.build_gemini_body(9),
         "malformed", reasons=("MALFORMED_FUNCTION_CALL",)),
    build_case("Gemini API integer reason", GEMINI, {}, payloads.build_gemini_body(9), "filtered", reasons=("SPII",)),
    build_case("Gemini integer block reason", GEMINI, {},
         {"promptFeedback": {"blockReason": 1, "safetyRatings": [{"category": 2, "blocked": True}]}}, "filtered", reasons=("SAFETY",)),
    build_case("Converse tool call under end_turn", CONVERSE, {},
         payloads.build_converse_body() | {"output": {"message": {"content": [{"toolUse": {"input": {}}}]}}}, "tool_call"),
    build_case("Ollama body that is not done", "/api/chat", build_request(stream=False), payloads.build_ollama_body(None), "interrupted"),
    build_case("SGLang", "/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 7}},
         {"text": "a", "meta_info": {"finish_reason": {"type": "length"}, "completion_tokens": 7}}, "truncated", cause="requested_cap"),
    build_case("Anthropic Text Completions", "/v1/complete", build_request(max_tokens_to_sample=7),
         {"type": "completion", "completion": "a", "stop_reason": "max_tokens"}, "truncated", cap=7, request_model="asked"),
    build_case("Databricks", "/serving-endpoints/e/invocations", {"max_tokens": 7}, payloads.build_chat_body("length"),
         "truncated", request_model="e"),
    build_case("watsonx.ai chat", "/ml/v1/text/chat", {"model_id": "granite", "max_tokens": 7}, payloads.build_chat_body("length"),
         "truncated", request_model="granite"),
    build_case("watsonx.ai generation", "/ml/v1/text/generation", {"model_id": "granite", "parameters": {"max_new_tokens": 7}},
         {"results": [{"generated_text": "a", "generated_token_count": 7, "stop_reason": "max_tokens"}]}, "truncated", cause="requested_cap"),
    build_case("DashScope", "/api/v1/services/aigc/text-generation/generation", build_request(parameters={"max_tokens": 7}),
         {"output": {"choices": [{"finish_reason": "length", "message": {"content": "a"}}]}, "usage": {"output_tokens": 7}},
         "truncated", cause="requested_cap"),
    build_case("llama.cpp infill", "/infill", {"n_predict": 7}, {"content": "a", "stop_type": "limit"}, "truncated", cap=7),
    build_case("llama.cpp native", "/completion", {"n_predict": 7, "stream": True},
         [payloads.encode_sse({"content": "a", "stop": False}), payloads.encode_sse({"stop": True, "stop_type": "limit", "tokens_predicted": 7})],
         "truncated", cap=7, output_tokens=7),
]

NOT_GENERATIONS = {
    "cache warm-up": (MESSAGES, build_request(0), payloads.build_anthropic_body("max_tokens", 0)),
    "Ollama load": ("/api/chat", build_request(), payloads.build_ollama_body("load")),
    "token count": ("/v1/messages/count_tokens", build_request(), {"input_tokens": 3}),
    "stored completion": (f"{CHAT}/c1", {"metadata": {}}, payloads.build_chat_body()),
    "survey": ("/forms/7/responses", {"answer": 3}, {"id": "9", "status": "completed"}),
    "support contact": ("/crm/interactions", {"note": "a"}, {"id": "9", "status": "completed", "agent": "a7"}),
    "text message": (MESSAGES, {"to": "1"}, {"id": "9", "error": "bad number"}),
    "application API": ("/api/chat", build_request(), {"model": "asked", "response": "Hi"}),
    "application stream": ("/api/chat", build_request(), [payloads.encode_sse({"content": "Hi"}), payloads.encode_sse({"done": True})]),
    "application text stream": ("/api/chat", build_request(), [b"data: word\n\n"] * 200),
    "application video": ("/generate", {"size": 3}, b"\0\0\0\x20ftypisom"),
    "application download": ("/generate", {"size": 3}, [b"%PDF" + bytes(2**20)] * 70),
    "application page": ("/generate", {"size": 3}, b"<html>"),
    "survey with a model field": ("/forms/7/responses", {"model": "Roadster"}, {"id": "9", "saved": True}),
    "survey that returns its model field": ("/forms/7/responses", {"model": "Roadster"}, {"model": "Roadster", "status": "completed"}),
    "contact with a model field": ("/crm/interactions", {"model": "Roadster"}, {"model": "Roadster", "status": "completed"}),
    "message with a model field": (MESSAGES, {"model": "Roadster"}, {"error": "bad number"}),
    "autocomplete": ("/search/completions", {"model": "Roadster"}, {"choices": [{"text": "Roadster S"}]}),
    "access token": ("/tokens/generate", {"scope": "a"}, {"token": {"id": 7, "value": "a"}}),
    "export job": ("/v1/generate", {"model": "Roadster"}, {"is_finished": True}),
    "application job": ("/api/generate", {"model": "Roadster"}, {"model": "Roadster", "done": True}),
    "embedding on invocations": ("/serving-endpoints/e/invocations", {"input": ["a"]}, {"object": "list", "data": []}),
    "embedding behind an ARN": ("/model/arn%3Aaws%2Fabc/invoke", {"inputText": "a"}, {"embedding": [0.1]}),
    "invoke path of another API": ("/functions/f/invoke", {}, payloads.build_anthropic_body()),
}
# fmt: on


@pytest.mark.parametrize(("path", "request_body", "response", "expected"), CASES)
def test_exchange_gives_expected_fields(telemetry, path, request_body, response, expected):
    replay_exchange(path, request_body, response)
    assert_fields(telemetry.get_only_generation(), **expected)
    assert telemetry.count_errors() == 0


@pytest.mark.parametrize("name", NOT_GENERATIONS)
def test_other_api_exchange_is_not_recorded(telemetry, name):
    assert replay_exchange(*NOT_GENERATIONS[name]) == []
    assert (telemetry.spans, telemetry.count_errors()) == ((), 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_truncation_gives_same_fields_in_every_dialect(telemetry, dialect, stream):
    replay_exchange(*build_truncated_exchange(dialect, stream))
    expected = {"cap": 64, "output_tokens": 64, "input_tokens": 10, "request_model": "asked", "masked": False}
    assert_fields(
        telemetry.get_only_generation(),
        outcome="truncated",
        cause="requested_cap",
        streamed=stream,
        **expected,
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_unfinished_stream_has_no_output_tokens(telemetry, dialect):
    path, request, chunks = build_truncated_exchange(dialect, True, repeat=5)
    [interrupted_generation], [abandoned_generation] = (
        replay_exchange(path, request, chunks[:4]),
        replay_exchange(path, request, chunks, close_after_chunks=4),
    )
    assert_fields(interrupted_generation, outcome="interrupted", output_tokens=None, cap=64)
    assert_fields(abandoned_generation, outcome="abandoned", output_tokens=None, cause=None)
    assert telemetry.sum_counter("stopreason.truncations") == 0


@pytest.mark.parametrize(
    "reformat",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"\n\n", b"\n"),
        lambda data: data.replace(b"data: ", b"data:"),
        lambda data: data.replace(b', "choices"', b',\ndata: "choices"'),
        lambda data: b"\xef\xbb\xbf\n" + data.replace(b"data:", b": ping\n\nid: 1\nretry: 5\ndata:"),
        lambda data: data.removesuffix(b"\n\n" + payloads.DONE),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 61, 10_000])
def test_sse_variant_is_parsed_at_any_chunk_size(telemetry, reformat, size):
    data = reformat(b"".join(payloads.build_chat_events("length", 9, repeat=3)))
    replay_exchange(CHAT, build_request(9), split_by_size(data, size))
    assert_fields(telemetry.get_only_generation(), outcome="truncated", output_tokens=9)
    assert telemetry.count_errors() == 0


def test_multi_member_gzip_is_decoded(telemetry):
    chunks = [gzip.compress(chunk) for chunk in payloads.build_chat_events("length", 9)]
    replay_exchange(CHAT, build_request(9), [b"".join(chunks)], headers={"Content-Encoding": "GZIP"})
    assert_fields(telemetry.get_only_generation(), outcome="truncated", output_tokens=9)


@pytest.mark.parametrize(
    ("sent_cap", "reasoning", "cause"),
    [
        (512, 500, "cap_mismatch"),
        (None, 0, "cap_mismatch"),
        (2048, 0, "below_cap"),
        (1024, 257, "reasoning_budget"),
    ],
)
def test_first_applicable_cause_is_reported(telemetry, sent_cap, reasoning, cause):
    with endpoint("summary", cap=1024):
        replay_exchange(CHAT, build_request(sent_cap), payloads.build_chat_body("length", 512, reasoning))
    assert_fields(telemetry.get_only_generation(), cause=cause, cap=sent_cap, configured_cap=1024)


@pytest.mark.parametrize(
    ("host", "path", "name"),
    [
        ("api.openai.com", CHAT, "openai"),
        ("team.openai.azure.com", CHAT, "azure.ai.openai"),
        ("proxy.test", "/openai/deployments/d/chat/completions", "azure.ai.openai"),
        ("api.groq.com", f"/openai{CHAT}", "groq"),
        ("bedrock-mantle.us-east-1.api.aws", CHAT, "aws.bedrock"),
        ("api.moonshot.ai", CHAT, "moonshot_ai"),
        ("us-south.ml.cloud.ibm.com", "/ml/v1/text/chat", "ibm.watsonx.ai"),
        ("notopenai.com:8443", CHAT, "notopenai.com"),
        ("[::1]:8000", CHAT, "::1"),
    ],
)
def test_provider_name_follows_host_and_path(telemetry, host, path, name):
    replay_exchange(path, build_request(), payloads.build_chat_body(), host=host)
    assert telemetry.get_only_generation().provider == name


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"not JSON",
        b"<!DOCTYPE html><html>\n\nSign in</html>",
        b"[1, 2]",
        b'{"choices": "many"}',
        b'{"choices": [{"finish_reason": 7}]}',
        b'{"choices": [{"message": {"content": "\xe2\x82',
        b'{"a": ' + b"[" * 100_000,
        b"data: nonsense\n\n",
        b"\x00\x00\x00\x01" * 9,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_invalid_body_counts_error_and_records_no_generation(telemetry, body):
    assert replay_exchange(CHAT, build_request(), body) == []
    assert (telemetry.count_errors(stage="response"), telemetry.outcome_spans) == (1, [])


@pytest.mark.parametrize(
    ("response", "output_tokens"),
    [
        (payloads.build_chat_body("length") | {"usage": []}, None),
        (
            payloads.build_chat_body("length")
            | {"model": 4, "usage": {"prompt_tokens": "?", "completion_tokens": 7}},
            7,
        ),
        (payloads.build_chat_body("length", text={"city": "Oslo"}), 7),
        (json.dumps(payloads.build_chat_body("length")).encode().replace(b"there", b"\xe2\x82"), 7),
        ([*FIRST_EVENTS, payloads.build_chat_chunk([], "length"), *payloads.build_chat_events()[3:]], 7),
        (
            [
                *[payloads.build_chat_chunk({}, usage=[])] * 200,
                payloads.build_chat_chunk([], "length").rstrip(),
            ],
            None,
        ),
    ],
)
def test_response_field_of_wrong_type_keeps_stop_reason(telemetry, response, output_tokens):
    replay_exchange(CHAT, build_request(7), response)
    assert_fields(telemetry.get_only_generation(), outcome="truncated", output_tokens=output_tokens)
    assert telemetry.count_errors(stage="response") == 1


@pytest.mark.parametrize(
    ("request_body", "cap", "cause"),
    [(build_request(7, n=""), 7, "requested_cap"), (build_request("many"), None, None)],
)
def test_request_field_of_wrong_type_keeps_other_fields(telemetry, request_body, cap, cause):
    replay_exchange(CHAT, request_body, payloads.build_chat_body("length"))
    assert_fields(telemetry.get_only_generation(), request_model="asked", cap=cap, cause=cause)
    assert telemetry.count_errors(stage="request") == 1


def test_plain_text_error_event_is_failed(telemetry):
    replay_exchange(CHAT, build_request(), [*FIRST_EVENTS, b"event: error\ndata: upstream timed out\n\n"])
    assert telemetry.get_only_generation().outcome == "failed"


def test_stream_ending_inside_character_is_interrupted(telemetry):
    replay_exchange(
        CHAT, build_request(), [*FIRST_EVENTS, b'data: {"choices": [{"delta": {"content": "\xe2\x82']
    )
    assert (telemetry.get_only_generation().outcome, telemetry.count_errors()) == ("interrupted", 1)


def test_guardrail_field_on_text_event_is_filtered(telemetry):
    documents = payloads.build_anthropic_documents("end_turn", 7, repeat=9)
    documents[8] = documents[8] | {"amazon-bedrock-guardrailAction": "INTERVENED"}
    [generation] = replay_exchange(
        INVOKE_STREAM, {"max_tokens": 64}, payloads.encode_invoke_frames(documents)
    )
    assert generation.outcome == "filtered"


@pytest.mark.parametrize(
    ("prompt", "outcome"), [(["a", "b"], "interrupted"), ([[1], [2]], "interrupted"), ([1, 2], "complete")]
)
def test_transport_error_with_unfinished_prompt_is_interrupted(telemetry, prompt, outcome):
    def generate_chunks():
        yield payloads.encode_sse({"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]})
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        replay_exchange("/v1/completions", build_request(64, prompt=prompt, stream=True), generate_chunks())
    assert telemetry.get_only_generation().outcome == outcome


@pytest.mark.parametrize("error", [{"code": "bio_policy"}, {"error": {"code": "bio_policy"}}])
def test_responses_policy_error_event_is_filtered(telemetry, error):
    [generation] = replay_exchange(
        RESPONSES,
        build_request(stream=True),
        [payloads.build_responses_events()[0], payloads.encode_sse({"type": "error", **error})],
    )
    assert_fields(generation, outcome="filtered", refusal_category="bio_policy")


def test_hosted_tool_output_leaves_approval_request_open(telemetry):
    output_items = [
        {"type": "mcp_approval_request", "id": "a"},
        {"type": "tool_search_output", "call_id": None},
    ]
    [generation] = replay_exchange(
        RESPONSES, build_request(), payloads.build_responses_body(items=output_items)
    )
    assert generation.outcome == "tool_call"
