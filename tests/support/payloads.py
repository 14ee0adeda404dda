"""Builds provider responses: `build_*_body` returns a document, `build_*_events` the chunks of a stream."""

import base64
import json
import struct
import zlib

TEXT = "Hello there"
DONE = b"data: [DONE]\n\n"


def encode_sse(document, name=None):
    name = name or document.get("type")
    return (f"event: {name}\n" if name else "").encode() + b"data: %s\n\n" % json.dumps(document).encode()


def encode_aws_frame(name, document, message_type="event"):
    header_values = {
        f":{message_type}-type": name,
        ":content-type": "application/json",
        ":message-type": message_type,
    }
    headers = b"".join(
        bytes([len(key)]) + key.encode() + b"\x07" + struct.pack(">H", len(value)) + value.encode()
        for key, value in header_values.items()
    )
    payload = json.dumps(document).encode()
    frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def encode_invoke_frames(documents):
    return [
        encode_aws_frame("chunk", {"bytes": base64.b64encode(json.dumps(document).encode()).decode()})
        for document in documents
    ]


def _build_chat_usage(output_tokens, reasoning_tokens):
    usage_details = (
        {}
        if reasoning_tokens is None
        else {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
    )
    return {
        "prompt_tokens": 10,
        "completion_tokens": output_tokens,
        "total_tokens": 10 + output_tokens,
        **usage_details,
    }


def build_chat_body(reason="stop", output_tokens=7, reasoning_tokens=None, text=TEXT, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text, **message},
        "finish_reason": reason,
    }
    envelope = {"id": "c1", "object": "chat.completion", "created": 1, "model": "served"}
    return {**envelope, "choices": [choice], "usage": _build_chat_usage(output_tokens, reasoning_tokens)}


def build_chat_chunk(delta=None, reason=None, index=0, **extra_fields):
    choices = [] if delta is None else [{"index": index, "delta": delta, "finish_reason": reason}]
    envelope = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "served"}
    return encode_sse({**envelope, "choices": choices, **extra_fields})


def build_chat_events(reason="stop", output_tokens=7, reasoning_tokens=None, text=TEXT, repeat=1):
    return [
        build_chat_chunk({"role": "assistant", "content": ""}),
        *[build_chat_chunk({"content": text})] * repeat,
        build_chat_chunk({}, reason),
        build_chat_chunk(usage=_build_chat_usage(output_tokens, reasoning_tokens)),
        DONE,
    ]


def build_responses_body(
    status="completed", output_tokens=7, reason=None, text=TEXT, items=None, **extra_fields
):
    content_part = {"type": "output_text", "text": text, "annotations": []}
    message = {
        "id": "m1",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [content_part],
    }
    usage = output_tokens and {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 10 + output_tokens,
    }
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "served",
        "status": status,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "incomplete_details": reason and {"reason": reason},
        "output": [message] if items is None else items,
        "usage": usage,
        **extra_fields,
    }


def build_responses_events(
    status="completed", output_tokens=7, reason=None, text=TEXT, repeat=1, **extra_fields
):
    location = {"item_id": "m1", "output_index": 0, "content_index": 0}
    output_item = {"id": "m1", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    content_part = {"type": "output_text", "text": "", "annotations": []}
    events = [
        {"type": "response.created", "response": build_responses_body("in_progress", None, items=[])},
        {"type": "response.output_item.added", "output_index": 0, "item": output_item},
        {"type": "response.content_part.added", **location, "part": content_part},
        *[{"type": "response.output_text.delta", **location, "delta": text, "logprobs": []}] * repeat,
        {
            "type": f"response.{status}",
            "response": build_responses_body(status, output_tokens, reason, text, **extra_fields),
        },
    ]
    return [
        encode_sse({**event, "sequence_number": sequence_number})
        for sequence_number, event in enumerate(events)
    ]


def build_anthropic_body(reason="end_turn", output_tokens=7, text=TEXT, **extra_fields):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "served",
        "stop_sequence": None,
        "content": [{"type": "text", "text": text}],
        "stop_reason": reason,
        "usage": {"input_tokens": 10, "output_tokens": output_tokens},
        **extra_fields,
    }


