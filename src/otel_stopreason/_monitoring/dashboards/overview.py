"""The overview dashboard: the endpoints that currently exceed a threshold, and the causes."""

from otel_stopreason._metrics import ERRORS, GENERATIONS, RECOVERIES, WASTED_TOKENS, Metric
from otel_stopreason._monitoring.dashboards.common import (
    EMPTY,
    INTERRUPTED,
    RECENT_TITLE,
    REFUSED,
    OutcomeGroup,
    build_endpoint_url,
    build_label_variables,
    build_outcome_graph,
    build_process_stat,
    build_recent_stats,
    build_service_columns,
    format_legend,
)
from otel_stopreason._monitoring.dashboards.panels import (
    COUNT,
    NONE_RECORDED,
    RATIO,
    Column,
    Json,
    Row,
    Section,
    build_dashboard,
    build_graph,
    build_stat,
    build_table,
)
from otel_stopreason._monitoring.dashboards.queries import (
    RANGE,
    RECENT_WINDOW,
    STEP,
    Scope,
    build_variable_matchers,
    convert_value_to_label,
    fill_missing_rows,
    pin_to_range_end,
)
from otel_stopreason._monitoring.promql import IS_UNEXPECTED, build_selector, build_sum, format_label_list
from otel_stopreason._monitoring.recorded_series import (
    ALERT_PREFIX,
    CAP_LOWERED_FROM,
    DECLINED_THRESHOLD,
    ENDPOINT_EVENTS,
    ENDPOINT_GENERATIONS,
    PROCESS_COUNT,
    SENT_CAP,
    TRUNCATION_THRESHOLD,
)
from otel_stopreason._monitoring.settings import Settings
from otel_stopreason._monitoring.window_rules import IS_NOT_PROBE, build_unrecovered_count

_IS_RECENT_WINDOW = f'window="{RECENT_WINDOW}"'
_MAX_GRAPH_SERIES = 6


def build_overview_dashboard(settings: Settings) -> Json:
    """Return the dashboard `stopreason-overview`."""
    scope = Scope(build_variable_matchers(settings.endpoint_labels))
    service_scope = Scope(build_variable_matchers(settings.service_labels))
    health_queries = _HealthQueries(scope, settings)
    current_stats = [
        build_stat(
            "Unhealthy endpoints",
            "The number of endpoints with at least one affected generation more than their threshold allows.",
            f"count({health_queries.excess}) or 0 * sum({service_scope.select_series(PROCESS_COUNT)})",
            COUNT,
            red_from=1,
        ),
        *build_recent_stats(scope),
        build_process_stat(settings),
    ]
    count_graphs = [
        build_outcome_graph(scope),
        _build_count_graph(
            "Recoveries", "Truncations that a retry or continuation completed.", RECOVERIES, scope, settings
        ),
        _build_count_graph(
            "Wasted output tokens",
            "Output tokens of truncated or empty generations.",
            WASTED_TOKENS,
            scope,
            settings,
        ),
    ]
    error_stats = [
        build_stat(
            "Unexpected reasons",
            "The number of generations whose stop reason is unknown or missing.",
            scope.sum_counts_or_zero(GENERATIONS, RANGE, matcher=IS_UNEXPECTED),
            COUNT,
            red_from=1,
        ),
        build_stat(
            "Internal errors",
            ERRORS.description,
            service_scope.sum_counts_or_zero(ERRORS, RANGE),
            COUNT,
            red_from=1,
        ),
    ]
    current_rows = [
        Row(3, current_stats, (4, 3, 3, 3, 3, 3, 5)),
        Row(10, [_build_endpoint_table(health_queries, settings)]),
        Row(9, [_build_alert_table(scope, settings), _build_truncation_graph(scope, settings)], (14, 10)),
    ]
    range_rows = [
        Row(
            8, [_build_outcome_ratio_graph(group, scope, settings) for group in (EMPTY, REFUSED, INTERRUPTED)]
        ),
        Row(8, count_graphs),
        Row(3, error_stats),
    ]
    return build_dashboard(
        "overview",
        "Which endpoint is unhealthy now, and why.",
        build_label_variables(settings.endpoint_labels),
        [Section(RECENT_TITLE, current_rows), Section("Time range", range_rows)],
    )


