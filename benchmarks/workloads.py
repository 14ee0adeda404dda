"""Calls through the openai and anthropic SDKs to an in-memory transport, with varied, seeded text."""

import json
import random
from itertools import cycle
from typing import NamedTuple

import anthropic
import httpx2
import openai

CYCLE_LENGTH = 25
"""The number of different exchanges per workload. One truncation per cycle is a ratio of 4%."""
_SYLLABLES = [consonant + vowel for consonant in "bcdfghlmnprstv" for vowel in "aeiou"]
# Large recorded requests have about one bracket per 2 KB.
_PUNCTUATION_WEIGHTS = dict.fromkeys([",", ".", ".\n\n", ' "', "'s", " \u2013", "\u00e9"], 7) | {" [1]": 1}


class Workload(NamedTuple):
    """The size of each request and response, and the number of truncated responses per cycle."""

    message_count: int = 1
    message_tokens: int = 12
    output_tokens: int = 60
    is_streamed: bool = False
    truncated_count: int = 1
    batch_size: int = CYCLE_LENGTH
    """The number of consecutive calls of one variant. Short batches make paired times see the same load."""
    cycle_count: int = 100


WORKLOADS = {
    "Small call": Workload(),
    "200 KB request": Workload(message_count=100, message_tokens=420, batch_size=5, cycle_count=24),
    "500-event stream": Workload(output_tokens=500, is_streamed=True, batch_size=1, cycle_count=8),
    "Small call, all truncated": Workload(truncated_count=CYCLE_LENGTH, cycle_count=40),
}


def generate_tokens(rng, token_count):
    """Return pseudo-words and punctuation, including characters that JSON must escape."""
    return [
        rng.choices(list(_PUNCTUATION_WEIGHTS), _PUNCTUATION_WEIGHTS.values())[0]
        if rng.random() < 0.12
        else " " + "".join(rng.choices(_SYLLABLES, k=rng.randint(1, 3)))
        for _ in range(token_count)
    ]


def encode_json(document):
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def build_openai_chunks(rng, tokens, is_truncated, is_streamed):
    envelope = {"id": f"chatcmpl-{rng.getrandbits(116):029x}", "created": 1, "model": "test-model"}
    usage = {"prompt_tokens": 10, "completion_tokens": len(tokens), "total_tokens": 10 + len(tokens)}
    usage["completion_tokens_details"] = {"reasoning_tokens": 0}
    reason = "length" if is_truncated else "stop"
    if not is_streamed:
        message = {"role": "assistant", "content": "".join(tokens)}
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        return [encode_json(envelope | {"object": "chat.completion", "choices": choices, "usage": usage})]

    def encode_event(delta, reason=None, usage=None):
        choices = [] if usage else [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]
        event = envelope | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return b"data: %s\n\n" % encode_json(event | {"obfuscation": "x" * rng.randrange(13)})

    return [
        encode_event({"role": "assistant", "content": ""}),
        *(encode_event({"content": token}) for token in tokens),
        *(encode_event({}, reason), encode_event({}, usage=usage), b"data: [DONE]\n\n"),
    ]


def build_anthropic_chunks(rng, tokens, is_truncated, is_streamed):
    message = {"id": f"msg_{rng.getrandbits(96):024x}", "type": "message", "role": "assistant"}
    message |= {"model": "test-model", "usage": {"input_tokens": 10, "output_tokens": len(tokens)}}
    reason = {"stop_reason": "max_tokens" if is_truncated else "end_turn", "stop_sequence": None}
    if not is_streamed:
        return [encode_json(message | {"content": [{"type": "text", "text": "".join(tokens)}]} | reason)]

    def encode_event(name, **fields):
        unclosed_json = encode_json({"type": name, **fields})[:-1]
        padding = b" " * rng.randrange(16)  # As in recorded streams
        return b"event: %s\ndata: %s%s}\n\n" % (name.encode(), unclosed_json, padding)

    deltas = [{"type": "text_delta", "text": token} for token in tokens]
    return [
        encode_event("message_start", message=message | {"content": [], "stop_reason": None}),
        encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(encode_event("content_block_delta", index=0, delta=delta) for delta in deltas),
        encode_event("content_block_stop", index=0),
        encode_event("message_delta", delta=reason, usage={"output_tokens": len(tokens)}),
        encode_event("message_stop"),
    ]


def build_call(sdk, workload, builtin_spans=False):
    """Return a function that makes the workload's next call, and reads the entire response."""
    rng, requests, responses = random.Random(0), [], []
    build_chunks = build_openai_chunks if sdk == "openai" else build_anthropic_chunks
    for index in range(CYCLE_LENGTH):
        is_truncated = index >= CYCLE_LENGTH - workload.truncated_count
        cap = workload.output_tokens + 4
        tokens = generate_tokens(rng, cap if is_truncated else cap - rng.randint(1, 8))
        responses.append(build_chunks(rng, tokens, is_truncated, workload.is_streamed))
        messages = [
            {
                "role": "user" if remaining_count % 2 else "assistant",
                "content": "".join(generate_tokens(rng, workload.message_tokens)),
            }
            for remaining_count in range(workload.message_count, 0, -1)
        ]
        requests.append({"model": "test-model", "max_tokens": cap, "messages": messages})

    headers = {"content-type": "text/event-stream" if workload.is_streamed else "application/json"}
    request_cycle, response_cycle = cycle(requests), cycle(responses)
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=iter(next(response_cycle)))
    )
    client_options = {"api_key": "dummy", "http_client": httpx2.Client(transport=transport)}
    if sdk == "openai":
        sdk_resource = openai.OpenAI(**client_options).chat.completions
    else:
        sdk_resource = anthropic.Anthropic(
            **client_options, open_telemetry=None if builtin_spans else False
        ).messages

    def send_request():
        if workload.is_streamed:
            for _ in sdk_resource.create(**next(request_cycle), stream=True):
                pass
        else:
            sdk_resource.create(**next(request_cycle))

    return send_request
