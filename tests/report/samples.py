"""Journals for the tests of both report formats."""

from tests.support.journal_samples import (
    assign_times,
    build_capped_records,
    build_journal_record,
    sample_lengths,
)

MARKUP_TEXT = "[/x][link=x]:smile:\x1b]0;x\x07\x9b2J\u202e\n</td></svg></title><img/src=x>{{7*7}}"
RANKED_ENDPOINTS = ["/summary", "/questions", "/articles", "/health"]
"""The endpoints of `build_mixed_records` that have findings, in descending order of impact."""


def build_markup_records():
    """Return journal lines with `MARKUP_TEXT` in every name, and a cap that is lowered for a second model."""
    markup_fields = dict.fromkeys(("endpoint", "call_site", "prompt_version", "trace_id"), MARKUP_TEXT)
    markup_fields |= dict.fromkeys(("libraries", "call_stack"), (MARKUP_TEXT,))
    records = [
        record | markup_fields | {"response_model": f"{MARKUP_TEXT}{cap}"}
        for cap in (400, 300)
        for record in build_capped_records(sample_lengths(200), cap, cap)
    ]
    return assign_times([*records, records[0] | {"outcome": "unexpected", "reasons": [MARKUP_TEXT]}])


def build_mixed_records():
    """Return a frequent probe, rare long output, empty output, a lowered cap and a healthy endpoint."""
    lengths = sample_lengths(200, median=350, exclusive_max=1024)
    records = [build_journal_record("length", 1, 1, endpoint="/health")] * 500
    records += build_capped_records([*lengths, 1100], 1024, 1024, endpoint="/articles")
    records += [build_journal_record("stop", 0, 1024, endpoint="/questions") | {"outcome": "empty"}] * 9
    records += build_capped_records(lengths, 1024, 1024, endpoint="/titles")
    for cap in (1024, 512):
        records += build_capped_records(lengths, cap, cap, endpoint="/summary", trace_id="4bf92f35")
    return assign_times(records)
