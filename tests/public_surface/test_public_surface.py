"""Released names and outputs keep their values. Additions are allowed; do not regenerate the files in data/.

Release 0.1.0 wrote the golden files. `journal_v1.jsonl` is a frozen journal in format version 1.
"""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

import otel_stopreason
from otel_stopreason import Cause, Generation, Outcome
from otel_stopreason._instrumentation.options import Options
from otel_stopreason._instrumentation.sinks.span_attributes import ATTRIBUTES
from otel_stopreason._metrics import METRICS, START_TIME
from tests.cli.counting_server import CountingServer
from tests.support.cli import read_journal, run_cli
from tests.support.external import ROOT
from tests.support.telemetry import instrument_in_memory

DATA_DIRECTORY = Path(__file__).with_name("data")
PUBLIC_NAMES = json.loads((DATA_DIRECTORY / "names.json").read_text())
PROSE_KEYS = frozenset({"title", "summary", "next_step", "conclusions"})
"""Keys whose values are human-readable messages, whose wording may change."""


def find_differences(actual, expected, path="$"):
    """Yield a message for each value of `expected` that is missing or different in `actual`."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{path}.{key} is missing"
            elif key not in PROSE_KEYS:
                yield from find_differences(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(actual_item, expected_item, f"{path}[{index}]")
    elif actual != (pytest.approx(expected) if isinstance(expected, float) else expected):
        yield f"{path}: expected {expected!r}, got {actual!r}"


def assert_matches_golden_file(output, file_name):
    expected = json.loads((DATA_DIRECTORY / file_name).read_text())
    assert list(find_differences(json.loads(output), expected)) == []


def run_diagnose(*arguments):
    return run_cli("diagnose", "--json", *arguments, "journal_v1.jsonl", cwd=DATA_DIRECTORY).stdout


def test_diagnose_json_matches_golden_file():
    assert_matches_golden_file(run_diagnose("--compare", "prompt_version=1,2"), "diagnose.json")


def test_tokens_json_matches_golden_file():
    with CountingServer() as server:
        provider_flags = [f"--provider=anthropic:{model},url={server.url}" for model in ("words", "letters")]
        result = run_cli("tokens", DATA_DIRECTORY / "texts.jsonl", "--json", "--cap", 700, *provider_flags)
    assert_matches_golden_file(re.sub(r"127\.0\.0\.1:\d+", "HOST", result.stdout), "tokens.json")


def test_diagnose_version_1_journal_reads_every_line():
    records, report = read_journal(DATA_DIRECTORY / "journal_v1.jsonl"), json.loads(run_diagnose())
    outcome_counts = sum((Counter(group["outcomes"]) for group in report["groups"]), Counter())
    assert outcome_counts == Counter(record["outcome"] for record in records)
    assert (report["total"], report["skipped"], report["ignored"]) == (len(records), 0, {})


def test_python_api_keeps_released_names():
    assert set(PUBLIC_NAMES["exports"]) <= set(otel_stopreason.__all__)
    assert set(PUBLIC_NAMES["outcomes"]) <= set(Outcome)
    assert set(PUBLIC_NAMES["causes"]) <= set(Cause)
    assert list(Generation.__struct_fields__[: len(PUBLIC_NAMES["fields"])]) == PUBLIC_NAMES["fields"]
    assert set(PUBLIC_NAMES["options"]) <= set(Options.__struct_fields__)


def test_paths_option_accepts_released_dialect_names():
    with instrument_in_memory(paths={f"/{name}": name for name in PUBLIC_NAMES["dialects"]}) as telemetry:
        assert telemetry.count_errors() == 0


def test_telemetry_keeps_released_metric_and_attribute_names():
    metric_labels = {metric.series: list(metric.labels) for metric in (*METRICS, START_TIME)}
    assert list(find_differences(metric_labels, PUBLIC_NAMES["metrics"])) == []
    assert list(find_differences(dict(ATTRIBUTES), PUBLIC_NAMES["attributes"])) == []


def test_monitoring_files_keep_released_names():
    groups = yaml.safe_load((ROOT / "alerts/rules.yml").read_text())["groups"]
    rule_names = {rule.get("alert") or rule["record"] for group in groups for rule in group["rules"]}
    assert {*PUBLIC_NAMES["alerts"], "stopreason:generations:increase1m"} <= rule_names
    dashboard_uids = {json.loads(path.read_text())["uid"] for path in ROOT.glob("dashboards/*.json")}
    assert set(PUBLIC_NAMES["dashboards"]) <= dashboard_uids


@pytest.mark.parametrize("command", PUBLIC_NAMES["flags"])
def test_command_keeps_released_flags(command):
    assert set(PUBLIC_NAMES["flags"][command]) <= set(
        re.findall(r"--[\w-]+", run_cli(command, "--help").stdout)
    )
