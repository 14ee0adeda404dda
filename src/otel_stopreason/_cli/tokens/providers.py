"""Defines each provider's token counting requests, and parses `--provider` values.

No error message quotes a `--provider` value, because it may contain an API key that was pasted by mistake.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from otel_stopreason._errors import InputError

PROVIDER_SYNTAX = "NAME:MODEL[,url=URL][,key=VARIABLE]"

_BEDROCK_PROFILE_PREFIX = re.compile(r"^(?:arn:.*:inference-profile/)?(?:[a-z]{2}(?:-gov)?|apac|global)\.")


class CountingMethod(NamedTuple):
    """One type of request whose response contains the token count of a text."""

    path: str
    """Appended to the base URL. A leading `..` removes the `/v1` suffix of the base URL."""
    build_body: Callable[[str, str, int], dict[str, Any]]
    """Builds the request body from the model, the text and the output cap."""
    count_field: str | None = None
    """The response field with the count or the token list. None for a generation, which reports usage."""

    @property
    def is_paid(self) -> bool:
        """Whether the request is a generation, which the provider bills."""
        return self.count_field is None


class Provider(NamedTuple):
    """A provider's API. The URL and the environment variables are those of its own SDK."""

    url: str
    url_variable: str | None
    key_variables: tuple[str, ...]
    methods: tuple[CountingMethod, ...]
    """The first method that the server accepts is used."""
    key_header: str = "authorization"
    headers: tuple[tuple[str, str], ...] = ()


def _build_chat_body(model: str, text: str, **fields: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def _build_gemini_body(text: str, **fields: Any) -> dict[str, Any]:
    return {"contents": [{"role": "user", "parts": [{"text": text}]}], **fields}


def _build_converse_body(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": [{"text": text}]}], **fields}


def _define_chat_method(path: str, cap_field: str = "max_tokens") -> CountingMethod:
    return CountingMethod(path, lambda model, text, cap: _build_chat_body(model, text, **{cap_field: cap}))


_OPENAI_METHODS = (
    CountingMethod(
        "/responses/input_tokens", lambda model, text, _: {"model": model, "input": text}, "input_tokens"
    ),
    # llama.cpp reads `content`, and vLLM reads `prompt`.
    CountingMethod(
        "../tokenize", lambda model, text, _: {"model": model, "content": text, "prompt": text}, "tokens"
    ),
    # `max_tokens` comes first: a server that ignores `max_completion_tokens` generates a full response.
    _define_chat_method("/chat/completions"),
    _define_chat_method("/chat/completions", "max_completion_tokens"),
)
_ANTHROPIC_METHODS = (
    CountingMethod(
        "/v1/messages/count_tokens", lambda model, text, _: _build_chat_body(model, text), "input_tokens"
    ),
    _define_chat_method("/v1/messages"),
)
_GEMINI_METHODS = (
    CountingMethod(
        "/v1beta/models/{model}:countTokens", lambda _model, text, _: _build_gemini_body(text), "totalTokens"
    ),
    CountingMethod(
        "/v1beta/models/{model}:generateContent",
        lambda _, text, cap: _build_gemini_body(text, generationConfig={"maxOutputTokens": cap}),
    ),
)
_BEDROCK_METHODS = (
    # CountTokens rejects inference profile ids such as `us.anthropic...`, which Converse may require.
    CountingMethod(
        "/model/{foundation_model}/count-tokens",
        lambda _model, text, _: {"input": {"converse": _build_converse_body(text)}},
        "inputTokens",
    ),
    CountingMethod(
        "/model/{model}/converse",
        lambda _, text, cap: _build_converse_body(text, inferenceConfig={"maxTokens": cap}),
    ),
)
_COHERE_METHODS = (
    CountingMethod("/v1/tokenize", lambda model, text, _: {"model": model, "text": text}, "tokens"),
    _define_chat_method("/v2/chat"),
)
_OLLAMA_METHOD = CountingMethod(
    "/api/chat",
    lambda model, text, cap: _build_chat_body(model, text, stream=False, options={"num_predict": cap}),
)

PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), _OPENAI_METHODS),
    "anthropic": Provider(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY",),
        _ANTHROPIC_METHODS,
        "x-api-key",
        (("anthropic-version", "2023-06-01"),),
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        _GEMINI_METHODS,
        "x-goog-api-key",
    ),
    "bedrock": Provider(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        _BEDROCK_METHODS,
    ),
    "cohere": Provider(
        "https://api.cohere.com", "CO_API_URL", ("CO_API_KEY", "COHERE_API_KEY"), _COHERE_METHODS
    ),
    "mistral": Provider(
        "https://api.mistral.ai", None, ("MISTRAL_API_KEY",), (_define_chat_method("/v1/chat/completions"),)
    ),
    "groq": Provider(
        "https://api.groq.com",
        "GROQ_BASE_URL",
        ("GROQ_API_KEY",),
        (_define_chat_method("/openai/v1/chat/completions", "max_completion_tokens"),),
    ),
    "ollama": Provider("http://127.0.0.1:11434", "OLLAMA_HOST", ("OLLAMA_API_KEY",), (_OLLAMA_METHOD,)),
}


