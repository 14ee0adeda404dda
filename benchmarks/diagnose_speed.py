"""Measures the CPU time and peak memory of `diagnose` on each source, against `json.loads`.

python benchmarks/diagnose_speed.py [--sources NAME,...] [--truncated RATIO] [--repeat N] [RECORD_COUNT...]

The floor is the time to read each line and check its JSON syntax without building a value, as a multiple of
`json.loads`. The parser column is the part of `diagnose` spent in the response parser that live traffic uses.
Times exclude interpreter startup and imports, and are the minimum over the repetitions.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from itertools import islice

import msgspec

from otel_stopreason import Cause, Generation, Outcome

OUTPUT_CAP = 4096
GATEWAY_LIMIT = 1000
OTLP_BATCH_SIZE = 512
SYLLABLES = [consonant + vowel for consonant in "bcdfghlmnprstv" for vowel in "aeiou"]
VOCABULARY_SIZE = 5000
MEASURE_SCRIPT = """
import contextlib, io, json, resource, sys, time
import msgspec
import otel_stopreason._cli.diagnose
from otel_stopreason._cli import main
from otel_stopreason._protocol.classify import parse_response

path, repeat_count, is_json = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
response_keys = sys.argv[4:]
check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
loads_seconds, floor_seconds, parser_seconds, diagnose_seconds = [], [], [], []
for _ in range(repeat_count):
    start = time.process_time()
    with open(path) as lines:
        for line in lines if is_json else ():
            json.loads(line)
    loads_seconds.append(time.process_time() - start)
    start = time.process_time()
    with open(path, "rb", buffering=1 << 18) as lines:
        for line in lines if is_json else ():
            check_syntax(line)
    floor_seconds.append(time.process_time() - start)
    parser_seconds.append(0)
    with open(path, "rb") as lines:
        while response_keys and (bodies := list(map(msgspec.json.decode, lines.readlines(1 << 16)))):
            for key in filter(None, response_keys):
                bodies = [body[key] for body in bodies]
            start = time.process_time()
            for body in bodies:
                parse_response(body, None)
            parser_seconds[-1] += time.process_time() - start
    output = io.TextIOWrapper(io.BytesIO())
    start = time.process_time()
    with contextlib.redirect_stdout(output):
        main(["diagnose", path, "--json"])
    diagnose_seconds.append(time.process_time() - start)