def build_anthropic_documents(
    reason="end_turn", output_tokens=7, text=TEXT, repeat=1, block_type="text", **delta
):
    return [
        {"type": "message_start", "message": build_anthropic_body(None, 1, content=[])},
        {"type": "content_block_start", "index": 0, "content_block": {"type": block_type, block_type: ""}},
        *[
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": f"{block_type}_delta", block_type: text},
            }
        ]
        * repeat,
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason, **delta},
            "usage": {"output_tokens": output_tokens},
        },
        {"type": "message_stop"},
    ]


def build_anthropic_events(*args, **kwargs):
    return [encode_sse(document) for document in build_anthropic_documents(*args, **kwargs)]


def build_gemini_body(reason="STOP", output_tokens=7, text=TEXT, **usage):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "index": 0}
    return {
        "candidates": [candidate | ({"finishReason": reason} if reason else {})],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": output_tokens, **usage},
        "modelVersion": "served",
        "responseId": "g1",
    }


def build_gemini_events(reason="STOP", output_tokens=7, text=TEXT, repeat=1):
    documents = [*[build_gemini_body(None, 1, text)] * repeat, build_gemini_body(reason, output_tokens, "")]
    return [encode_sse(document).replace(b"\n", b"\r\n") for document in documents]


def build_interactions_body(status="completed", output_tokens=7, text=TEXT, **usage):
    steps = [{"type": "model_output", "content": [{"type": "text", "text": text}]}]
    token_counts = {"total_input_tokens": 10, "total_output_tokens": output_tokens, **usage}
    return {"id": "i1", "model": "served", "status": status, "steps": steps, "usage": token_counts}


def build_interactions_events(status="completed", output_tokens=7, text=TEXT, repeat=1):
    events = [
        {"event_type": "interaction.created", "interaction": {"id": "i1", "status": "in_progress"}},
        *[{"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": text}}] * repeat,
        {
            "event_type": "interaction.completed",
            "interaction": build_interactions_body(status, output_tokens, text),
        },
    ]
    return [encode_sse(event, event["event_type"]) for event in events]


def build_converse_body(reason="end_turn", output_tokens=7, text=TEXT):
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": text}]}},
        "stopReason": reason,
        "usage": {"inputTokens": 10, "outputTokens": output_tokens, "totalTokens": 10 + output_tokens},
        "metrics": {"latencyMs": 1},
    }


def build_converse_events(reason="end_turn", output_tokens=7, text=TEXT, repeat=1):
    body = build_converse_body(reason, output_tokens)
    return [
        encode_aws_frame("messageStart", {"role": "assistant"}),
        *[encode_aws_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})] * repeat,
        encode_aws_frame("messageStop", {"stopReason": reason}),
        encode_aws_frame("metadata", {"usage": body["usage"], "metrics": body["metrics"]}),
    ]


def build_invoke_events(reason="end_turn", output_tokens=7, text=TEXT, repeat=1):
    documents = build_anthropic_documents(reason, output_tokens, text, repeat)
    documents[-1]["amazon-bedrock-invocationMetrics"] = {
        "inputTokenCount": 10,
        "outputTokenCount": output_tokens,
    }
    return encode_invoke_frames(documents)


def build_cohere_body(reason="COMPLETE", output_tokens=7, text=TEXT):
    message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
    usage = {"tokens": {"input_tokens": 10.0, "output_tokens": float(output_tokens)}}
    return {"id": "co1", "finish_reason": reason, "message": message, "usage": usage}


def build_cohere_events(reason="COMPLETE", output_tokens=7, text=TEXT, repeat=1):
    delta = {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": text}}}}
    final_delta = {"finish_reason": reason, "usage": build_cohere_body(reason, output_tokens)["usage"]}
    return [
        encode_sse({"id": "co1", "type": "message-start", "delta": {"message": {"role": "assistant"}}}),
        *[encode_sse(delta)] * repeat,
        encode_sse({"type": "message-end", "delta": final_delta}),
    ]


def build_ollama_body(reason="stop", output_tokens=7, text=TEXT, **message):
    final_fields = (
        {"done_reason": reason, "prompt_eval_count": 10, "eval_count": output_tokens} if reason else {}
    )
    content = {"role": "assistant", "content": text, **message}
    return {"model": "served", "message": content, "done": bool(reason), **final_fields}


def build_ollama_events(reason="stop", output_tokens=7, text=TEXT, repeat=1):
    documents = [*[build_ollama_body(None, text=text)] * repeat, build_ollama_body(reason, output_tokens, "")]
    return [json.dumps(document).encode() + b"\n" for document in documents]
