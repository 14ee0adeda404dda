"""Colors, variables, columns and panels that several dashboards share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_stopreason._generation import Outcome
from otel_stopreason._metrics import GENERATIONS, OUTPUT_TOKENS, START_TIME
from otel_stopreason._monitoring.dashboards.panels import (
    COUNT,
    RATIO,
    Column,
    Json,
    build_graph,
    build_heatmap,
    build_stat,
    build_variable,
    format_label_title,
)
from otel_stopreason._monitoring.dashboards.queries import RECENT_WINDOW, STEP, Scope, build_variable_matchers
from otel_stopreason._monitoring.promql import (
    IS_DECLINED,
    IS_EMPTY,
    IS_INTERRUPTED,
    IS_TRUNCATED,
    build_selector,
    get_increase_series,
)
from otel_stopreason._monitoring.recorded_series import PROCESS_COUNT
from otel_stopreason._monitoring.settings import Settings


class OutcomeGroup(NamedTuple):
    """Outcomes that the dashboards show as one ratio."""

    title: str
    matcher: str
    description: str


TRUNCATED = OutcomeGroup(
    "Truncated", IS_TRUNCATED, "that were truncated, including recovered ones and probes"
)
EMPTY = OutcomeGroup("Empty", IS_EMPTY, "with a normal stop reason and no output")
REFUSED = OutcomeGroup("Refused", IS_DECLINED, "refused by the model or stopped by a filter")
INTERRUPTED = OutcomeGroup(
    "Interrupted", IS_INTERRUPTED, "that ended without a stop reason, or with an error"
)
OUTCOME_GROUPS = (TRUNCATED, EMPTY, REFUSED, INTERRUPTED)

RECENT_TITLE = "Last 10 minutes"
SENT_CAP_DESCRIPTION = "The mean cap in each step. Retries and requests without a cap are excluded."

OUTCOME_COLORS = {
    Outcome.COMPLETE.value: "green",
    Outcome.STOP_SEQUENCE.value: "light-green",
    Outcome.TOOL_CALL.value: "dark-green",
    Outcome.PAUSED.value: "super-light-green",
    Outcome.TRUNCATED.value: "red",
    Outcome.CONTEXT_EXCEEDED.value: "dark-red",
    Outcome.EMPTY.value: "orange",
    Outcome.REFUSED.value: "purple",
    Outcome.FILTERED.value: "super-light-purple",
    Outcome.MALFORMED.value: "yellow",
    Outcome.FAILED.value: "dark-blue",
    Outcome.INTERRUPTED.value: "light-blue",
    Outcome.ABANDONED.value: "gray",
    Outcome.UNEXPECTED.value: "brown",
}
"""Normal outcomes are green and truncations are red, in every panel."""


def build_label_variables(labels: Sequence[str]) -> list[Json]:
    """Return a variable for each of `labels`, whose options depend on the variables before it."""
    series = get_increase_series(GENERATIONS)
    return [
        build_variable(label, label, build_selector(series, build_variable_matchers(labels[:index])))
        for index, label in enumerate(labels)
    ]


def format_legend(labels: Iterable[str]) -> str:
    """Return a legend format that shows the values of `labels`."""
    return " ".join(f"{{{{{label}}}}}" for label in labels)


def build_endpoint_url(settings: Settings) -> str:
    """Return the URL that opens a table row's endpoint in the endpoint dashboard."""
    url_parameters = "&".join(
        f"var-{label}=${{__data.fields.{label}:percentencode}}" for label in settings.endpoint_labels
    )
    # Grafana percent-decodes a link twice, which corrupts `+`, `%`, `&` and `#` in a value. It leaves the
    # link unchanged if decoding fails, and the incomplete escape in the fragment makes it fail.
    return f"/d/stopreason-endpoint?{url_parameters}&${{datasource:queryparam}}&${{__url_time_range}}#%"


def build_service_columns(settings: Settings) -> list[Column]:
    """Return a column for each service label. Grafana omits those that no series has."""
    return [Column(format_label_title(label), label=label) for label in settings.service_labels]


def build_recent_stats(scope: Scope) -> list[Json]:
    """Return panels with the generation count and each outcome group's ratio, in `RECENT_WINDOW`."""
    generation_count = scope.sum_counts(GENERATIONS, RECENT_WINDOW)
    return [
        build_stat("Generations", "The number of generations.", generation_count, COUNT),
        *[
            build_stat(
                group.title,
                f"The ratio of generations {group.description}.",
                scope.compute_ratio(group.matcher, RECENT_WINDOW),
                RATIO,
                decimals=1,
            )
            for group in OUTCOME_GROUPS
        ],
    ]


def build_outcome_graph(scope: Scope) -> Json:
    """Return a graph of the number of generations by outcome."""
    queries = {"{{outcome}}": f"{scope.sum_counts(GENERATIONS, STEP, ['outcome'])} > 0"}
    return build_graph("Outcomes", "The number of generations in each step.", queries, COUNT, OUTCOME_COLORS)


def build_token_heatmap(title: str, scope: Scope) -> Json:
    """Return a heatmap of output lengths."""
    description = "Generations per minute by output length. A limit appears as a flat top edge."
    return build_heatmap(title, description, scope.sum_buckets(OUTPUT_TOKENS), "none")


def build_process_stat(settings: Settings) -> Json:
    """Return a panel that distinguishes missing recording rules from a service that reports no metrics."""
    scope = Scope(build_variable_matchers(settings.service_labels))
    raw_start_times = scope.select_series(START_TIME.series)
    threshold_steps = [{"color": "red", "value": None}, {"color": "text", "value": 1}]
    return build_stat(
        "Reporting processes",
        "The number of instrumented processes. The dashboards need the rules of alerts/rules.yml.",
        f"sum({scope.select_series(PROCESS_COUNT)}) or (vector(0) unless on () {raw_start_times})",
        COUNT,
        noValue="Rules not loaded",
        thresholds={"mode": "absolute", "steps": threshold_steps},
    )
