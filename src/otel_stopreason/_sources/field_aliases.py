"""Maps the column names of exports, the keys of logs and span attribute names to field names."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from otel_stopreason._generation import DECLINED_OUTCOMES, TRUNCATED_OUTCOMES, Outcome
from otel_stopreason._protocol.stop_reasons import get_outcome
from otel_stopreason._sources.code_generation import compile_function, indent_lines
from otel_stopreason._sources.field_parsing import BLANK_SPELLINGS, is_blank
from otel_stopreason._sources.row import OUTCOMES

Fields = dict[str, Any]
"""The unparsed values of one record, by field name. Blank values are absent."""

FIELD_ALIASES = {
    "reasons": "finish_reasons finish_reason stop_reason stop_reasons done_reason completion_reason reasons "
    "finish_reason_normalized finish_reason_raw",
    "possible_reason": "reason",
    "usage": "usage token_usage usage_metadata",
    "output_tokens": "output_tokens completion_tokens token_count_completion output_token_count tokens_out "
    "out_tokens generated_tokens eval_count tokens_completion",
    "visible_tokens": "candidates_token_count",
    "input_tokens": "input_tokens prompt_tokens token_count_prompt input_token_count tokens_in in_tokens "
    "prompt_eval_count prompt_token_count tokens_prompt",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
    "reasoning_tokens": "reasoning_tokens reasoning_output_tokens thinking_tokens thoughts_token_count "
    "token_count_completion_details_reasoning tokens_reasoning",
    "cap": "cap sent_cap max_completion_tokens max_tokens max_output_tokens max_new_tokens num_predict",
    "response_model": "response_model model model_name model_id model_permaslug",
    "provider": "provider provider_name gen_ai_system",
    "endpoint": "endpoint route",
    "time": "time timestamp created_at created start_time datetime date ts processed_time",
    "streamed": "streamed stream is_streaming",
    "was_cancelled": "cancelled",
} | {
    name: name
    for name in (
        *("outcome", "cause", "masked", "configured_cap", "cap_known", "estimated_output_tokens"),
        *("request_model", "prompt_version", "call_site", "call_stack", "libraries"),
        *("response_id", "trace_id", "generation_id", "retry_of"),
    )
}
"""The accepted names of each field, in order of preference. Case and punctuation are ignored."""

_USAGE_KEYS = (
    "usage",
    "usage_metadata",
    "response_metadata",
    "token_usage",
    "completion_tokens_details",
    "output_tokens_details",
    "delta",
)
_CACHE_FIELDS = ("cache_read_tokens", "cache_write_tokens")
_INDIRECT_FIELDS = frozenset({"possible_reason", "possible_outcome", "usage", *_CACHE_FIELDS})
_TRUSTED_OUTCOMES = TRUNCATED_OUTCOMES | DECLINED_OUTCOMES
_JOURNAL_COLUMN_PATTERN = re.compile(r"^\W*(v|reasons|masked)\W*$|stopreason[._]outcome", re.IGNORECASE)
_PUNCTUATION_PATTERN = re.compile(r"[^a-z0-9]")
_FIELD_AND_RANK = {
    _PUNCTUATION_PATTERN.sub("", name): (field, rank)
    for field, names in FIELD_ALIASES.items()
    for rank, name in enumerate(names.split())
}
_NAMESPACE_PATTERN = re.compile(
    r"\W*(?:attributes?|span|tags?|gen_ai|llm|ai|stopreason|usage|usage_metadata|request|response|body|"
    r"metadata|choices|completion|settings|0|(?:completion|output)_tokens_details)[.\[\]/]+"
)
_BRACKET_OR_COUNT_PATTERN = re.compile(
    r"""([{(])|([})])|\b(\w+token(?:s|_?count))["']? ?[:=] ?(\d+)""", re.IGNORECASE
)
_MAX_NAME_LENGTH = 200
_MAX_USAGE_LENGTH = 2000


@lru_cache(maxsize=4096)
def _find_field(name: str) -> tuple[str, int] | None:
    """Return the field and rank of `name`, removing one namespace prefix at a time."""
    name = name.lower().strip()
    while (field_and_rank := _FIELD_AND_RANK.get(_PUNCTUATION_PATTERN.sub("", name))) is None:
        namespace_match = _NAMESPACE_PATTERN.match(name)
        if namespace_match is None:
            break
        name = name[namespace_match.end() :]
    return field_and_rank


