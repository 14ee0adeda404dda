"""Describes the evidence for each finding type as text, with a next step."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from otel_stopreason._analysis.aggregation import sum_counts_by
from otel_stopreason._analysis.cap_history import CapReduction
from otel_stopreason._analysis.evidence import Evidence
from otel_stopreason._analysis.finding_type import FindingType
from otel_stopreason._analysis.limit_detection import JITTER, LengthDistribution
from otel_stopreason._analysis.phrasing import format_count, format_count_clause, format_numbers, join_words
from otel_stopreason._analysis.truncation_key import MAX_PROBE_CAP, NO_CAP, UNKNOWN_CAP, VARIOUS_CAPS
from otel_stopreason._analysis.unreported_limits import MIN_DISPERSED_LENGTHS
from otel_stopreason._generation import Cause, Outcome
from otel_stopreason._sources.timestamps import format_timestamp

USAGE_HINT = (
    'For exact counts on streams, turn usage on: send stream_options={"include_usage": True} '
    "to Chat Completions, or set stream_usage=True in LangChain."
)
RAISE_CAP_ACTION = "raise the cap"
RUN_HINT = "`otel-stopreason run` records the cap that is sent, and the line that sent it."
_NO_EFFECT_TEXT = "No truncation here is attributed to it."


class Description(NamedTuple):
    """The text of a finding. `label` and `action` are short forms of `summary` and `next_step`."""

    label: str
    action: str
    summary: str
    next_step: str
    title: str | None = None
    """Replaces the title of the finding type."""


def describe_cap_reduction(reduction: CapReduction) -> str:
    """Return a sentence that gives both caps, the time, and the model or prompt version."""
    variant_fields = (("model", reduction.model), ("prompt version", reduction.prompt_version))
    variant = join_words([f"{field} {name}" for field, name in variant_fields if name])
    caveat = " These generations have no endpoint, so the caps may belong to two jobs." * reduction.suspected
    return (
        f"The cap was lowered from {reduction.old_cap} to {reduction.new_cap} at "
        f"{format_timestamp(reduction.time)}{f', for {variant}' if variant else ''}.{caveat}"
    )


def select_cap_reduction(evidence: Evidence) -> CapReduction:
    """Return the reduction whose cap truncated the most responses, or the latest of those."""
    reductions = evidence.attribution.cap_reductions
    return max(reductions, key=lambda reduction: (evidence.sent_caps[reduction.new_cap], reduction.time))


def _format_truncated_clause(evidence: Evidence) -> str:
    clause = f"{format_count_clause(evidence.count)} truncated"
    if median_estimate := evidence.get_median_estimate():
        clause += f" at an estimated {median_estimate} tokens"
        return f"{clause} (the median; these responses have no usage)"
    return f"{clause} at {format_numbers(evidence.lengths)} tokens" if evidence.lengths else clause


def _format_limit_label(label: str, evidence: Evidence) -> str:
    if median_estimate := evidence.get_median_estimate():
        return f"{label} at ~{median_estimate} (estimate)"
    majority_length = evidence.get_majority_length()
    return f"{label} at {majority_length}" if majority_length else label


def _describe_dispersion(evidence: Evidence) -> str:
    if len(evidence.lengths) < MIN_DISPERSED_LENGTHS or evidence.attribution.output_limits:
        return ""
    return " They have no common length, which suggests a timeout or a full context window."


def _describe_unreported(evidence: Evidence) -> str:
    if evidence.estimated_limit:
        return (
            f" {evidence.estimated_limit.count:,} of them have a normal stop reason, and are only suspected "
            "from their equal estimates. They do not count as truncated in the totals."
        )
    count = sum(limit.count for limit in evidence.unreported)
    if not count:
        return ""
    subject = "them" if count == evidence.count else f"{count:,} of them"
    if evidence.aggregator.count_outcomes()[Outcome.UNEXPECTED] >= count:
        text = (
            f" No known stop reason marks {subject} as truncated, but too many have that length for chance."
        )
    else:
        text = (
            f" The provider reported a normal stop for {subject}, but too many have that length for chance."
        )
    max_limit = max(limit.tokens for limit in evidence.unreported)
    max_completed = max(evidence.attribution.lengths.completed, default=0)
    if evidence.finding_type is not FindingType.CONTEXT_WINDOW and max_completed > max_limit + JITTER:
        text += " Other responses are longer, so the limit covers only part of the traffic or of the period."
    return text


def _describe_cap_lowered(evidence: Evidence) -> Description | None:
    reductions = evidence.attribution.cap_reductions
    if not reductions:
        return None
    reduction = select_cap_reduction(evidence)
    sentences = []
    for cap_reduction in reductions:
        sentences.append(describe_cap_reduction(cap_reduction))
        if cap_reduction.restored_time:
            sentences.append(
                f"It was back at {cap_reduction.old_cap} "
                f"after {format_timestamp(cap_reduction.restored_time)}."
            )
    sentences.append(
        f"{format_count_clause(evidence.count)} truncated at the lower cap.{_describe_unreported(evidence)}"
        if evidence.count
        else _NO_EFFECT_TEXT
    )
    action = f"{'if one job, ' * reduction.suspected}restore the cap of {reduction.old_cap}"
    return Description(
        f"cap lowered from {reduction.old_cap} to {reduction.new_cap}{' (suspected)' * reduction.suspected}",
        "none: already restored" if reduction.restored_time else action,
        " ".join(sentences),
        "If the change was not intended, look at what was deployed then: a clamp, a per-model limit table "
        "with a fallback, or a library default.",
    )


def _describe_cap_mismatch(evidence: Evidence) -> Description | None:
    mismatches = {
        (sent_cap, configured_cap): count
        for (sent_cap, configured_cap), count in evidence.aggregator.cap_counts.items()
        if configured_cap and sent_cap not in (UNKNOWN_CAP, configured_cap)
    }
    if not mismatches and not evidence.count:
        return None
    configured_caps = evidence.configured_caps + sum_counts_by(lambda caps: caps[1], mismatches)
    configured_text = f"configured {format_numbers(configured_caps) if configured_caps else 'cap'}"
    # In a journal without `cap_known`, only truncated lines distinguish an unknown cap from an absent one.
    if evidence.has_unknown_cap and all(key.sent_cap != NO_CAP for key in evidence.truncations):
        mismatches = {caps: count for caps, count in mismatches.items() if caps[0] != NO_CAP}
    if not mismatches and evidence.has_unknown_cap:
        return Description(
            f"{_format_limit_label('limit', evidence)}, {configured_text}",
            "find what sets that limit",
            f"{_format_truncated_clause(evidence)}, not at the {configured_text}. "
            "This source does not record the cap of these requests, so either your code or a library "
            "changed it, or there is a limit downstream.",
            f"Look for that number in clamps, per-model limit tables and library defaults. {RUN_HINT}",
        )
    sent_caps = sum_counts_by(lambda caps: caps[0], mismatches) or sum_counts_by(
        lambda key: key.sent_cap, evidence.truncations
    )
    uncapped_count, various_count = sent_caps.pop(NO_CAP, 0), sent_caps.pop(VARIOUS_CAPS, 0)
    changes = []
    if sent_caps or various_count:
        caps = "varying caps" if various_count else f"a cap of {format_numbers(sent_caps)}"
        changes.append(
            f"{format_count_clause(sent_caps.total() + various_count, 'request')} sent with {caps}"
        )
    if uncapped_count:
        changes.append(f"{format_count_clause(uncapped_count, 'request')} sent with no cap")
    effect_text = (
        f"{_format_truncated_clause(evidence)} as a result.{_describe_unreported(evidence)}"
        if evidence.count
        else _NO_EFFECT_TEXT
    )
    sent_cap_text = (
        f"cap {format_numbers(sent_caps)}" if sent_caps else "varying caps" if various_count else "no cap"
    )
    return Description(
        f"{sent_cap_text}, {configured_text}",
        "find what changes the cap",
        f"Your code or a library changed the cap: {join_words(changes)}, not the {configured_text}. "
        f"{effect_text}",
        "Trace the cap from the configuration to the request: look for a clamp, a per-model limit table "
        "with a fallback, or a wrapper that drops or renames the parameter.",
    )


def _describe_provider_default(evidence: Evidence) -> Description:
    return Description(
        _format_limit_label("provider default", evidence),
        "send a cap",
        f"{_format_truncated_clause(evidence)}. The request had no cap, so the default of the provider or "
        f"server applied.{_describe_dispersion(evidence)}",
        "Send a cap explicitly. If you believe you do, check that the parameter reaches the request. "
        "On your own server, raise its output limit.",
    )


def _describe_reasoning_budget(evidence: Evidence) -> Description:
    return Description(
        "reasoning used up the cap",
        "lower the reasoning effort",
        f"{_format_truncated_clause(evidence)}. Reasoning took most or all of the output tokens.",
        "Lower the reasoning effort or thinking budget, or raise the cap to hold reasoning and text.",
    )


def _describe_repetition(evidence: Evidence) -> Description:
    confirmed_count = sum(
        key_count for key, key_count in evidence.truncations.items() if key.recorded_cause is Cause.REPETITION
    )
    summary = f"{_format_truncated_clause(evidence)}. "
    if confirmed_count == evidence.count:
        summary += "The output ended in a loop of repeated text."
    else:
        p95_tokens = LengthDistribution(evidence.attribution.lengths.completed).get_quantile(0.95)
        summary += f"{confirmed_count:,} ended in a loop. The others" if confirmed_count else "They"
        summary += (
            f" were not checked for loops, but 95% of the complete responses have at most {p95_tokens} "
            "tokens, so repetition is suspected. Open one of them to confirm it."
        )
    return Description(
        "repetition" if confirmed_count else "suspected repetition",
        "fix the prompt or sampling" if confirmed_count else "open one; look for a loop",
        summary,
        "Change the prompt, the model, the temperature or the repetition penalty, or add a stop sequence. "
        "A higher cap only makes a loop longer.",
        title=None if confirmed_count else "The output probably repeats until it is truncated",
    )


def _describe_hidden_limit(evidence: Evidence) -> Description:
    sent_caps = evidence.sent_caps or evidence.aggregator.count_sent_caps()
    summary = _format_truncated_clause(evidence)
    summary += f", although the sent cap was {format_numbers(sent_caps)}." if sent_caps else "."
    summary += _describe_unreported(evidence)
    if not sent_caps and any(sent_cap == UNKNOWN_CAP for sent_cap, _ in evidence.aggregator.cap_counts):
        summary += " This source does not record the sent cap, so the limit may be that cap."
    return Description(
        _format_limit_label("hidden limit", evidence),
        "check the gateway's limit",
        summary + _describe_dispersion(evidence),
        "Check the output limit of each gateway, proxy and server on the path, and the model's own maximum. "
        f"Raising your cap will not help.{f' {USAGE_HINT}' if evidence.estimates else ''}",
    )


def _describe_context_window(evidence: Evidence) -> Description:
    counts_by_total = {
        limit.tokens: limit.count for limit in evidence.attribution.context_limits
    } or evidence.lengths
    condition = (
        f"input plus output reached {format_numbers(counts_by_total)} tokens"
        if counts_by_total
        else "the context was full"
    )
    return Description(
        "context window full",
        "shorten the prompt",
        f"{format_count_clause(evidence.count)} truncated when {condition}.{_describe_unreported(evidence)}",
        "Shorten the prompt or the history, or use a larger context window. Raising the cap will not help.",
    )


def _describe_unexplained_truncation(evidence: Evidence) -> Description:
    if not evidence.has_unknown_cap and evidence.has_only_summed_counts():
        return Description(
            "truncated, cause unknown",
            "test with one choice",
            f"{_format_truncated_clause(evidence)}. Each token count is the sum over several choices, so it "
            "is unknown whether they stopped at the sent cap or at a lower limit.",
            "Send some of these requests with one choice, so that the token count is the output length.",
        )
    if not evidence.has_unknown_cap:
        return Description(
            "truncated, cause unknown",
            "turn usage on" if evidence.estimates else "record token counts",
            f"{_format_truncated_clause(evidence)}. Without exact token counts, it is unknown whether they "
            "stopped at the sent cap or at a lower limit.",
            USAGE_HINT if evidence.estimates else f"Record the output token count. {USAGE_HINT}",
        )
    if not evidence.lengths:
        explanation = " This source records neither their exact lengths nor their sent cap."
    elif dispersion_text := _describe_dispersion(evidence):
        explanation = f"{dispersion_text} The cap may also vary per request."
    else:
        explanation = (
            " This source does not record the cap of these requests, so that may or may not be yours."
        )
    hint = "" if evidence.configured_caps else "Give the cap that you configured with --configured-cap. "
    return Description(
        _format_limit_label("unknown limit", evidence),
        "record the sent cap" if evidence.configured_caps else "give --configured-cap",
        f"{_format_truncated_clause(evidence)}.{explanation}",
        hint + RUN_HINT,
    )


def _describe_long_output(evidence: Evidence) -> Description:
    caps = evidence.sent_caps or evidence.configured_caps or evidence.lengths
    cap_text = "cap" + (f" of {format_numbers(caps)}" if caps else "")
    is_configured = bool(caps) and caps.keys() == evidence.configured_caps.keys()
    summary = (
        f"{format_count_clause(evidence.count)} longer than the {'configured ' * is_configured}{cap_text}."
    )
    if evidence.is_probe():
        return Description(
            f"probe or classifier ({cap_text})",
            "none, if intended",
            f"{summary} Such a small cap usually belongs to a health check or a classifier.",
            "If these responses must finish, raise the cap.",
        )
    next_step = (
        "If that is too many, raise the cap, ask for shorter responses, or continue the truncated ones."
    )
    if not evidence.configured_caps and not evidence.unreported:
        next_step += " If you did not choose that cap, a library set it."
    if unmeasured_count := evidence.count - evidence.lengths.total():
        summary += f" {unmeasured_count:,} of them have no exact length, so a lower limit is not ruled out."
        next_step += f" {USAGE_HINT}" if evidence.estimates else ""
    label = f"{cap_text} reached" if len(caps) == 1 else "cap reached"
    summary += _describe_unreported(evidence)
    if probe_count := evidence.count_probes():
        summary += (
            f" {probe_count:,} of them had a cap of {MAX_PROBE_CAP} or less, which usually belongs to a "
            "health check or a classifier."
        )
    if raised_cap := evidence.find_raised_cap():
        return Description(
            label,
            f"none: already raised to {raised_cap}",
            f"{summary} The cap has since been raised to {raised_cap}.",
            "Use --since to diagnose only the period with the higher cap.",
        )
    return Description(label, RAISE_CAP_ACTION, summary, next_step)


def _describe_cap_ignored(evidence: Evidence) -> Description:
    aggregator = evidence.aggregator
    sent_caps = aggregator.sent_cap_overruns + evidence.sent_caps
    caps = sent_caps or aggregator.configured_cap_overruns
    is_configured = bool(caps) and not sent_caps
    summary = f"{format_count(evidence.count)} exceeded the {'configured' if is_configured else 'sent'} cap"
    summary += f" of {format_numbers(caps)}" if caps else ""
    max_tokens = max([aggregator.max_overrun_tokens, *evidence.lengths])
    summary += f", with up to {max_tokens} tokens." if max_tokens else "."
    if is_configured:
        summary += " Either it was not sent, or the server ignores it."
    if truncated_count := evidence.truncations.total():
        summary += f" The server's own limit then truncated {truncated_count:,}."
    return Description(
        "cap ignored",
        "check the cap's field name",
        summary,
        "Check which field this server reads (max_tokens, max_completion_tokens, max_output_tokens, "
        "num_predict). With server-side tools, the cap may apply to each step and not to the total.",
    )


def _format_outcome_counts(evidence: Evidence) -> str:
    return join_words([f"{count:,} {outcome}" for outcome, count in evidence.outcome_counts.most_common()])


def _format_outcome_label(outcome_counts: Counter[Outcome]) -> str:
    return ", ".join(outcome.value for outcome, _ in outcome_counts.most_common())


def _describe_broken_stream(evidence: Evidence) -> Description:
    return Description(
        _format_outcome_label(evidence.outcome_counts),
        "check timeouts; retry",
        f"{format_count(evidence.count)} ended with an error or without a stop reason, so the output is "
        f"incomplete: {_format_outcome_counts(evidence)}.",
        "Check the timeouts of proxies and load balancers, and the provider's status. Retry these calls.",
    )


def _describe_empty_output(evidence: Evidence) -> Description:
    return Description(
        "empty output",
        "detect it and retry",
        f"{format_count(evidence.count)} had a normal stop reason but no text, tool call or other output.",
        "Treat an empty response as an error, as text_or_raise does, and retry it. Check whether the "
        "conversation ends with a tool result or an assistant message that leaves the model nothing to add.",
    )


def _describe_other_stop(evidence: Evidence) -> Description:
    has_unknown_reason = Outcome.UNEXPECTED in evidence.outcome_counts
    problem_text = (
        "had no known normal stop reason" if has_unknown_reason else "stopped abnormally, not at a limit"
    )
    return Description(
        _format_outcome_label(evidence.outcome_counts),
        "handle these outcomes",
        f"{format_count(evidence.count)} {problem_text}: {_format_outcome_counts(evidence)}.",
        "Handle these outcomes in the application. The stop reasons show what the provider reported.",
    )


def _describe_recovered(evidence: Evidence) -> Description:
    return Description(
        "recovered by a retry",
        "none required",
        f"{_format_truncated_clause(evidence)}, and a retry or continuation then ended normally. "
        "Recovered truncations do not count toward --fail-above.",
        "Each recovery costs an extra request, so check the first cap if recoveries are frequent.",
    )


DESCRIBERS: dict[FindingType, Callable[[Evidence], Description | None]] = {
    FindingType.PROVIDER_DEFAULT: _describe_provider_default,
    FindingType.REASONING_BUDGET: _describe_reasoning_budget,
    FindingType.REPETITION: _describe_repetition,
    FindingType.HIDDEN_LIMIT: _describe_hidden_limit,
    FindingType.CONTEXT_WINDOW: _describe_context_window,
    FindingType.UNEXPLAINED_TRUNCATION: _describe_unexplained_truncation,
    FindingType.LONG_OUTPUT: _describe_long_output,
    FindingType.CAP_LOWERED: _describe_cap_lowered,
    FindingType.CAP_MISMATCH: _describe_cap_mismatch,
    FindingType.CAP_IGNORED: _describe_cap_ignored,
    FindingType.BROKEN_STREAM: _describe_broken_stream,
    FindingType.EMPTY_OUTPUT: _describe_empty_output,
    FindingType.OTHER_STOP: _describe_other_stop,
    FindingType.RECOVERED: _describe_recovered,
}
"""The function that describes each type. The order breaks ties between findings with equal counts."""
