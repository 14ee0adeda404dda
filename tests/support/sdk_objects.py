"""Returns the objects that real SDKs create from a response of the loopback provider."""

import json
from functools import cache
from importlib.util import find_spec

from tests.support import payloads
from tests.support.external import skip_or_fail
from tests.support.provider import json_response

MESSAGES = [{"role": "user", "content": "Hi"}]
REQUEST_ARGUMENTS = {"model": "asked", "messages": MESSAGES}


@cache
def create_client(sdk, url):
    if sdk in ("openai", "anthropic", "groq"):
        return __import__(sdk).Client(base_url=url, api_key="dummy", max_retries=0)
    if sdk == "genai":
        from google import genai

        return genai.Client(api_key="dummy", vertexai=False, http_options={"base_url": url})
    if sdk == "boto3":
        credentials = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        return __import__(sdk).client("bedrock-runtime", "us-east-1", endpoint_url=url, **credentials)
    if sdk == "mistralai":
        from mistralai.client import Mistral

        return Mistral(api_key="dummy", server_url=url)
    if sdk == "ollama":
        return __import__(sdk).Client(url)
    cohere = __import__("cohere")
    return (cohere.ClientV2 if sdk == "cohere" else cohere.Client)("dummy", base_url=url)


def _build_legacy_body(reason, output_tokens=7, text=payloads.TEXT):
    choice = {"index": 0, "text": text, "finish_reason": reason}
    return payloads.build_chat_body(reason, output_tokens) | {
        "object": "text_completion",
        "choices": [choice],
    }


def _build_cohere_v1_body(reason, output_tokens=7, text=payloads.TEXT):
    return {
        "text": text,
        "finish_reason": reason,
        "meta": payloads.build_cohere_body(reason, output_tokens)["usage"],
    }


def _build_generate_body(reason, output_tokens=7, text=payloads.TEXT):
    body = payloads.build_ollama_body(reason, output_tokens)
    return {name: value for name, value in body.items() if name != "message"} | {"response": text}


_CHAT_RESPONSE_SPEC = (payloads.build_chat_body, "stop", "length")
_ANTHROPIC_RESPONSE_SPEC = (payloads.build_anthropic_body, "end_turn", "max_tokens")
# name: (SDK, call, body builder, normal stop reason, truncation reason)
CALLS = {
    "openai chat": (
        "openai",
        lambda client: client.chat.completions.create(**REQUEST_ARGUMENTS),
        *_CHAT_RESPONSE_SPEC,
    ),
    "openai legacy": (
        "openai",
        lambda client: client.completions.create(model="asked", prompt="Hi"),
        _build_legacy_body,
        "stop",
        "length",
    ),
    "openai responses": (
        "openai",
        lambda client: client.responses.create(model="asked", input="Hi"),
        payloads.build_responses_body,
        "completed",
        "incomplete",
    ),
    "anthropic": (
        "anthropic",
        lambda client: client.messages.create(max_tokens=64, **REQUEST_ARGUMENTS),
        *_ANTHROPIC_RESPONSE_SPEC,
    ),
    "anthropic beta": (
        "anthropic",
        lambda client: client.beta.messages.create(max_tokens=64, **REQUEST_ARGUMENTS),
        *_ANTHROPIC_RESPONSE_SPEC,
    ),
    "gemini": (
        "genai",
        lambda client: client.models.generate_content(model="asked", contents="Hi"),
        payloads.build_gemini_body,
        "STOP",
        "MAX_TOKENS",
    ),
    "interactions": (
        "genai",
        lambda client: client.interactions.create(model="asked", input="Hi"),
        payloads.build_interactions_body,
        "completed",
        "incomplete",
    ),
    "converse": (
        "boto3",
        lambda client: client.converse(modelId="asked", messages=[]),
        payloads.build_converse_body,
        "end_turn",
        "max_tokens",
    ),
    "invoke": (
        "boto3",
        lambda client: client.invoke_model(modelId="asked", body="{}")["body"].read(),
        *_ANTHROPIC_RESPONSE_SPEC,
    ),
    "cohere": (
        "cohere",
        lambda client: client.chat(**REQUEST_ARGUMENTS),
        payloads.build_cohere_body,
        "COMPLETE",
        "MAX_TOKENS",
    ),
    "cohere v1": (
        "cohere v1",
        lambda client: client.chat(message="Hi"),
        _build_cohere_v1_body,
        "COMPLETE",
        "MAX_TOKENS",
    ),
    "mistralai": (
        "mistralai",
        lambda client: client.chat.complete(**REQUEST_ARGUMENTS),
        *_CHAT_RESPONSE_SPEC,
    ),
    "groq": (
        "groq",
        lambda client: client.chat.completions.create(**REQUEST_ARGUMENTS),
        *_CHAT_RESPONSE_SPEC,
    ),
    "ollama chat": (
        "ollama",
        lambda client: client.chat(**REQUEST_ARGUMENTS),
        payloads.build_ollama_body,
        "stop",
        "length",
    ),
    "ollama generate": (
        "ollama",
        lambda client: client.generate("asked", "Hi"),
        _build_generate_body,
        "stop",
        "length",
    ),
}


def get_sdk_response(name, provider, body):
    sdk, call, *_ = CALLS[name]
    module_name = "google.genai" if sdk == "genai" else sdk.split()[0]
    if not (find_spec(module_name.partition(".")[0]) and find_spec(module_name)):
        skip_or_fail(module_name)
    provider.set_responses(json_response(body))
    return call(create_client(sdk, provider.url))


def get_response_forms(name, provider, body):
    """Return `body` as an SDK object and in each serialized form that an application may have."""
    response = get_sdk_response(name, provider, body)
    response_forms = [response, body, json.dumps(body), json.dumps(body).encode()]
    if hasattr(response, "model_dump"):
        response_forms += [
            response.model_dump(warnings=False),
            response.model_dump_json(exclude_none=True, warnings=False),
        ]
    return response_forms
