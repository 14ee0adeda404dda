"""Records and archives in the formats of Langfuse, LiteLLM, Bedrock, Inspect and Claude Code."""

import csv
import io
import json
import re
import zipfile

from tests.support import payloads

TIME = "2027-01-05T12:00:00Z"
CHAT_BODY = payloads.build_chat_body("length", 64)
ANTHROPIC_BODY = payloads.build_anthropic_body("max_tokens", 64)
ANTHROPIC_REQUEST = {"max_tokens": 64, "messages": [{"role": "user", "content": "Hi"}]}
OBSERVATION = {
    "id": "2",
    "traceId": "1",
    "type": "GENERATION",
    "name": "summary",
    "startTime": TIME,
    "model": "m",
    "modelParameters": {"max_tokens": "64", "finishReason": "length"},
    "usageDetails": {
        "input": 5,
        "input_cached_tokens": 4,
        "output": 60,
        "output_reasoning_tokens": 4,
        "total": 73,
    },
    "output": "Text",
}
OBSERVATION_OF_SPAN = OBSERVATION | {"id": "3", "type": "SPAN", "output": CHAT_BODY}
OBSERVATION_WITHOUT_REASON = OBSERVATION | {"modelParameters": {"maxTokens": 64}}
INVOCATION_LOG = {
    "schemaType": "ModelInvocationLog",
    "timestamp": TIME,
    "modelId": "m",
    "input": {"inputBodyJson": ANTHROPIC_REQUEST},
    "output": {"outputBodyJson": ANTHROPIC_BODY},
}
ANTHROPIC_EVENTS = re.findall(rb"\{.*\}", b"".join(payloads.build_anthropic_events("max_tokens", 64)))
LITELLM_LOG = {"call_type": "acompletion", "startTime": 1799150400.0, "model": "m", "response": CHAT_BODY}


def build_inspect_output(reason, output_tokens):
    usage = {"input_tokens": 5, "input_tokens_cache_read": 4, "output_tokens": output_tokens}
    return {
        "model": "m",
        "choices": [{"message": {"content": "Text"}, "stop_reason": reason}],
        "usage": usage,
    }


def build_model_event(reason, output_tokens, **fields):
    output = build_inspect_output(reason, output_tokens)
    return {"event": "model", "timestamp": TIME, "config": {}, "output": output, **fields}


INSPECT_HEADER = {"eval": {"task": "summary"}, "plan": {"config": {"max_tokens": 64}}}
INSPECT_SAMPLE = {
    "output": build_inspect_output("max_tokens", 64),
    "events": [
        {"event": "tool"},
        build_model_event("stop", 0, error="HTTP 500"),
        build_model_event("stop", 7, cache="read"),
        build_model_event("max_tokens", 64, config={"max_tokens": 64}),
        build_model_event("stop", 200),
    ],
}


def format_csv(record):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(text := io.StringIO()).writerows([record, cells])
    return text.getvalue()


def build_archive(members, module=zipfile, compression=zipfile.ZIP_DEFLATED):
    with module.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, value in members.items():
            archive.writestr(name, json.dumps(value))
    return file.getvalue()


EXPORTS = {
    "Langfuse trace": {"trace": {"name": "summary"}, "observations": [OBSERVATION_OF_SPAN, OBSERVATION]},
    "Langfuse API trace": {"name": "summary", "observations": [OBSERVATION | {"name": "chat"}]},
    "Langfuse observations": {"data": [OBSERVATION_OF_SPAN, OBSERVATION], "meta": {}},
    "Langfuse CSV": format_csv(OBSERVATION),
    "Langfuse response": OBSERVATION_WITHOUT_REASON | {"output": json.dumps(CHAT_BODY)},
    "Langfuse attributes": OBSERVATION_WITHOUT_REASON
    | {"metadata": json.dumps({"attributes": {"gen_ai.response.finish_reasons": '["length"]'}})},
    "LiteLLM payload": LITELLM_LOG | {"model_parameters": {"max_tokens": 64}},
    "LiteLLM spend log CSV": format_csv(LITELLM_LOG | {"proxy_server_request": ANTHROPIC_REQUEST}),
    "Bedrock invocation": INVOCATION_LOG,
    "Bedrock stream": INVOCATION_LOG
    | {"output": {"outputBodyJson": list(map(json.loads, ANTHROPIC_EVENTS))}},
    "CloudWatch subscription": {"logEvents": [{"message": json.dumps(INVOCATION_LOG)}]},
    "CloudWatch query": {"events": [{"message": json.dumps(INVOCATION_LOG)}], "searchedLogStreams": []},
}


def build_transcript_line(message_id, reason, output_tokens, block=None, model="m"):
    message = {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [block or {"type": "text", "text": "Text"}],
        "stop_reason": reason,
        "usage": {"input_tokens": 9, "output_tokens": output_tokens},
    }
    return {"type": "assistant", "uuid": "u", "timestamp": TIME, "message": message}