class _HealthQueries:
    """Queries that compare each endpoint's signals with their thresholds, in the last `RECENT_WINDOW`.

    An endpoint's worst signal is the one with the highest excess: the affected generations minus the
    number that its threshold allows. Unlike a ratio, the excess does not rank 1 of 2 above 200 of 1,000.
    """

    def __init__(self, scope: Scope, settings: Settings) -> None:
        labels = settings.endpoint_labels
        endpoint_grouping = format_label_list(labels)
        signal_grouping = format_label_list([*labels, "signal"])

        def add_signal_label(query: str, name: str) -> str:
            return f'label_replace({query}, "signal", "{name}", "", "")'

        def select_events(name: str) -> str:
            return build_selector(ENDPOINT_EVENTS, _IS_RECENT_WINDOW, f'signal="{name}"')

        refusal_query = add_signal_label(
            f"{scope.sum_counts(GENERATIONS, RECENT_WINDOW, labels, REFUSED.matcher)} > 0", "refused"
        )
        event_selector = build_selector(ENDPOINT_EVENTS, _IS_RECENT_WINDOW)
        event_query = f"max by {signal_grouping} ({event_selector} or {refusal_query})"
        threshold_terms = [
            add_signal_label(TRUNCATION_THRESHOLD, "truncated"),
            add_signal_label(DECLINED_THRESHOLD, "refused"),
            f"0 * {select_events('interrupted')} + {settings.interrupted}",
            f"0 * {select_events('empty')} + {settings.empty}",
            f"0 * {select_events('malformed')} + {settings.malformed}",
        ]
        threshold_query = f"max by {signal_grouping} ({' or '.join(threshold_terms)})"
        generation_selector = scope.select_series(ENDPOINT_GENERATIONS, _IS_RECENT_WINDOW)
        self.generations = f"(max by {endpoint_grouping} ({generation_selector}) > 0)"
        allowed_events = f"{threshold_query} * ignoring (signal) group_left () {self.generations}"
        worst_signal = f"topk by {endpoint_grouping} (1, {event_query} - {allowed_events})"

        self.excess = f"(floor({worst_signal}) >= 1)"
        self.ratio = f"max by {endpoint_grouping} ({event_query} and {worst_signal}) / {self.generations}"
        self.threshold = (
            f"max by {endpoint_grouping} ({threshold_query} and {worst_signal})"
            f" or max by {endpoint_grouping} ({TRUNCATION_THRESHOLD}) and {self.generations}"
        )
        cause_query = build_unrecovered_count(
            RECENT_WINDOW, (*labels, "cause", "model", "cap"), scope.matchers, IS_NOT_PROBE
        )
        self.main_cause = (
            f"topk by {endpoint_grouping} (1, {cause_query})"
            f" and on {endpoint_grouping} ({self.excess} and on (signal) {select_events('truncated')})"
        )
        # The recorded series lasts for a few minutes after the change, but the lower cap may still be sent.
        self.previous_cap = (
            f"max by {endpoint_grouping} (max_over_time({scope.select_series(CAP_LOWERED_FROM)}[1d])"
            f" and max_over_time({SENT_CAP}[{RECENT_WINDOW}]))"
        )


def _build_endpoint_table(health: _HealthQueries, settings: Settings) -> Json:
    labels, url = settings.endpoint_labels, build_endpoint_url(settings)
    previous_cap_label = convert_value_to_label(health.previous_cap, "previous_cap", labels)
    ratio_query, excess_query, *label_queries = (
        fill_missing_rows(query, health.generations, labels)
        for query in (health.ratio, health.excess, health.main_cause, previous_cap_label)
    )
    columns = [
        Column("Endpoint", 230, label="endpoint", url=url),
        Column("Problem", 100, label="signal", is_red=True),
        Column("Cause", 140, label="cause", is_red=True),
        Column("Model", 160, label="model"),
        Column("Cap", 65, label="cap"),
        Column("Lowered from", 115, label="previous_cap"),
        Column("Ratio", 75, query=ratio_query, unit=RATIO),
        Column("Threshold", 90, query=health.threshold, unit=RATIO),
        Column("Excess", 90, query=excess_query, red_from=1),
        Column("Generations", 105, query=health.generations, url=url),
        *build_service_columns(settings),
    ]
    description = (
        "The worst problem of each endpoint. Excess is the number of affected generations above what the "
        "threshold allows. Recovered truncations and caps of 5 or less are not counted."
    )
    return build_table(
        "Endpoints",
        description,
        columns,
        "Excess",
        label_queries,
        "No generations in the last 10 minutes, or alerts/rules.yml is not loaded",
    )


