"""Recording rules for the values that alerts compare with: thresholds, and each endpoint's history."""

import re

from otel_stopreason._config import build_pattern_regex
from otel_stopreason._metrics import GENERATIONS, SENT_CAP_TOKENS, SENT_CAPS
from otel_stopreason._monitoring.promql import (
    IS_DECLINED,
    Rule,
    build_increase_sum,
    build_recording_rule,
    build_selector,
    format_label_list,
    quote_string,
)
from otel_stopreason._monitoring.ratio_condition import DEFAULT_MARGIN, JUMP_MARGIN
from otel_stopreason._monitoring.recorded_series import (
    CAP_LOWERED_FROM,
    DECLINED_THRESHOLD,
    ENDPOINT_EVENTS,
    ENDPOINT_GENERATIONS,
    PREVIOUS_CAP,
    PROCESS_COUNT,
    SENT_CAP,
    SERVICE_GENERATIONS,
    TRUNCATION_MARGIN,
    TRUNCATION_THRESHOLD,
    VERSION_BASELINE,
    VERSION_FIRST_USED,
    VERSION_LAST_USED,
    VERSION_THRESHOLD,
)
from otel_stopreason._monitoring.settings import EndpointThreshold, Settings
from otel_stopreason._monitoring.window_rules import HAS_PROMPT_VERSION, IS_NOT_PROBE

MAX_DECLINED_THRESHOLD = 0.5
"""The upper bound of the history-based threshold, so that an always-filtered endpoint alerts."""

_REFUSAL_HISTORY = "6d"  # Seven days of per-minute samples exceed the sample limit of `promtool test rules`.
_CAP_HISTORY, _CAP_HISTORY_OFFSET = "3d", "3m"
_MIN_CAP_HISTORY_COUNT = 20
_NEW_VERSION_SECONDS = 3 * 86400
_ACTIVE_ENDPOINTS = build_selector(ENDPOINT_GENERATIONS, 'window="1d"')


def build_usage_rules(settings: Settings) -> list[Rule]:
    """Return the rules that record which services, prompt versions and caps are in use."""
    version_labels = (*settings.endpoint_labels, "prompt_version")
    service_count = build_increase_sum(GENERATIONS, "1h", settings.service_labels)
    version_count = build_increase_sum(GENERATIONS, "", version_labels, HAS_PROMPT_VERSION)
    cap_sum, cap_count = (
        build_increase_sum(metric, "", get_cap_labels(settings), 'cap!="other"')
        for metric in (SENT_CAP_TOKENS, SENT_CAPS)
    )
    return [
        build_recording_rule(SERVICE_GENERATIONS, f"{service_count}\nor 0 * {PROCESS_COUNT}"),
        build_recording_rule(VERSION_LAST_USED, f"0 * ({version_count} > 0) + time()"),
        build_recording_rule(SENT_CAP, f"{cap_sum}\n/ ({cap_count} > 0)"),
    ]


def build_refusal_history_rules(settings: Settings) -> list[Rule]:
    """Return the rules that read days of refusal counts, for a longer evaluation interval."""
    max_threshold = max(MAX_DECLINED_THRESHOLD, settings.declined)

    def build_threshold(labels: tuple[str, ...], *matchers: str) -> str:
        generation_query, declined_query = (
            build_increase_sum(GENERATIONS, _REFUSAL_HISTORY, labels, *matchers, outcome, offset="30m")
            for outcome in ("", IS_DECLINED)
        )
        return f"""\
# Twice the upper confidence bound of the past ratio.
clamp(
  2 * (sqrt(
    {declined_query}
    or 0 * {generation_query}
  ) + 1) ^ 2
  / {generation_query},
  {settings.declined}, {max_threshold}
)"""

    fallback_threshold = f"0 * sum without (window) ({_ACTIVE_ENDPOINTS}) + {max_threshold}"
    return [
        build_recording_rule(
            DECLINED_THRESHOLD, f"{build_threshold(settings.endpoint_labels)}\nor {fallback_threshold}"
        ),
        build_recording_rule(
            VERSION_BASELINE,
            build_threshold((*settings.endpoint_labels, "prompt_version"), HAS_PROMPT_VERSION),
        ),
        build_recording_rule(VERSION_FIRST_USED, f"min_over_time({VERSION_LAST_USED}[{_REFUSAL_HISTORY}])"),
    ]


def build_threshold_rules(settings: Settings) -> list[Rule]:
    """Return the rules for the truncation and prompt version thresholds, and for the previous cap."""
    return [
        build_recording_rule(TRUNCATION_THRESHOLD, _build_truncation_threshold(settings)),
        build_recording_rule(VERSION_THRESHOLD, _build_version_threshold(settings)),
        build_recording_rule(PREVIOUS_CAP, _build_previous_cap(settings)),
    ]


