"""A message that explains a missing value is true of the input."""

import pytest

from tests.support import payloads
from tests.support.journal_samples import build_journal_record

SEVERAL_CHOICES = {"reasons": ["length", "stop"], "cause": None}


@pytest.mark.parametrize("outcome", ["empty", "refused", "filtered", "malformed", "interrupted", "abandoned"])
def test_report_without_complete_or_truncated_responses_states_that_reason(diagnose, outcome):
    records = [build_journal_record("stop", 1, 64) | {"outcome": outcome}] * 40
    report = diagnose.run(records, "--verbose").unwrapped_output
    assert "No lengths: no response was complete or truncated." in report
    assert "output token count" not in report
    assert "Exact lengths are missing" not in report


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([build_journal_record("stop", None, 64)], id="no count"),
        pytest.param([build_journal_record("stop", 9, 64) | {"reasons": ["stop"] * 2}], id="several choices"),
        pytest.param(
            [build_journal_record("stop", None, 64), payloads.build_anthropic_body(content=[], model="m")],
            id="count only for empty response",
        ),
    ],
)
def test_report_without_exact_lengths_names_affected_responses(diagnose, records):
    assert (
        "No exact lengths: the complete and truncated responses have no output token count, "
        "or only a sum over several choices."
    ) in diagnose.run(records, "--verbose").unwrapped_output


def test_no_truncation_finding_with_few_normal_stops_does_not_report_missing_lengths(diagnose):
    records = [build_journal_record("stop", 9, 64)] * 25 + [build_journal_record("refusal", 3, 64)] * 10
    finding = diagnose.get_only_group(records)["verdicts"][-1]
    assert finding["summary"].endswith(
        "Too few ended normally to rule out a limit reported as a normal stop."
    )


def test_unexplained_truncation_with_several_choices_does_not_request_token_counts(diagnose):
    records = [build_journal_record("length", 100, 64) | SEVERAL_CHOICES] * 40
    [finding] = diagnose.get_only_group(records)["verdicts"]
    assert "the sum over several choices" in finding["summary"]
    assert finding["action"] == "test with one choice"


def test_long_output_with_several_choices_does_not_report_missing_token_counts(diagnose):
    records = [build_journal_record("length", 128, 64) | SEVERAL_CHOICES | {"cause": "requested_cap"}] * 40
    [finding] = diagnose.get_only_group(records)["verdicts"]
    assert "40 of them have no exact length" in finding["summary"]


def test_estimated_length_of_response_without_streaming_does_not_mention_streams(diagnose):
    record = build_journal_record("length", None) | {"estimated_output_tokens": 64, "streamed": False}
    [finding] = diagnose.get_only_group([record] * 40)["verdicts"]
    assert "estimated 64 tokens (the median; these responses have no usage)" in finding["summary"]


@pytest.mark.parametrize("configured_cap", [None, 1024])
def test_unknown_cap_next_to_known_caps_is_reported_for_affected_responses(diagnose, configured_cap):
    records = [build_journal_record("stop", 9, 1024, configured_cap=configured_cap)] * 40
    records += [records[0] | {"outcome": "truncated", "output_tokens": 64, "cap": None, "cap_known": False}]
    [finding] = diagnose.get_only_group(records)["verdicts"]
    assert "does not record the cap of these requests" in finding["summary"]


def test_compare_with_empty_responses_states_which_lengths_it_needs(diagnose):
    records = [build_journal_record("stop", 1, model=model) | {"outcome": "empty"} for model in "ab"] * 40
    [comparison] = diagnose.run_json(records, "--compare", "model")["comparisons"]
    assert "30 complete or truncated responses with an exact length" in comparison["conclusions"][-1]


def test_since_with_times_only_outside_selection_names_selected_rows(diagnose):
    records = [
        build_journal_record("stop", 9, endpoint="a") | {"time": None},
        build_journal_record("stop", 9),
    ]
    message = diagnose.get_error_message(records, "--endpoint", "a", "--since", "2027-01-01")
    assert "no selected row has an unambiguous time" in message