def _build_alert_table(scope: Scope, settings: Settings) -> Json:
    alert_selector = scope.select_series("ALERTS", f'alertname=~"{ALERT_PREFIX}.+"', 'alertstate="firing"')
    columns = [
        Column("Alert", 260, label="alertname"),
        Column("Severity", 90, label="severity"),
        Column("Endpoint", 210, label="endpoint", url=build_endpoint_url(settings)),
        *build_service_columns(settings),
    ]
    query = f"count by {format_label_list(column.label for column in columns)} ({alert_selector})"
    return build_table(
        "Firing alerts",
        "The alerts that are firing, pages first.",
        columns,
        "Severity",
        [query],
        descending=False,
    )


def _select_top_endpoints(query: str, ranking_query: str, settings: Settings) -> dict[str, str]:
    """Return the legend and `query` for the endpoints with the highest `ranking_query` over `RANGE`."""
    legend = format_legend(["endpoint", *settings.service_labels])
    return {legend: f"{query} and topk({_MAX_GRAPH_SERIES}, {pin_to_range_end(ranking_query)} > 0)"}


def _build_ratio_graph(
    title: str, description: str, total_query: str, endpoint_queries: dict[str, str]
) -> Json:
    description += f" Shows all endpoints together, and the {_MAX_GRAPH_SERIES} most affected."
    return build_graph(title, description, {**endpoint_queries, "all": total_query}, RATIO, {"all": "gray"})


def _build_truncation_graph(scope: Scope, settings: Settings) -> Json:
    event_selector = scope.select_series(ENDPOINT_EVENTS, _IS_RECENT_WINDOW, 'signal="truncated"')
    generation_selector = scope.select_series(ENDPOINT_GENERATIONS, _IS_RECENT_WINDOW)

    def compute_ratio(by: tuple[str, ...]) -> str:
        event_count = build_sum(event_selector, STEP, by)
        generation_count = build_sum(generation_selector, STEP, by)
        return f"({event_count} or 0 * {generation_count}) / ({generation_count} > 0)"

    labels = settings.endpoint_labels
    endpoint_queries = _select_top_endpoints(
        compute_ratio(labels), build_sum(event_selector, RANGE, labels), settings
    )
    description = "The ratio that the alerts read: truncations that were not recovered, over 10 minutes."
    return _build_ratio_graph("Unrecovered truncations", description, compute_ratio(()), endpoint_queries)


def _build_outcome_ratio_graph(group: OutcomeGroup, scope: Scope, settings: Settings) -> Json:
    labels = settings.endpoint_labels
    ranking_query = scope.sum_counts(GENERATIONS, RANGE, labels, group.matcher)
    endpoint_queries = _select_top_endpoints(
        scope.compute_ratio(group.matcher, STEP, labels), ranking_query, settings
    )
    description = f"The ratio of generations {group.description}."
    return _build_ratio_graph(
        f"{group.title} ratio", description, scope.compute_ratio(group.matcher, STEP), endpoint_queries
    )


def _build_count_graph(
    title: str, description: str, metric: Metric, scope: Scope, settings: Settings
) -> Json:
    query, ranking_query = (
        scope.sum_counts(metric, window, settings.endpoint_labels) for window in (STEP, RANGE)
    )
    description += f" Shows the {_MAX_GRAPH_SERIES} endpoints with the most."
    return build_graph(
        title,
        description,
        _select_top_endpoints(query, ranking_query, settings),
        COUNT,
        noValue=NONE_RECORDED,
    )