total = json.loads(output.detach().getvalue())["total"]
peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(*map(min, (loads_seconds, floor_seconds, parser_seconds, diagnose_seconds)), peak_kib, total)
"""


def generate_text(rng, word_count):
    """Return pseudo-words with a Zipf distribution, as in natural language."""
    vocabulary = ["".join(rng.choices(SYLLABLES, k=rng.randint(1, 3))) for _ in range(VOCABULARY_SIZE)]
    weights = [1 / rank for rank in range(1, VOCABULARY_SIZE + 1)]
    return " ".join(rng.choices(vocabulary, weights, k=word_count))


def generate_calls(call_count, truncated_ratio):
    """Yield (generation, time, text) in eight groups. A gateway limit causes half of the truncations."""
    rng, start_time = random.Random(0), datetime(2027, 1, 1, tzinfo=timezone.utc)
    corpus = generate_text(rng, 50_000)
    for index in range(call_count):
        is_truncated, is_gateway = rng.random() < truncated_ratio, rng.random() < 0.5
        natural_length = 1 + round(rng.lognormvariate(5.5, 0.7)) % (OUTPUT_CAP - 1)
        output_tokens = (GATEWAY_LIMIT if is_gateway else OUTPUT_CAP) if is_truncated else natural_length
        response_id = f"chatcmpl-{rng.getrandbits(96):x}"
        generation = Generation(
            Outcome.TRUNCATED if is_truncated else Outcome.COMPLETE,
            (Cause.BELOW_CAP if is_gateway else Cause.REQUESTED_CAP) if is_truncated else None,
            reasons=("length" if is_truncated else "stop",),
            provider="openai",
            request_model="writer",
            response_model=f"writer-{rng.randrange(2)}",
            cap=OUTPUT_CAP,
            input_tokens=round(rng.lognormvariate(7.5, 1)),
            output_tokens=output_tokens,
            streamed=False,
            endpoint=f"/api/task{rng.randrange(4)}",
            response_id=response_id,
            trace_id=f"{rng.getrandbits(128):032x}",
            call_site="app/summaries.py:41 in summarize" if is_truncated else None,
            libraries=("openai", "httpx") if is_truncated else None,
            cap_known=True,
            generation_id=response_id if is_truncated else None,
        )
        offset = rng.randrange(len(corpus) - 4 * OUTPUT_CAP)
        yield (
            generation,
            start_time + timedelta(seconds=index / 7),
            corpus[offset : offset + 4 * output_tokens],
        )


def build_journal_record(generation, time, _text):
    return {"v": 1, "time": time.isoformat(), **msgspec.to_builtins(generation)}


def build_csv_record(generation, time, _text):
    field_names = ("endpoint", "response_model", "cap", "input_tokens", "output_tokens", "response_id")
    fields = {name: getattr(generation, name) for name in field_names}
    return {"time": time.isoformat(), "finish_reason": generation.reasons[0], **fields}


def build_chat_response(generation, time, text):
    message = {"role": "assistant", "content": text, "refusal": None}
    return {
        "id": generation.response_id,
        "object": "chat.completion",
        "created": int(time.timestamp()),
        "model": generation.response_model,
        "choices": [
            {"index": 0, "message": message, "logprobs": None, "finish_reason": generation.reasons[0]}
        ],
        "usage": {
            "prompt_tokens": generation.input_tokens,
            "completion_tokens": generation.output_tokens,
            "total_tokens": generation.input_tokens + generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
    }


def build_anthropic_response(generation, text):
    return {
        "id": generation.response_id,
        "type": "message",
        "role": "assistant",
        "model": generation.response_model,
        "content": [{"type": "text", "text": text}],
        "stop_reason": "max_tokens" if generation.cause else "end_turn",
        "usage": {"input_tokens": generation.input_tokens, "output_tokens": generation.output_tokens},
    }


def build_request(text):
    return {"max_tokens": OUTPUT_CAP, "messages": [{"role": "user", "content": text[::-1]}]}


def build_attributes(generation, include_stopreason=True):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": generation.provider,
        "gen_ai.request.model": generation.request_model,
        "gen_ai.request.max_tokens": generation.cap,
        "gen_ai.response.model": generation.response_model,
        "gen_ai.response.id": generation.response_id,
        "gen_ai.response.finish_reasons": list(generation.reasons),
        "gen_ai.usage.input_tokens": generation.input_tokens,
        "gen_ai.usage.output_tokens": generation.output_tokens,
        "server.address": "llm.test",
        "server.port": 443,
    }
    for name in (
        ("outcome", "cause", "masked", "endpoint", "cap_known", "generation_id") if include_stopreason else ()
    ):
        if (value := getattr(generation, name)) is not None:
            attributes[f"stopreason.{name}"] = value
    return attributes


def encode_any_value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_any_value, value))}}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def build_otlp_record(generation, time, _text):
    unix_nanoseconds = str(int(time.timestamp() * 1e9))
    attributes = build_attributes(generation)
    span = {
        "traceId": generation.trace_id,
        "spanId": generation.trace_id[:16],
        "parentSpanId": generation.trace_id[16:],
        "name": "chat writer",
        "kind": 3,
        "startTimeUnixNano": unix_nanoseconds,
        "endTimeUnixNano": unix_nanoseconds,
        "attributes": [{"key": name, "value": encode_any_value(value)} for name, value in attributes.items()],
        "status": {},
    }
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    return {
        "resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "x"}, "spans": [span]}]}]
    }


def build_jaeger_record(generation, time, _text):
    tags = [
        {"key": name, "type": "string", "value": json.dumps(value) if isinstance(value, list) else value}
        for name, value in build_attributes(generation, include_stopreason=False).items()
    ]
    trace_id = generation.trace_id
    span = {
        "traceID": trace_id,
        "spanID": trace_id[:16],
        "operationName": "chat writer",
        "references": [{"refType": "CHILD_OF", "traceID": trace_id, "spanID": trace_id[16:]}],
        "startTime": int(time.timestamp() * 1e6),
        "duration": 900,
        "tags": tags,
    }
    return {"traceID": trace_id, "spans": [span], "processes": {"p1": {"serviceName": "shop"}}}


def build_langfuse_record(generation, time, text):
    return {
        "id": generation.trace_id[:16],
        "traceId": generation.trace_id,
        "type": "GENERATION",
        "name": generation.endpoint,
        "startTime": time.isoformat(),
        "model": generation.response_model,
        "modelParameters": {"maxTokens": OUTPUT_CAP, "finishReason": generation.reasons[0]},
        "usageDetails": {"input": generation.input_tokens, "output": generation.output_tokens},
        "input": build_request(text)["messages"],
        "output": text,
    }


def build_litellm_record(generation, time, text):
    return {
        "call_type": "acompletion",
        "startTime": time.timestamp(),
        "model": generation.request_model,
        "custom_llm_provider": generation.provider,
        "messages": build_request(text)["messages"],
        "model_parameters": {"max_tokens": OUTPUT_CAP},
        "response": build_chat_response(generation, time, text),
    }


def build_bedrock_record(generation, time, text):
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": time.isoformat(),
        "modelId": generation.request_model,
        "input": {"inputBodyJson": build_request(text)},
        "output": {"outputBodyJson": build_anthropic_response(generation, text)},
    }


def build_inspect_record(generation, time, text):
    output = {
        "model": generation.response_model,
        "choices": [{"message": {"content": text}, "stop_reason": generation.reasons[0]}],
        "usage": {"input_tokens": generation.input_tokens, "output_tokens": generation.output_tokens},
    }
    event = {
        "event": "model",
        "timestamp": time.isoformat(),
        "config": {"max_tokens": OUTPUT_CAP},
        "output": output,
    }
    sample = {"messages": build_request(text)["messages"], "output": output, "events": [event]}
    return {"eval": {"task": generation.endpoint}, "plan": {}, "samples": [sample]}


def build_transcript_record(generation, time, text):
    message = build_anthropic_response(generation, text)
    return {
        "type": "assistant",
        "uuid": generation.trace_id,
        "timestamp": time.isoformat(),
        "message": message,
    }


RECORD_BUILDERS = {
    "journal": build_journal_record,
    "csv": build_csv_record,
    "otlp": build_otlp_record,
    "otlp-batch": build_otlp_record,
    "jaeger": build_jaeger_record,
    "responses": build_chat_response,
    "langfuse": build_langfuse_record,
    "litellm": build_litellm_record,
    "bedrock": build_bedrock_record,
    "inspect": build_inspect_record,
    "transcript": build_transcript_record,
}
RESPONSE_KEYS = {
    "responses": [""],
    "litellm": ["response"],
    "bedrock": ["output", "outputBodyJson"],
    "transcript": ["message"],
}
"""The path of the response body in a record. The empty key is the record itself."""


def merge_otlp_records(records):
    """Yield one record per `OTLP_BATCH_SIZE` spans, as a collector's file exporter writes them."""
    while batch := list(islice(records, OTLP_BATCH_SIZE)):
        span_lists = [record["resourceSpans"][0]["scopeSpans"][0]["spans"] for record in batch]
        span_lists[0][:] = [spans[0] for spans in span_lists]
        yield batch[0]