def map_columns(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return a `(field, name)` pair for each known name, with the preferred names last."""
    matches = [(match, name) for name in names if (match := _find_field(name[:_MAX_NAME_LENGTH]))]
    columns = [(field, name) for (field, _), name in sorted(matches, key=lambda item: -item[0][1])]
    # A column named `input_tokens` excludes cached tokens. `prompt_tokens` and span attributes include them.
    input_name = dict(columns).get("input_tokens", "").lower()
    if "input" not in input_name or "gen_ai" in input_name:
        columns = [(field, name) for field, name in columns if field not in _CACHE_FIELDS]
    if "reasons" in dict(columns) and not any(map(_JOURNAL_COLUMN_PATTERN.search, names)):
        columns = [("possible_outcome" if field == "outcome" else field, name) for field, name in columns]
    return columns


def compile_extractor(
    columns: Sequence[tuple[str, str | int]], *read_statements: str, **constants: Any
) -> Callable[[Any], Fields]:
    """Return a function that extracts the non-blank fields from records that have the same columns.

    `columns` has a `(field, key)` pair for each, where `key` is a dictionary key or a list index.
    `read_statements` convert each `value` first, and may use the names in `constants`.
    """
    has_indirect_fields = any(field in _INDIRECT_FIELDS for field, _ in columns)
    return partial(_compile_column_reader(has_indirect_fields, *read_statements, **constants), columns)


@cache
def _compile_column_reader(
    has_indirect_fields: bool, *read_statements: str, **constants: Any
) -> Callable[..., Fields]:
    """Compile `read_statements` into the loop over the columns, which saves a call per value."""
    loop_body = [
        "value = record[key]",
        *read_statements,
        "if type(value) is str:",
        "    value = value.strip()",
        # Equivalent to `not is_blank(value)`, without a call in the common case.
        "    if value not in BLANK_SPELLINGS and (value[0] != '<' or not is_blank(value)):",
        "        fields[field] = value",
        "elif value is not None:",
        "    fields[field] = value",
    ]
    return compile_function(
        "columns, record",
        "fields = {}",
        "for field, key in columns:",
        *indent_lines(loop_body),
        "return resolve_indirect_fields(fields)" if has_indirect_fields else "return fields",
        BLANK_SPELLINGS=BLANK_SPELLINGS,
        is_blank=is_blank,
        resolve_indirect_fields=_resolve_indirect_fields,
        **constants,
    )


def _resolve_indirect_fields(fields: Fields) -> Fields:
    # A field named only `reason` often holds model output.
    if (reason := fields.get("possible_reason")) and get_outcome(str(reason)) is not Outcome.UNEXPECTED:
        fields.setdefault("reasons", reason)
    # An application's own `outcome`, such as "failed", must not override the provider's stop reason.
    if (outcome := fields.get("possible_outcome")) and OUTCOMES.get(
        str(outcome).lower()
    ) in _TRUSTED_OUTCOMES:
        fields["outcome"] = outcome
    if "input_tokens" in fields and not fields.keys().isdisjoint(_CACHE_FIELDS):
        fields["input_tokens"] = tuple(fields.get(field) for field in ("input_tokens", *_CACHE_FIELDS))
    if type(usage := fields.pop("usage", None)) is str:
        return extract_fields(_find_counts(usage[:_MAX_USAGE_LENGTH])) | fields
    return fields


def _find_counts(usage: str) -> dict[str, str]:
    """Return the token counts in the JSON or `repr` of a usage object. Outer keys take precedence."""
    depth, counts = 0, []
    for opening_bracket, closing_bracket, name, count in _BRACKET_OR_COUNT_PATTERN.findall(usage):
        depth += len(opening_bracket) - len(closing_bracket)
        if name:
            counts.append((depth, name, count))
    return {name: count for _, name, count in sorted(counts, key=lambda item: -item[0])}


@lru_cache(maxsize=256)
def _build_extractor(*names: str) -> Callable[[Any], Fields]:
    return compile_extractor(map_columns(names))


def extract_fields(record: Mapping[str, Any]) -> Fields:
    """Return the non-blank fields among the top-level keys of `record`."""
    return _build_extractor(*record)(record)


def extract_nested_fields(record: Mapping[str, Any], keys: tuple[str, ...] = _USAGE_KEYS) -> Fields:
    """Return the fields of the objects that are under `keys` in `record`, at any depth."""
    fields: Fields = {}
    for key in keys:
        if key in record and type(child := record[key]) is dict:
            fields = {**extract_nested_fields(child, keys), **extract_fields(child), **fields}
    return fields