@dataclass(frozen=True)
class Target:
    """A parsed `--provider` value: one model on one server."""

    label: str
    provider: Provider
    model: str
    url: str
    key: str = field(repr=False)

    def build_url(self, method: CountingMethod) -> str:
        """Return the request URL of `method`."""
        base_url = self.url.removesuffix("/v1") if method.path.startswith("..") else self.url
        return base_url + method.path.removeprefix("..").format(
            model=quote(self.model.removeprefix("models/"), safe=""),
            foundation_model=quote(_BEDROCK_PROFILE_PREFIX.sub("", self.model), safe=""),
        )

    def build_headers(self) -> dict[str, str]:
        """Return the request headers, including the API key."""
        headers = {"content-type": "application/json", "user-agent": "otel-stopreason"}
        headers.update(self.provider.headers)
        if self.key:
            name = self.provider.key_header
            headers[name] = f"Bearer {self.key}" if name == "authorization" else self.key
        return headers


def parse_targets(values: list[str], environment: Mapping[str, str]) -> list[Target]:
    """Parse the `--provider` values, reading URLs and API keys from `environment`."""
    if len(values) < 2:
        raise InputError(
            f"--provider is required at least twice, got {len(values)}; --cap applies to the first provider"
        )
    targets = []
    for position, value in enumerate(values, 1):
        try:
            targets.append(_parse_target(value, environment))
        except InputError as error:
            raise InputError(f"--provider number {position}: {error}") from None
    return targets


def _parse_target(value: str, environment: Mapping[str, str]) -> Target:
    name_and_model, *assignments = value.split(",")
    name, _, model = (part.strip() for part in name_and_model.partition(":"))
    name = name.lower()
    options = {
        option.strip().lower(): option_value.strip()
        for option, _, option_value in (assignment.partition("=") for assignment in assignments)
    }
    has_valid_options = options.keys() <= {"url", "key"} and all(options.values())
    if name not in PROVIDERS or not re.fullmatch(r"[\w./:@+-]+", model) or not has_valid_options:
        raise InputError(f"expected {PROVIDER_SYNTAX}, where NAME is one of {', '.join(PROVIDERS)}")
    provider, label = PROVIDERS[name], f"{name}:{model}"
    url = options.get("url") or _get_default_url(name, environment)
    host = _parse_host(url, "url=" if "url" in options else str(provider.url_variable))

    key_variables = provider.key_variables
    if "key" in options:
        key_variables = (options["key"],)
    elif "url" in options:  # The default key is never sent to a URL given with `url=`.
        key_variables = ()
    key = next(filter(None, (environment.get(variable, "").strip() for variable in key_variables)), "")
    if not key and "key" in options:
        raise InputError("key= takes the name of an environment variable that is set, not the key itself")
    if not key and key_variables and name != "ollama" and not environment.get(provider.url_variable or ""):
        raise InputError(f"missing API key: set {key_variables[0]}, or pass key=VARIABLE")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(
            f"the API key for {name} must be printable ASCII, but contains a space, a line break "
            "or another invalid character"
        )
    return Target(f"{label}@{host}" if "url" in options else label, provider, model, url.rstrip("/"), key)


def _get_default_url(name: str, environment: Mapping[str, str]) -> str:
    provider = PROVIDERS[name]
    if url := environment.get(provider.url_variable or "", "").strip():
        if name == "ollama" and "://" not in url:
            return f"http://{url}" if re.search(r":\d+/?$", url) else f"http://{url}:11434"
        return url
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or ""
    if "{region}" in provider.url and not re.fullmatch(r"[a-z0-9-]+", region):
        raise InputError(
            f"AWS_REGION must be a region name such as us-east-1, not {region!r}; set it, or pass url=URL"
        )
    return provider.url.format(region=region)


def _parse_host(url: str, source_name: str) -> str:
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[^!-~]|[@?#]", url):
        raise InputError(f"{source_name} must be an http or https URL with no password and no query")
    return url_parts.netloc