def build_change_rules() -> list[Rule]:
    """Return the rules that compare an endpoint with its recent history."""
    return [
        build_recording_rule(TRUNCATION_MARGIN, _build_truncation_margin()),
        build_recording_rule(CAP_LOWERED_FROM, _build_cap_lowered_from()),
    ]


def get_cap_labels(settings: Settings) -> tuple[str, ...]:
    """Return the labels of `SENT_CAP`."""
    return (*settings.endpoint_labels, "model", "prompt_version", "cap")


def build_endpoint_selectors(threshold: EndpointThreshold) -> list[str]:
    """Return selectors for the endpoints that `threshold` matches among those seen in the last day."""
    regex = build_pattern_regex(threshold.pattern)
    # As in `Config.find_endpoint`, `*` and `POST *` match every endpoint except an unnamed one.
    if re.fullmatch(regex, ""):
        regex = ".+"
    service_matchers = [""]
    if threshold.service is not None:
        # OTLP receivers write `job` as `<service.namespace>/<service.name>`.
        job_regex = f"(.+/)?{re.escape(threshold.service)}"
        service_matchers = [
            f"service_name={quote_string(threshold.service)}",
            f'service_name="", job=~{quote_string(job_regex)}',
        ]
    return [
        build_selector(
            ENDPOINT_GENERATIONS, 'window="1d"', service_matcher, f"endpoint=~{quote_string(regex)}"
        )
        for service_matcher in service_matchers
    ]


def _build_truncation_threshold(settings: Settings) -> str:
    query_terms = [
        f"0 * {selector} + {threshold.ratio}"
        for threshold in settings.endpoint_thresholds
        for selector in build_endpoint_selectors(threshold)
    ]
    first_match = "\n  or ".join([*query_terms, f"0 * {_ACTIVE_ENDPOINTS} + {settings.truncated}"])
    return f"sum without (window) (\n  {first_match}\n)"


def _build_truncation_margin() -> str:
    generation_selector = build_selector(ENDPOINT_GENERATIONS, 'window="6h"')
    event_selector = build_selector(ENDPOINT_EVENTS, 'signal="truncated"', 'window=~"45m|6h"')
    return f"""\
# The ratio was below half the threshold 45 minutes ago, so a high ratio is a real increase.
0 * {TRUNCATION_THRESHOLD} + {JUMP_MARGIN}
and ignoring (window) {generation_selector} offset 45m > 0
unless ignoring (signal, window)
  {event_selector} offset 45m
  / ignoring (signal) {ENDPOINT_GENERATIONS} offset 45m
  > ignoring (signal, window) group_left () {TRUNCATION_THRESHOLD} / 2
or 0 * sum without (window) ({_ACTIVE_ENDPOINTS}) + {DEFAULT_MARGIN}"""


def _build_version_threshold(settings: Settings) -> str:
    latest_first_used = (
        f"ignoring (prompt_version) group_left () max without (prompt_version) ({VERSION_FIRST_USED})"
    )
    return f"""\
# A recently introduced prompt version uses the baseline of the preceding version.
0 * (({VERSION_FIRST_USED} == {latest_first_used}) > time() - {_NEW_VERSION_SECONDS})
+ ignoring (prompt_version) group_left () max without (prompt_version) (
  {VERSION_BASELINE}
  and topk by {format_label_list(settings.endpoint_labels)} (1, {VERSION_FIRST_USED} < {latest_first_used})
)"""


def _build_previous_cap(settings: Settings) -> str:
    labels = (*settings.endpoint_labels, "model")
    cap_history = f"{build_selector(SENT_CAP, IS_NOT_PROBE)}[{_CAP_HISTORY}] offset {_CAP_HISTORY_OFFSET}"
    cap_count = build_increase_sum(SENT_CAPS, _CAP_HISTORY, labels, IS_NOT_PROBE, offset=_CAP_HISTORY_OFFSET)
    return (
        f"min without (prompt_version, cap) (min_over_time({cap_history}))\n"
        f"and {cap_count} >= {_MIN_CAP_HISTORY_COUNT}"
    )


def _build_cap_lowered_from() -> str:
    sent_cap = f"last_over_time({build_selector(SENT_CAP, IS_NOT_PROBE)}[5m])"
    return f"""\
(
  0 * {sent_cap} + ignoring (prompt_version, cap) group_left () {PREVIOUS_CAP}
  # A new model is compared with the endpoint's other models.
  or 0 * {sent_cap} + ignoring (model, prompt_version, cap) group_left () min without (model) ({PREVIOUS_CAP})
) > {sent_cap}"""
