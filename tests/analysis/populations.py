"""Seeded traffic of varied size and distribution, either healthy or with one injected cause."""

import math
import random
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from otel_stopreason._analysis.cap_recommendation import recommend_cap
from otel_stopreason._analysis.diagnosis import DiagnosisOptions, diagnose
from otel_stopreason._analysis.findings import Severity
from otel_stopreason._analysis.statistics import LengthSample
from otel_stopreason._generation import Cause, Generation, Outcome
from otel_stopreason._protocol.state import Request
from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.row import Row
from tests.support.journal_samples import START_TIME, build_sample_generation

UNREACHED_CAP = 1_000_000
MIN_AFFECTED_COUNT = 10
MAX_ESTIMATE_ERROR = 0.08
"""The largest standard deviation of a length estimate, as a ratio of the true length."""
SMOOTH_SHAPES = ("lognormal", "normal", "gamma", "uniform", "bimodal", "pareto", "with a constant response")
FIXED_FORMAT_SHAPES = ("labels", "one length", "template", "list items", "constant responses")
INJECTED_CAUSES = {
    "clamp": "cap_mismatch",
    "clamp, cap not recorded": "cap_mismatch",
    "no cap": "provider_default",
    "reasoning": "reasoning_budget",
    "gateway": "hidden_limit",
    "gateway, normal reason": "hidden_limit",
    "gateway, no usage": "hidden_limit",
    "gateway, normal reason, no usage": "hidden_limit",
    "context": "context_window",
    "context, normal reason": "context_window",
    "ignored cap": "cap_ignored",
    "low cap": "long_answers",
    "lowered over time": "cap_lowered",
    "lowered for a new model": "cap_lowered",
    "lowered for a canary prompt": "cap_lowered",
    "loops": "repetition",
    "loops, text not recorded": "repetition",
    "empty": "empty_output",
    "retried": "recovered",
}
HEALTHY_VARIANTS = (
    "one cap",
    "no usage",
    "cap per request",
    "cap tiers",
    "cap tiers per session",
    "cap per model",
    "raised cap",
)
_ROW_FIELDS = {*Row.__struct_fields__} & {*Generation.__struct_fields__} - {"generation_id"}
"""A `generation_id` would mark the text of the row as checked for loops."""


class Population(NamedTuple):
    """The rows of one endpoint, and how many of them the injected cause affects."""

    rows: list
    affected_count: int