def write_source(file, source, calls):
    records = (RECORD_BUILDERS[source](*call) for call in calls)
    for index, record in enumerate(merge_otlp_records(records) if source == "otlp-batch" else records):
        if source == "csv":
            csv.writer(file).writerows([record.values()] if index else [record, record.values()])
        else:
            file.write(msgspec.json.encode(record).decode() + "\n")
    file.flush()


def measure_source(source, record_count, arguments):
    """Return microseconds per record of `json.loads`, the floor, the parser and `diagnose`, and peak MiB."""
    with tempfile.NamedTemporaryFile("w", newline="") as file:
        write_source(file, source, generate_calls(record_count, arguments.truncated))
        command = [
            sys.executable,
            "-c",
            MEASURE_SCRIPT,
            file.name,
            str(arguments.repeat),
            str(source != "csv"),
            *RESPONSE_KEYS.get(source, ()),
        ]
        *durations, peak_kib, parsed_count = map(float, subprocess.check_output(command).split())
    assert parsed_count == record_count
    return *(seconds * 1e6 / record_count for seconds in durations), peak_kib / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record_counts", nargs="*", type=int, default=[20_000, 200_000])
    parser.add_argument("--sources", default=",".join(RECORD_BUILDERS))
    parser.add_argument("--truncated", type=float, default=0.04)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    print("source        records  loads us  diagnose us  parser us  / json.loads  floor  / journal  peak MiB")
    for record_count in arguments.record_counts:
        journal_cost = None
        for source in dict.fromkeys(["journal", *arguments.sources.split(",")]):
            loads_cost, floor_cost, parser_cost, diagnose_cost, peak_memory = measure_source(
                source, record_count, arguments
            )
            journal_cost = journal_cost or diagnose_cost
            loads_columns = (
                ("-", "-", "-")
                if source == "csv"
                else (
                    f"{loads_cost:.1f}",
                    f"{diagnose_cost / loads_cost:.2f}",
                    f"{floor_cost / loads_cost:.2f}",
                )
            )
            print(
                f"{source:10} {record_count:10,} {loads_columns[0]:>9} {diagnose_cost:12.1f} "
                f"{parser_cost:10.1f} {loads_columns[1]:>13} "
                f"{loads_columns[2]:>6} {diagnose_cost / journal_cost:10.2f} {peak_memory:9.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
