"""Go template fragments that query the model, cap and cause when an alert is evaluated.

Model, cap and cause are not alert labels, because each label change would start a new alert. A fragment
that is a sentence starts with a space, so that a query with no result adds nothing to the text.
"""

from collections.abc import Iterable

from otel_stopreason._generation import Cause
from otel_stopreason._metrics import GENERATIONS, SENT_CAPS, TRUNCATIONS, Metric
from otel_stopreason._monitoring.promql import build_increase_sum, build_selector
from otel_stopreason._monitoring.window_rules import build_unrecovered_count

SERVICE = (
    "{{ or $labels.service_name $labels.job }}"
    "{{ with or $labels.cluster $labels.k8s_cluster_name }} ({{ . }}){{ end }}"
)
ENDPOINT = '{{ or $labels.endpoint "(unnamed)" }} in ' + SERVICE
RATIO = "{{ $value | humanizePercentage }}"
COUNT = '{{ printf "%.0f" $value }}'
MODEL_AND_CAP = 'model {{ or .Labels.model "unknown" }}{{ with .Labels.cap }} and cap {{ . }}{{ end }}'
ALERT_MATCHERS = "%[1]s"
"""A placeholder, among the matchers of a query, for the matchers that `bind_alert_labels` sets."""

_RECENT_WINDOW = "45m"


def format_label(name: str, default: str = "unknown") -> str:
    """Render the label `name` of the queried series, or `default` if the label is empty."""
    return f'{{{{ or .Labels.{name} "{default}" }}}}'


def bind_alert_labels(labels: Iterable[str]) -> str:
    """Set `ALERT_MATCHERS` to the alert's values of `labels`. `%q` quotes each value."""
    names = list(labels)
    matchers = ",".join(f"{name}=%q" for name in names)
    values = " ".join(f"$labels.{name}" for name in names)
    return f'{{{{ $matchers := printf "{matchers}" {values} }}}}'


def scope_alert_labels(labels: Iterable[str], text: str) -> str:
    """Apply `bind_alert_labels` within the scope of `text` only."""
    return "{{ if true }}" + bind_alert_labels(labels) + text + "{{ end }}"


def query_series(query: str, text: str) -> str:
    """Render `text` for each series that `query` returns."""
    single_line_query = " ".join(
        line.strip() for line in query.splitlines() if not line.lstrip().startswith("#")
    )
    return f"{{{{ range printf `{single_line_query}` $matchers | query }}}}{text}{{{{ end }}}}"


def query_top_series(
    metric: Metric, labels: tuple[str, ...], text: str, matcher: str = "", fallback_window: str = "1d"
) -> str:
    """Render `text` for the values of `labels` with the highest recent count of `metric`."""
    recent_query, fallback_query = (
        f"topk(1, {build_increase_sum(metric, window, labels, ALERT_MATCHERS, matcher)} > 0)"
        for window in (_RECENT_WINDOW, fallback_window)
    )
    return query_series(f"{recent_query} or on () {fallback_query}", f" {text}")


def describe_threshold(threshold: float | str) -> str:
    """Render a threshold, given as a number or as the name of a recorded series."""
    if isinstance(threshold, str):
        query = build_selector(threshold, ALERT_MATCHERS)
        return query_series(query, " The threshold is {{ .Value | humanizePercentage }}.")
    return f" The threshold is {threshold * 100:g}%."


def describe_cause(matcher: str = "") -> str:
    """Render the most common cause of the unrecovered truncations, with its most common model and cap."""

    def build_query(window: str) -> str:
        cause_query = build_unrecovered_count(window, ("cause",), ALERT_MATCHERS, matcher)
        group_query = build_increase_sum(
            TRUNCATIONS, window, ("cause", "model", "cap"), ALERT_MATCHERS, matcher
        )
        return f"topk(1, {group_query} and on (cause) topk(1, {cause_query} > 0))"

    text = (
        f" Most common cause: {format_label('cause')}, with {MODEL_AND_CAP}."
        f'{{{{ if eq .Labels.cause "{Cause.REPETITION}" }}}} The output loops, so a higher cap will not help.'
        "{{ end }}"
    )
    return query_series(f"{build_query(_RECENT_WINDOW)} or on () {build_query('1d')}", text)


def describe_stop_length(window: str, matcher: str = "") -> str:
    """Render the length at which most truncated responses stopped, if it is one value and not the cap."""
    by_length = build_increase_sum(
        TRUNCATIONS, window, ("stopped_at",), ALERT_MATCHERS, matcher, 'stopped_at!~"|other"'
    )
    total_query = build_increase_sum(TRUNCATIONS, window, (), ALERT_MATCHERS, matcher)
    return query_series(
        f"{by_length} > scalar({total_query}) / 2", " Most stopped at {{ .Labels.stopped_at }} tokens."
    )


def describe_generations(matcher: str) -> str:
    """Render the most common model, outcome and stop reason among the generations that `matcher` selects."""
    text = (
        f"Mostly model {format_label('model')}, outcome {format_label('outcome')}, "
        f"reason {format_label('reason', 'none')}."
    )
    return query_top_series(GENERATIONS, ("model", "outcome", "reason"), text, matcher)


def describe_sent_cap() -> str:
    """Render the cap that the endpoint sends most often."""
    return query_top_series(SENT_CAPS, ("cap",), "The usual cap is {{ .Labels.cap }}.", 'cap!="other"')