def sample_log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def sample_output_lengths(rng, shape, size):
    scale, dispersion = sample_log_uniform(rng, 80, 3000), rng.uniform(0.15, 1.0)
    constant_length = rng.randint(8, int(scale * 1.3))
    short_lengths = [rng.randint(1, 90) for _ in range(rng.randint(2, 6))]
    item_length, max_items = rng.randint(4, 30), rng.randint(3, 20)
    sample_length = {
        "lognormal": lambda: rng.lognormvariate(math.log(scale), dispersion),
        "normal": lambda: abs(rng.gauss(scale, scale * dispersion / 2)),
        "gamma": lambda: rng.gammavariate(1 / dispersion**2, scale * dispersion**2),
        "uniform": lambda: rng.uniform(scale * (1 - dispersion), scale * (1 + dispersion)),
        "bimodal": lambda: rng.lognormvariate(math.log(scale * rng.choice((0.15, 1))), dispersion / 2),
        "pareto": lambda: scale * rng.paretovariate(2 + 2 * dispersion),
        "with a constant response": lambda: (
            constant_length if rng.random() < 0.1 else rng.lognormvariate(math.log(scale), dispersion)
        ),
        "labels": lambda: rng.choices((1, 2, 3, 4), (1, 3, dispersion, 5 * dispersion))[0],
        "one length": lambda: short_lengths[0],
        "template": lambda: rng.gauss(20 + short_lengths[0] * 2, 3 * dispersion),
        "list items": lambda: short_lengths[0] + item_length * min(max_items, rng.randint(1, max_items + 4)),
        "constant responses": lambda: rng.choice(short_lengths),
    }[shape]
    return [min(UNREACHED_CAP // 2, max(1, round(sample_length()))) for _ in range(size)]


def sample_input_lengths(rng, size, is_varied=False):
    scale = sample_log_uniform(rng, 30, 6000)
    samplers = [
        lambda: rng.uniform(scale / 2, scale * 1.5),
        lambda: scale + rng.randint(0, 40),
        lambda: min(scale, rng.uniform(scale / 3, scale * 1.3)),
        lambda: scale,
    ]
    sample_length = rng.choice(samplers[:3] if is_varied else samplers)
    return [round(sample_length()) for _ in range(size)]


def build_row(reason, output_tokens, input_tokens, cap, *, cap_known=True, model="m", **options):
    """Return a row as the instrumentation records it, but with its text not checked for loops."""
    request = Request(model, cap if cap_known else None, cap_known=cap_known)
    generation = build_sample_generation(
        reason, output_tokens, request, input_tokens, endpoint="e", **options
    )
    return Row(1, **{name: getattr(generation, name) for name in _ROW_FIELDS})


def build_limited_row(length, input_tokens, limit, cap, reason="length", **options):
    return build_row(reason if length > limit else "stop", min(length, limit), input_tokens, cap, **options)


def remove_usage(rng, rows, is_exact=False):
    """Replace each token count with an estimate that has a common bias and its own error.

    The estimates are exact if `is_exact` is true, as for a server that sends one token per event.
    """
    estimate_bias, error = (
        (1, 0) if is_exact else (rng.uniform(0.85, 1.15), rng.uniform(0, MAX_ESTIMATE_ERROR))
    )
    for row in rows:
        row.estimated_output_tokens = max(1, round(row.output_tokens * estimate_bias * rng.gauss(1, error)))
        row.input_tokens = row.output_tokens = row.cause = None


def build_population(rng, rows, affected_count=0):
    """Assign increasing times to `rows`, and return them in ascending, descending or random order."""
    timestamp = START_TIME
    for row in rows:
        row.time = timestamp = timestamp + timedelta(seconds=rng.expovariate(1))
    return Population(rng.choice((rows, rows, rows[::-1], rng.sample(rows, len(rows)))), affected_count)


def generate_healthy_sample(seed):
    """Return traffic that no cap truncates. Its caps follow one of `HEALTHY_VARIANTS`."""
    rng = random.Random(f"healthy {seed}")
    sample_size, variant = sample_log_uniform(rng, 20, 5000), HEALTHY_VARIANTS[seed % len(HEALTHY_VARIANTS)]
    lengths = sample_output_lengths(rng, rng.choice(SMOOTH_SHAPES + FIXED_FORMAT_SHAPES), sample_size)
    input_lengths = sample_input_lengths(rng, sample_size)
    cap_tiers = [(max(lengths) // 256 + 2) * 256 * 2**exponent for exponent in range(rng.randint(2, 4))]
    weights = [rng.uniform(0.1, 1) for _ in cap_tiers]
    caps, models = [rng.choice((UNREACHED_CAP, None))] * sample_size, ["m"] * sample_size
    if variant == "cap per request":
        caps = [cap_tiers[0] + 10_000 - input_tokens for input_tokens in input_lengths]
    elif variant == "cap tiers per session":
        session_caps = rng.choices(cap_tiers, weights, k=sample_size)
        caps = [cap for cap in session_caps for _ in range(rng.randint(1, 12))][:sample_size]
    elif variant in ("cap tiers", "cap per model"):
        caps = rng.choices(cap_tiers, weights, k=sample_size)
        models = [f"m{cap}" for cap in caps] if variant == "cap per model" else models
    elif variant == "raised cap":
        caps = sorted(rng.choices(cap_tiers, weights, k=sample_size))
    rows = [
        build_row("stop", length, input_tokens, cap, model=model)
        for length, input_tokens, cap, model in zip(lengths, input_lengths, caps, models, strict=True)
    ]
    if variant == "no usage":
        remove_usage(rng, rows, is_exact=rng.random() < 0.5)
    return build_population(rng, rows)


def generate_faulty_sample(cause, seed):
    """Return traffic with the cause that the key `cause` of `INJECTED_CAUSES` names."""
    rng = random.Random(f"{cause} {seed}")
    sample_size, is_context = sample_log_uniform(rng, 40, 5000), cause.startswith("context")
    lengths = sample_output_lengths(rng, rng.choice(SMOOTH_SHAPES), sample_size)
    requests = list(zip(lengths, sample_input_lengths(rng, sample_size, is_varied=is_context), strict=True))
    if cause.startswith(("loops", "empty")):
        return inject_output_defect(rng, cause, requests)
    token_counts = sorted(map(sum, requests) if is_context else lengths)
    token_limit = token_counts[int(sample_size * (1 - sample_log_uniform(rng, 5, 600) / 1000))]
    if rng.random() < 0.6:  # Most real limits are round numbers.
        token_limit = round(token_limit / (rounding_step := rng.choice((50, 100, 128)))) * rounding_step
    token_limit = max(
        token_limit, max(input_tokens for _, input_tokens in requests) + 20 if is_context else 50
    )
    if cause.startswith("lowered"):
        return inject_lowered_cap(rng, cause, requests, token_limit)
    return inject_limit(rng, cause, requests, token_limit)


def inject_limit(rng, cause, requests, limit):
    rows, affected_count = [], 0
    cap = UNREACHED_CAP if cause.startswith(("gateway", "context")) else None if cause == "no cap" else limit
    if "no usage" in cause:
        cap = round(limit * rng.uniform(2, 16))
    for length, input_tokens in requests:
        max_length = limit - input_tokens if cause.startswith("context") else limit
        affected_count += length > max_length
        generation_options = {"reason": "stop"} if "normal reason" in cause else {}
        if cause.startswith("clamp"):
            generation_options = {"configured_cap": limit * 2, "cap_known": cause == "clamp"}
        elif cause == "reasoning":
            generation_options = {"reasoning_tokens": min(limit, round(length * rng.uniform(0.6, 0.95)))}
        elif cause == "ignored cap":
            max_length = length
        rows.append(build_limited_row(length, input_tokens, max_length, cap, **generation_options))
        if cause == "retried" and length >= limit:
            rows[-1].generation_id = f"id{len(rows)}"
            rows.append(build_row("stop", length, input_tokens, UNREACHED_CAP, retry_of=f"id{len(rows)}"))
    if "no usage" in cause:
        remove_usage(rng, rows, is_exact="normal reason" in cause)
    return build_population(rng, rows, affected_count)


def inject_lowered_cap(rng, cause, requests, new_cap):
    """Lower the cap during a rolling deployment. A canary keeps only a part of the traffic."""
    old_cap, change_index = round(new_cap * rng.uniform(1.2, 8)), len(requests) * rng.uniform(0.2, 0.8)
    rollout_length = 1 + len(requests) * rng.uniform(0, 0.1)
    final_ratio = rng.uniform(0.1, 0.5) if "canary" in cause else 1
    new_options = (
        {"model": "new"} if "model" in cause else {"prompt_version": "2"} if "canary" in cause else {}
    )
    rows, affected_count = [], 0
    for index, (length, input_tokens) in enumerate(requests):
        is_new = rng.random() < min(final_ratio, (index - change_index) / rollout_length)
        cap, generation_options = (new_cap, new_options) if is_new else (old_cap, {})
        affected_count += is_new and length > cap
        rows.append(build_limited_row(length, input_tokens, cap, cap, **generation_options))
    return build_population(rng, rows, affected_count)


def inject_output_defect(rng, cause, requests):
    """Make some responses empty, or make them repeat up to a cap that no other response reaches."""
    cap = round(max(length for length, _ in requests) * rng.uniform(3, 30))
    affected_ratio = sample_log_uniform(rng, 5, 200) / 1000
    rows, affected_count = [], 0
    for length, input_tokens in requests:
        is_affected = rng.random() < affected_ratio
        affected_count += is_affected
        is_loop = is_affected and cause != "empty"
        row = build_limited_row(cap + 1 if is_loop else length, input_tokens, cap, cap)
        if is_affected and cause == "empty":
            row.outcome, row.output_tokens = Outcome.EMPTY, 0
        elif is_affected and cause == "loops":
            row.cause, row.output_inspected = Cause.REPETITION, True
        rows.append(row)
    return build_population(rng, rows, affected_count)


def get_findings(population):
    """Return the findings of all groups that report a problem."""
    groups = diagnose(population.rows, ReadStatus(), DiagnosisOptions()).groups
    return [
        finding for group in groups for finding in group.findings if finding.severity is not Severity.NONE
    ]


def count_correct_findings(cause, seeds):
    """Return how many populations get the expected finding, and how many have enough affected rows."""
    populations = (generate_faulty_sample(cause, seed) for seed in seeds)
    results = [
        any(finding.type == INJECTED_CAUSES[cause] for finding in get_findings(population))
        for population in populations
        if population.affected_count >= MIN_AFFECTED_COUNT
    ]
    return sum(results), len(results)


def count_false_findings(seeds):
    """Return the number of healthy populations with any finding, by variant."""
    return Counter(
        HEALTHY_VARIANTS[seed % len(HEALTHY_VARIANTS)]
        for seed in seeds
        if get_findings(generate_healthy_sample(seed))
    )


def run_recommendation_trial(seed, target=0.01):
    """Return the recommendation for a truncated sample, and the true quantile from 30,000 lengths."""
    rng = random.Random(f"advice {seed}")
    lengths = sample_output_lengths(rng, rng.choice(SMOOTH_SHAPES), 30_000)
    observed_lengths, sorted_lengths = lengths[: sample_log_uniform(rng, 200, 5000)], sorted(lengths)
    cap = sorted_lengths[int(len(sorted_lengths) * (1 - sample_log_uniform(rng, 1, 300) / 1000))]
    sample = LengthSample(
        Counter(length for length in observed_lengths if length <= cap),
        Counter(cap for length in observed_lengths if length > cap),
    )
    return recommend_cap(sample, target), sorted_lengths[int(len(sorted_lengths) * (1 - target))]
