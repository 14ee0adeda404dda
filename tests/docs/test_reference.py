"""The tables and examples of docs/reference.md and docs/metrics.md agree with the code."""

import json
import re

import msgspec
from opentelemetry.trace import INVALID_SPAN_CONTEXT

from otel_stopreason import Generation
from otel_stopreason._instrumentation.options import Options, read_options
from otel_stopreason._instrumentation.sinks.cardinality import SERIES_TIERS
from otel_stopreason._instrumentation.sinks.journal import Journal
from otel_stopreason._instrumentation.sinks.label_limits import LABEL_LIMITS
from otel_stopreason._instrumentation.sinks.span_attributes import ATTRIBUTES
from otel_stopreason._instrumentation.url_redaction import UNREDACTED_PARAMETERS, redact_url
from otel_stopreason._metrics import METRICS, START_TIME
from tests.support.docs import get_code_block
from tests.support.external import ROOT

REFERENCE_PAGE, METRICS_PAGE = "docs/reference.md", "docs/metrics.md"


def read_section(page, heading):
    return re.split(r"\n#+ ", (ROOT / page).read_text(encoding="utf-8").split(f"# {heading}\n")[1])[0]


def read_table_rows(page, heading):
    """Return the cells of the first table under `heading`, without backticks."""
    table = re.search(r"(?m)(^\|.*\n)+", read_section(page, heading))[0]
    return [
        [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in table.splitlines()[2:]
    ]


def test_attribute_table_lists_every_field():
    expected = [[field, ATTRIBUTES.get(field, "")] for field in Generation.__struct_fields__]
    assert [row[:2] for row in read_table_rows(REFERENCE_PAGE, "Span attributes")] == expected


def test_option_table_lists_every_option_with_a_valid_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stopreason.toml").touch()
    rows = read_table_rows(REFERENCE_PAGE, "Options")
    assert [row[0] for row in rows] == list(Options.__struct_fields__)
    assert read_options({row[0]: row[3] for row in rows if row[3]})[1] == []


def test_journal_example_is_what_the_sink_writes(tmp_path):
    example_json = get_code_block(REFERENCE_PAGE, "json").code
    Journal(str(tmp_path / "journal")).record(
        msgspec.json.decode(example_json, type=Generation), INVALID_SPAN_CONTEXT
    )
    journal_text = (tmp_path / "journal").read_text()
    assert (
        journal_text.replace(json.loads(journal_text)["time"], json.loads(example_json)["time"])
        == example_json
    )


def test_redaction_examples_are_correct():
    heading = "HTTP spans of the httpx instrumentation"
    for request_type, url, expected in read_table_rows(REFERENCE_PAGE, heading):
        assert redact_url(url, is_llm_request=request_type == "LLM") == expected
    assert all(f"`{name}`" in read_section(REFERENCE_PAGE, heading) for name in UNREDACTED_PARAMETERS)


def test_metric_table_matches_the_declarations():
    expected = [
        [metric.series, metric.kind, ", ".join(metric.labels), metric.description]
        for metric in (*METRICS, START_TIME)
    ]
    assert read_table_rows(METRICS_PAGE, "Series") == expected


def test_limit_tables_match_the_constants():
    assert read_table_rows(METRICS_PAGE, "Values per label") == [
        [
            name,
            str(limit.soft_limit),
            str(limit.hard_limit),
            "endpoint" if limit.per_endpoint else "all endpoints",
        ]
        for name, limit in LABEL_LIMITS.items()
    ]
    series_capacities = [row[0] for row in read_table_rows(METRICS_PAGE, "Series per metric")]
    assert series_capacities[:-1] == [f"{tier.capacity:,}" for tier in SERIES_TIERS[:-1]]
