"""The terminal report: order, omissions, call sites, escaping and narrow terminals."""

import io
import os
import re
import subprocess

import pytest

from otel_stopreason._report.printing import diagnose_journal, print_journal_report, print_report
from tests.report.samples import RANKED_ENDPOINTS, build_markup_records, build_mixed_records
from tests.support import payloads
from tests.support.diagnose_command import DIAGNOSE_COMMAND
from tests.support.journal_samples import (
    build_capped_records,
    build_clamp_incident,
    build_journal_record,
    sample_lengths,
)


def parse_summary_table(report):
    """Return the cells of each row in the table of findings."""
    return [re.split(r"  +", line) for line in report.split("\n\n")[1].splitlines()[1:]]


def find_group_headings(report):
    return re.findall(r"(?m)^(\S+) \(m\) ─", report)


def test_report_ranks_findings_and_details_by_impact(diagnose):
    report = diagnose.run(build_mixed_records()).out
    rows = parse_summary_table(report)
    assert [row[0] for row in rows] == find_group_headings(report) == RANKED_ENDPOINTS
    count = sum(length >= 512 for length in sample_lengths(200, median=350, exclusive_max=1024))
    assert rows[0][1:] == [
        "cap lowered from 1024 to 512",
        f"{count} ({count / 400:.1%})",
        f"{count * 512:,}",
        "restore the cap of 1024",
    ]
    assert "No finding: /titles (m)." in report
    assert "Trace ids: 4bf92f35\n" in report


def test_report_with_verbose_adds_groups_without_findings(diagnose):
    assert find_group_headings(diagnose.run(build_mixed_records(), "--verbose").out) == [
        *RANKED_ENDPOINTS,
        "/titles",
    ]


def test_report_with_many_findings_omits_rows_unless_verbose(diagnose):
    records = [build_journal_record("length", 64, 64, endpoint=f"/{index}") for index in range(30)]
    report = diagnose.run(records).out
    assert len(parse_summary_table(report)) == len(find_group_headings(report)) == 20
    assert "Showing 20 of 30 findings." in report
    assert len(parse_summary_table(diagnose.run(records, "--verbose").out)) == 30


def test_report_without_findings_is_short(diagnose):
    report = diagnose.run(build_capped_records(sample_lengths(200), 9000, 9000)).out
    assert "No findings.\nm: No limit truncated any of 200 responses" in report
    assert len(report.splitlines()) < 10


def test_report_without_endpoint_has_one_row_per_call_site(diagnose):
    wrapper_frame = "/app/llm.py:5 in complete"
    records = []
    for frame, count in (("/app/digest.py:9 in summarize", 3), ("/app/tags.py:4 in classify", 7)):
        location = {
            "call_site": wrapper_frame,
            "call_stack": (wrapper_frame, frame),
            "libraries": ("langchain", "openai"),
        }
        records += [build_journal_record("length", 256, 256) | location] * count
    result = diagnose.run(records)
    assert [(row[0], *row[2:4]) for row in parse_summary_table(result.out)] == [
        ("tags.py:4 in classify", "7", "1,792"),
        ("digest.py:9 in summarize", "3", "768"),
    ]
    assert (
        f"Called from: {wrapper_frame} < /app/tags.py:4 in classify, through langchain > openai (7)"
        in result.unwrapped_output
    )


@pytest.mark.parametrize(
    "arguments", [("--compare", "model"), ("--fail-above", "0"), ("--compare", "model=a,b")]
)
def test_report_with_markup_in_names_prints_them_as_text(diagnose, arguments):
    result = diagnose.run(build_markup_records(), *arguments)
    output = result.out + result.err
    assert "[/x][link=x]:smile:" in output
    assert output.replace("\n", "").isprintable()
    assert "\n</td>" not in output


def test_report_of_saved_responses_contains_no_text(diagnose, tmp_path):
    request = {"messages": [{"role": "user", "content": "CANARY"}], "max_tokens": 64}
    bodies = [
        payloads.build_chat_body("length", 64, text="CANARY"),
        payloads.build_chat_body("length", 64, text="CANARY again. " * 200),
        payloads.build_chat_body(refusal="CANARY"),
        payloads.build_anthropic_body("stop_sequence", stop_sequence="CANARY"),
        {"error": {"message": "CANARY"}},
    ]
    records = [
        {"request": request, "response": body, "reason": "CANARY", "note": "CANARY"} for body in bodies
    ]
    records.append({"reason": "CANARY", "score": 3})
    page_path = tmp_path / "report.html"
    results = [diagnose.run(records, "--json"), diagnose.run(records, "--verbose", "--html", page_path)]
    assert "4 generations" in results[1].out
    assert "CANARY" not in "".join(result.out + result.err for result in results) + page_path.read_text()


def test_report_in_narrow_ascii_terminal_fits(diagnose):
    source_path = diagnose.save([record | {"model": "模型"} for record in build_clamp_incident()])
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "50"}
    report = subprocess.check_output([*DIAGNOSE_COMMAND, source_path], env=environment).decode("ascii")
    assert "# 47 truncated < wall" in report
    assert max(map(len, report.splitlines())) <= 50


def test_print_report_without_details_prints_only_summary(diagnose):
    print_report(
        diagnose_journal(diagnose.save(build_mixed_records())), output := io.StringIO(), details=False
    )
    assert len(parse_summary_table(output.getvalue())) == 4
    assert find_group_headings(output.getvalue()) == []


def test_print_journal_report_starts_at_offset(diagnose):
    def render_report(path, offset):
        print_journal_report(path, output := io.StringIO(), offset)
        return output.getvalue()

    earlier_records = [build_journal_record("length", 512, 512)] * 3
    earlier_size = diagnose.save(earlier_records).stat().st_size
    path = diagnose.save(earlier_records + [build_journal_record("stop", 9)] * 2)
    assert render_report(path, 0).startswith("5 generations, 3 truncated")
    assert render_report(path, earlier_size).startswith("2 generations, 0 truncated")
    assert render_report(path, 10**6).startswith("5 generations")
    assert render_report(path, path.stat().st_size) == "No generations were recorded.\n"
    assert render_report(f"{path}.missing", 0) == "No generations were recorded.\n"
