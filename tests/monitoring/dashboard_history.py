"""Starts a real Prometheus whose database holds the history of simulated processes and of the rules."""

import re
from contextlib import contextmanager

from tests.monitoring.scenario import format_selector
from tests.support.monitoring_servers import run_program, run_prometheus

QUERY_DELAY_SECONDS = 55
"""How long after a scrape every rule group has been evaluated."""

_FIRST_GROUP_DELAY_SECONDS = 35
# Imported blocks have no staleness markers. With this lookback, a series ends after its last minute instead.
_PROMETHEUS_FLAGS = ("--query.lookback-delta=59s",)


@contextmanager
def run_prometheus_with_history(version, directory, processes, groups, end_time):
    """Yield a `Prometheus` client. Each process was scraped every minute, for the last time at `end_time`.

    Prometheus evaluates `groups` in order, for every minute. An alert fires without its `for` delay.
    """
    start_time = end_time - 60 * (len(processes[0].scrapes) - 1)
    directory.mkdir(exist_ok=True)
    _import_samples(version, directory, _format_raw_samples(processes, start_time))
    for delay_seconds, group in enumerate(groups, _FIRST_GROUP_DELAY_SECONDS):
        with run_prometheus(version, directory, {}, *_PROMETHEUS_FLAGS) as prometheus:
            lines = [
                line
                for rule in group["rules"]
                for line in _evaluate_rule(
                    prometheus, rule, start_time + delay_seconds, end_time + delay_seconds
                )
            ]
        _import_samples(version, directory, lines)
    with run_prometheus(version, directory, {}, *_PROMETHEUS_FLAGS) as prometheus:
        yield prometheus


def _format_raw_samples(processes, start_time):
    for series in (series for process in processes for series in process.build_input_series()):
        selectors = [series["series"]]
        if 'le="+Inf"' in selectors[0]:
            selectors.append(re.sub(r'_bucket(\{.*),le="\+Inf"', r"_count\1", selectors[0]))
        for selector in selectors:
            for minute, value in enumerate(series["values"].split()):
                if value not in ("_", "stale"):
                    yield f"{selector} {value} {start_time + 60 * minute}"


def _evaluate_rule(prometheus, rule, start_time, end_time):
    name = rule.get("record", "ALERTS")
    alert_labels = {"alertname": rule["alert"], "alertstate": "firing"} if "alert" in rule else {}
    query_result = prometheus.fetch_data(
        "query_range", query=rule["expr"], start=start_time, end=end_time, step=60
    )
    for series in query_result["result"]:
        labels = series["metric"] | rule.get("labels", {}) | alert_labels
        labels.pop("__name__", None)
        for timestamp, value in series["values"]:
            yield f"{format_selector(name, labels)} {value} {timestamp}"


def _import_samples(version, directory, lines):
    path = directory / "samples.txt"
    path.write_text("\n".join([*lines, "# EOF\n"]))
    arguments = ["tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=2000h"]
    run_program(version, "promtool", *arguments, path, directory / "data")
