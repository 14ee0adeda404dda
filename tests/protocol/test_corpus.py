"""Tests that recorded exchanges produce the expected values for every client and chunk boundary."""

import json
import random
import re
import statistics
from urllib.parse import urlsplit

import pytest

from otel_stopreason._protocol.request_parser import parse_request
from tests.protocol.parsing import parse_chunks, route_path, split_by_size
from tests.support.clients import fetch_response, split_chunks
from tests.support.exchanges import replay_exchange
from tests.support.external import ROOT
from tests.support.provider import MockResponse

CACHE_FIELDS = (
    ("cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"),
    ("cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"),
)


def count_cached_tokens(row):
    """Return the cached tokens, which the corpus excludes from `input_tokens` and `Generation` includes."""
    if "cache_tokens" not in row["notes"]:
        return 0
    usage_texts = row["response_bytes"].decode(errors="replace").split('"usage":')[1:]
    usages = [json.JSONDecoder().raw_decode(text.lstrip())[0] for text in usage_texts]
    token_counts = [
        [usage[name] for usage in usages for name in field_names if name in usage]
        for field_names in CACHE_FIELDS
    ]
    return sum(values[-1] for values in token_counts if values)


def assert_generations(row, generations):
    if row["expect"] is None or "pending" in row["notes"]:
        assert generations == [], row["id"]
        return
    expected = row["expect"] | {"reasons": tuple(row["expect"]["reasons"]), "streamed": row["streamed"]}
    if "retrieve" in row["notes"]:
        del expected["request_model"]  # The job is started by `start_job`, whose request has no model.
    if "reasoning_outside_completion" in row["notes"] and expected["reasoning_tokens"] is None:
        usage = json.loads(row["response_bytes"])["usage"]
        expected["reasoning_tokens"] = expected["output_tokens"] - usage["completion_tokens"]
    if cached_tokens := count_cached_tokens(row):
        expected["input_tokens"] += cached_tokens
    assert [{name: getattr(generation, name) for name in expected} for generation in generations] == [
        expected
    ], row["id"]


def start_job(row):
    """Register a pending job, because a poll is recorded only for a job observed as pending."""
    if "retrieve" in row["notes"]:
        path = urlsplit(row["url"]).path
        collection_path, _, job_id = path.rpartition("/")
        queued_body = {
            "id": job_id,
            "object": collection_path.rpartition("/")[2].removesuffix("s"),
            "status": "queued",
        }
        replay_exchange(path, b"", queued_body, method="GET")


@pytest.mark.parametrize("client", ["httpx", "httpx2", "httpx2-async", "urllib3", "aiohttp"])
def test_recorded_exchange_gives_expected_fields(corpus, client, provider, telemetry):
    random_generator = random.Random(client)
    for row in corpus:
        start_job(row)
        telemetry.generations.clear()
        headers = dict(row["response_headers"])
        provider.set_responses(
            MockResponse(
                split_chunks(row["response_bytes"], random_generator),
                headers.pop("content-type"),
                row["status"],
                headers,
            )
        )
        result = fetch_response(client, provider.url + row["path"], row["request_bytes"], row["method"])
        assert (result.body, result.error) == (row["response_bytes"], None)
        assert_generations(row, telemetry.generations)
    assert telemetry.count_errors() == 0


@pytest.mark.parametrize("boundary", ["bytes", "lines", "events"])
def test_recorded_stream_is_independent_of_chunk_boundaries(corpus, boundary, telemetry):
    for row in (row for row in corpus if row["streamed"] and row["status"] == 200):
        response_bytes = row["response_bytes"]
        if boundary == "bytes":
            chunks = split_by_size(response_bytes, 1 + len(response_bytes) // 3000)
        elif boundary == "lines":
            chunks = response_bytes.splitlines(keepends=True)
        else:
            chunks = response_bytes.replace(b"\n\n", b"\n\n<split>").split(b"<split>")
        start_job(row)
        assert_generations(
            row, replay_exchange(row["path"], row["request_bytes"], chunks, method=row["method"])
        )
    assert telemetry.count_errors() == 0


def parse_row(row):
    route = route_path(urlsplit(row["url"]).path, row["method"])
    return parse_chunks(route.dialect, parse_request(route, row["request_bytes"])[0], [row["response_bytes"]])


def test_recorded_outputs_are_not_reported_as_empty_or_malformed(corpus, telemetry):
    """The only recorded response without visible output is a reasoning-only response."""
    generations = [
        generation
        for row in corpus
        if row["expect"] and not {"UNEXPECTED_TOOL_CALL"} & set(row["expect"]["reasons"])
        for generation in replay_exchange(row["path"], row["request_bytes"], row["response_bytes"])
    ]
    assert len(generations) > 550
    assert [
        generation.outcome for generation in generations if generation.outcome in ("empty", "malformed")
    ] == ["empty"]


@pytest.mark.parametrize(("streamed", "label"), [(True, "Streamed"), (False, "Not streamed")])
def test_estimate_error_is_within_documented_values(corpus, streamed, label):
    estimate_errors = []
    for state in (parse_row(row).state for row in corpus if row["expect"] and row["streamed"] == streamed):
        outputs = state.outputs.values()
        is_text_only = not any(output.has_reasoning or output.has_non_text_output for output in outputs)
        if outputs and is_text_only and not state.reasoning_tokens and (state.output_tokens or 0) >= 50:
            estimate_errors.append(
                abs(sum(output.estimate_tokens() for output in outputs) / state.output_tokens - 1)
            )
    page = (ROOT / "docs/outcomes.md").read_text(encoding="utf-8")
    sample_count, median, percentile = map(
        int, re.search(rf"\| {label} \| (\d+) \| (\d+)% \| (\d+)%", page).groups()
    )
    assert len(estimate_errors) == sample_count
    assert round(100 * statistics.median(estimate_errors)) <= median
    assert round(100 * sorted(estimate_errors)[int(0.9 * sample_count)]) <= percentile
