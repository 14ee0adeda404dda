"""Declares where each supported export keeps its records, responses, requests, times and names.

`json_paths` describes the path syntax. Several paths separated by spaces are tried in order. At one
path, several token counts are added and several stop reasons are listed. The path `.` is the object.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Format:
    """One kind of JSON object in an export.

    The fields in `paths` are those of `field_aliases.FIELD_ALIASES`, and:

    - `response`, `request`: bodies for the protocol parser.
    - `attributes`: span attributes, as an object or a list of `{key, value}`.
    - `span_id`, `parent_id`, `span_kind`, `span_name`: for counting the spans of one call once.
    - `message_id`: records with the same value are parts of one generation.
    - `batch_id`: links a batch result to its request.
    - `error`: present if the request failed.
    - `usage_unit`: the counts are discarded unless it is absent or `TOKENS`.
    - `cache_hit`: true if a cache returned the response, so that no model generated it again.
    """

    name: str
    """The display name of the format in error messages."""
    keys: str = ""
    """The required top-level keys, as path steps separated by spaces. `!` marks one that must be absent."""
    conditions: Mapping[str, str] = field(default_factory=dict)
    """A regular expression for each path. A missing value is "", and others are "<list>", "<dict>"."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """The path of each field, used if the object has no items. Empty for a non-generation object."""
    items: str = ""
    """The path of the records that the object contains."""
    item_formats: tuple["Format", ...] | None = None
    """The allowed item formats. Items of any other format are dropped. None allows every format."""
    shared_paths: Mapping[str, str] = field(default_factory=dict)
    """Fields that override those of the items. An empty path prevents inheriting the field."""


SPAN_FORMAT = Format(
    "spans",
    "attributes",
    paths={
        "attributes": "attributes",
        "time": "endTimeUnixNano|end_time_unix_nano|end_time",
        "trace_id": "traceId|trace_id context/trace_id",
        "span_id": "spanId|span_id context/span_id",
        "span_name": "name",
        "parent_id": "parentSpanId|parent_span_id|parent_id",
        "span_kind": "span_kind",
    },
)
_OTLP_SPANS_PATH = (
    "*/scopeSpans|scope_spans|instrumentationLibrarySpans|instrumentation_library_spans/*/spans/*"
)
_OTLP_BATCHES_PATH = "resourceSpans|resource_spans|batches"
OTLP_FORMAT = Format(
    "OTLP spans",
    _OTLP_BATCHES_PATH,
    items=f"{_OTLP_BATCHES_PATH}/{_OTLP_SPANS_PATH}",
    item_formats=(SPAN_FORMAT,),
)
_JAEGER_SPAN_FORMAT = Format(
    "Jaeger traces",
    paths={
        "attributes": "tags",
        "time": "startTime",
        "trace_id": "traceID",
        "span_id": "spanID",
        "span_name": "operationName",
        "parent_id": "parentSpanID references/*/spanID",
    },
)

_LANGFUSE_GENERATION_FORMAT = Format(
    "Langfuse observations",
    "type traceId|trace_id startTime|start_time modelParameters|model_parameters|usageDetails|usage_details",
    conditions={"type": r"(?i)\W*generation\W*"},
    paths={
        "response": "output",
        "request": "modelParameters|model_parameters",
        "attributes": "metadata/attributes",
        "reasons": "modelParameters|model_parameters|metadata/finishReason|finish_reason|stop_reason",
        # Langfuse subtracts cached and reasoning tokens from `input` and `output`, and lists them separately.
        "input_tokens": "usageDetails|usage_details/input* usage/input promptTokens",
        "output_tokens": "usageDetails|usage_details/output* usage/output completionTokens",
        "reasoning_tokens": "usageDetails|usage_details/output_reasoning*|completion_details.reasoning",
        "usage_unit": "usage/unit unit",
        "response_model": "model|provided_model_name|providedModelName",
        "endpoint": "traceName|trace_name|name",
        "prompt_version": "promptVersion|prompt_version",
        "time": "startTime|start_time",
        "trace_id": "traceId|trace_id",
        "span_id": "id",
        "span_name": "name",
        "parent_id": "parentObservationId|parent_observation_id",
    },
)

_LANGFUSE_OTHER_OBSERVATION_FORMAT = Format("Langfuse observations", "type traceId|trace_id")

_INSPECT_OUTPUT_PATHS = {
    "reasons": "output/choices/*/stop_reason",
    "input_tokens": "output/usage/input_tokens*",
    "output_tokens": "output/usage/output_tokens",
    "reasoning_tokens": "output/usage/reasoning_tokens",
    "response_model": "output/model",
}
_INSPECT_MODEL_EVENT_FORMAT = Format(
    "an Inspect log",
    conditions={"event": "model", "cache": "(?!read).*"},
    paths=_INSPECT_OUTPUT_PATHS
    | {"request": "call/request config", "time": "timestamp", "error": "error|pending"}
    | {"response_id": "call/response/id"},
)
_INSPECT_SAMPLE_FORMAT = Format(
    "an Inspect log",
    paths=_INSPECT_OUTPUT_PATHS,
    items="events/*",
    item_formats=(_INSPECT_MODEL_EVENT_FORMAT,),
    shared_paths={"cap": ""},  # Scorers call models too, and the plan's cap does not apply to them.
)

BATCH_REQUEST = Format(
    "batch requests",
    "custom_id|key body|params|request !response* !result !error",
    conditions={"body/usage*|choices|candidates": ""},
    paths={"batch_id": "custom_id|key", "request": "body|params|request"},
)
"""The input file of an OpenAI, Anthropic, Mistral or Gemini batch."""

LOG_EVENT = Format(
    "CloudWatch log events",
    "message|@message !uuid",
    conditions={"message|@message/schemaType": ".+"},
    items="message|@message",
)
"""One event as the CloudWatch console or Logs Insights exports it, in JSON or CSV."""

UNDECLARED = Format("JSON records", "finish_reason|stop_reason")
"""An object with its own stop reason is read by its field names, whichever later format it resembles."""

FORMATS = (
    Format("a Claude Code result, which sums several model calls", "type session_id num_turns"),
    UNDECLARED,
    OTLP_FORMAT,
    Format(
        "a Tempo or Jaeger trace",
        "trace|result",
        conditions={f"trace|result/{_OTLP_BATCHES_PATH}": "<list>"},
        items="trace|result",
    ),
    Format("Jaeger traces", "traceID spans", items="spans/*", item_formats=(_JAEGER_SPAN_FORMAT,)),
    Format("spans", "name attributes", paths=SPAN_FORMAT.paths),
    Format(
        "a data frame that was saved without orient='records'",
        "context.span_id",
        conditions={"context.span_id": "<dict>"},
    ),
    Format(
        "a Phoenix export",
        "context.span_id attributes.*",
        paths={
            "attributes": ".",
            "time": "end_time|start_time",
            "trace_id": "context.trace_id",
            "span_id": "context.span_id",
            "span_name": "name",
            "parent_id": "parent_id",
            "span_kind": "span_kind",
        },
    ),
    Format(
        "a Langfuse trace",
        "observations trace|name",
        conditions={"observations/*/traceId|trace_id": ".+"},
        items="observations/*",
        item_formats=(_LANGFUSE_GENERATION_FORMAT, _LANGFUSE_OTHER_OBSERVATION_FORMAT),
        shared_paths={"endpoint": "trace/name name"},
    ),
    Format("Langfuse traces without their observations", "observations htmlPath"),
    _LANGFUSE_GENERATION_FORMAT,
    Format("Langfuse observations", _LANGFUSE_GENERATION_FORMAT.keys),
    Format(
        "an Inspect log",
        "eval plan",
        items="samples/*",
        item_formats=(_INSPECT_SAMPLE_FORMAT,),
        shared_paths={"endpoint": "eval/task", "cap": "plan/config/max_tokens"},
    ),
    Format(
        "LiteLLM logs",
        "call_type startTime",
        paths={
            "response": "response",
            "request": "proxy_server_request/body model_parameters|proxy_server_request",
            "input_tokens": "prompt_tokens",
            "output_tokens": "completion_tokens",
            "provider": "custom_llm_provider",
            "request_model": "model",
            "endpoint": "endpoint|route",
            "streamed": "stream",
            "time": "startTime",
            "error": "error_str error_information/error_class metadata/error_information/error_class",
            "cache_hit": "cache_hit",
        },
    ),
    Format(
        "Bedrock invocation logs",
        "schemaType modelId",
        paths={
            "response": "output/outputBodyJson",
            "request": "input/inputBodyJson",
            "input_tokens": "input/inputTokenCount",
            "output_tokens": "output/outputTokenCount",
            "request_model": "modelId",
            "response_id": "requestId",
            "time": "timestamp",
            "error": "errorCode",
        },
    ),
    Format("CloudWatch log events", "logEvents", items="logEvents/*/message"),
    Format("CloudWatch log events", "events searchedLogStreams|nextForwardToken", items="events/*/message"),
    LOG_EVENT,
    Format("a Bedrock batch manifest", "totalRecordCount"),
    Format(
        "Bedrock batch output",
        "modelInput",
        paths={"response": "modelOutput", "request": "modelInput", "error": "error"},
    ),
    BATCH_REQUEST,
    Format(
        "a Claude Code transcript",
        "message uuid|session_id|sessionId",
        # Claude Code writes its own error messages with the model name `<synthetic>`.
        conditions={
            "message/usage": "<dict>",
            "message/model": "(?!<synthetic>).*",
            "message/stopReason": "",
        },
        paths={
            "response": "message",
            "message_id": "message/id",
            "endpoint": "endpoint|route",
            "time": "timestamp|time",
        },
    ),
    Format(
        "a Claude Code transcript",
        "type data sessionId",
        conditions={"type": "progress", "data/message/message/usage": "<dict>"},
        items="data/message",  # A line of a subagent.
    ),
    Format(
        "a pi session",
        "message",
        conditions={"message/stopReason": ".+", "message/role": "(assistant)?"},
        paths={
            "reasons": "message/stopReason",
            "input_tokens": "message/usage/input|cacheRead|cacheWrite",
            "output_tokens": "message/usage/output",
            "provider": "message/provider",
            "response_model": "message/model",
            "response_id": "message/responseId",
            "message_id": "message/responseId",  # A forked session repeats the earlier messages.
            "time": "timestamp",
        },
    ),
    Format("a pi session", "type message", conditions={"message/role": "toolResult"}),
    Format(
        "a coding agent's transcript",
        "type uuid|session_id|sessionId !response",
        conditions={"type": "user|assistant|system"},
    ),
)
"""The formats of top-level records. The first that matches applies."""

FRAMEWORK_REASON_PATHS = (
    "finish_reason|finishReason|stop_reason "
    "generations/*/*/generation_info/finish_reason|done_reason "
    "generations/*/*/message/kwargs/response_metadata/finish_reason|stop_reason|stopReason "
    "response_metadata|additional_kwargs|raw/finish_reason|stop_reason "
    "raw/choices/*/finish_reason "
    "*/finish_reason"
)
"""The stop reason paths in a framework's result object, logged instead of the provider's response."""
