"""Builds input records for `diagnose`."""

import random
from datetime import datetime, timedelta, timezone

import msgspec

from otel_stopreason._generation import NORMAL_OUTCOMES
from otel_stopreason._protocol.outcome import CallMetadata, build_generation
from otel_stopreason._protocol.state import Request, ResponseState

START_TIME = datetime(2027, 1, 5, 12, tzinfo=timezone.utc)


def sample_lengths(count, median=200, exclusive_max=10**6, seed=0):
    """Return `count` log-normal lengths that are less than `exclusive_max`."""
    rng, lengths = random.Random(seed), []
    while len(lengths) < count:
        if 1 <= (token_count := round(median * rng.lognormvariate(0, 0.5))) < exclusive_max:
            lengths.append(token_count)
    return lengths


def build_minimal_record(reason, output_tokens, **fields):
    """Return a saved response with only a stop reason and a token count."""
    return {"stop_reason": reason, "usage": {"output_tokens": output_tokens}, **fields}


def build_clamp_incident():
    """Return 1,200 minimal records with a clamp at 512 on part of the traffic, and a cap of 1024."""
    records = [
        build_minimal_record("end_turn", token_count)
        for token_count in sample_lengths(1151, exclusive_max=1024)
    ]
    records += [build_minimal_record("max_tokens", 512)] * 47 + [build_minimal_record("max_tokens", 1024)] * 2
    random.Random(1).shuffle(records)
    return records


def build_sample_generation(
    reason, output_tokens, request, input_tokens=None, reasoning_tokens=None, call_site=None, **metadata
):
    """Return the `Generation` that the instrumentation records for a response with these values."""
    response_state = ResponseState(
        {0: reason}, input_tokens=input_tokens, output_tokens=output_tokens, reasoning_tokens=reasoning_tokens
    )
    generation = build_generation(response_state, request, CallMetadata(**metadata))
    if call_site is None or generation.outcome in NORMAL_OUTCOMES:
        return generation
    return msgspec.structs.replace(generation, call_site=call_site)


def build_journal_record(
    reason,
    output_tokens,
    cap=None,
    *,
    input_tokens=None,
    reasoning_tokens=None,
    model="m",
    time=None,
    **metadata,
):
    """Return a journal line. `metadata` has the fields of `CallMetadata`."""
    generation = build_sample_generation(
        reason, output_tokens, Request(model, cap), input_tokens, reasoning_tokens, **metadata
    )
    return {"v": 1, "time": time or "2027-01-05T12:00:00Z", **msgspec.to_builtins(generation)}


def build_capped_records(lengths, limit, cap, reason="length", **options):
    """Return a journal line for each length. Lengths above `limit` are truncated to it, with `reason`."""
    return [
        build_journal_record(reason if length > limit else "stop", min(length, limit), cap, **options)
        for length in lengths
    ]


def assign_times(records):
    """Return copies of `records`, one minute apart from `START_TIME`."""
    return [
        record | {"time": (START_TIME + timedelta(minutes=index)).isoformat()}
        for index, record in enumerate(records)
    ]


def count_findings(group):
    """Return the affected count by finding type, for a group in the output of `--json`."""
    return {finding["kind"]: finding["count"] for finding in group["verdicts"]}
