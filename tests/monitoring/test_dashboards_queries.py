"""Runs every dashboard query on a real Prometheus with known traffic and the generated rules."""

import re
import time
from collections import defaultdict

import pytest
from msgspec.structs import replace

from otel_stopreason import Cause, Generation, Outcome
from otel_stopreason._monitoring.rule_groups import build_rule_groups
from otel_stopreason._monitoring.settings import EndpointThreshold, Settings
from tests.monitoring.dashboard_files import DASHBOARD_NAMES, find_panel, list_panels, load_dashboard
from tests.monitoring.dashboard_history import QUERY_DELAY_SECONDS, run_prometheus_with_history
from tests.monitoring.scenario import Process
from tests.support.monitoring_servers import VERSION_PARAMS

pytestmark = pytest.mark.slow

END_TIME = int(time.time()) // 60 * 60 - 120
QUERY_TIME = END_TIME + QUERY_DELAY_SECONDS
RANGE_SECONDS = 3600
SETTINGS = Settings(endpoint_thresholds=(EndpointThreshold("/titles", 0.25),))
SPECIAL_ENDPOINT = "/c++/100%"

COMPLETE_GENERATION = Generation(
    Outcome.COMPLETE, reasons=("stop",), request_model="old", cap=1024, cap_known=True, output_tokens=100
)
TRUNCATED_GENERATION = replace(
    COMPLETE_GENERATION,
    outcome=Outcome.TRUNCATED,
    cause=Cause.REQUESTED_CAP,
    reasons=("length",),
    output_tokens=1024,
)
NEW_MODEL_FIELDS = {"request_model": "new", "prompt_version": "v2", "cap": 512}


def build_traffic(endpoint, *traffic, **fields):
    return [(replace(generation, endpoint=endpoint, **fields), count) for generation, count in traffic]


def simulate_processes():
    """Return three services after 50 normal minutes and 10 with an incident. Counts are per minute."""
    empty_generation, refused_generation, interrupted_generation, unexpected_generation = (
        replace(COMPLETE_GENERATION, outcome=Outcome(name), output_tokens=2)
        for name in ("empty", "refused", "interrupted", "unexpected")
    )
    retried_generation = replace(TRUNCATED_GENERATION, endpoint="/retries")
    retry_generation = replace(COMPLETE_GENERATION, cap=4096, retry_of="id")
    constant_traffic = [
        *build_traffic("/titles", (COMPLETE_GENERATION, 80), (TRUNCATED_GENERATION, 20)),
        *build_traffic("/probe", (TRUNCATED_GENERATION, 1), cap=1, output_tokens=1),
        *build_traffic(
            "/retries", (COMPLETE_GENERATION, 10), (TRUNCATED_GENERATION, 5), (retry_generation, 5)
        ),
        *build_traffic("/healthy", (COMPLETE_GENERATION, 50)),
    ]
    baseline_traffic = build_traffic("/summary", (COMPLETE_GENERATION, 50), prompt_version="v1")
    incident_traffic = build_traffic(
        "/summary",
        (replace(COMPLETE_GENERATION, output_tokens=200, reasoning_tokens=50), 40),
        (replace(TRUNCATED_GENERATION, output_tokens=512, reasoning_tokens=128), 10),
        **NEW_MODEL_FIELDS,
    )
    start_time = END_TIME - RANGE_SECONDS
    helpdesk_process, search_process = (
        Process(start_time, job=job, instance="a").scrape() for job in ("helpdesk", "search")
    )
    for minute in range(60):
        helpdesk_process.add_recovery(retried_generation, 5).scrape(
            *constant_traffic, *(baseline_traffic if minute < 50 else incident_traffic)
        )
    search_process.run_minutes(50, *build_traffic("/summary", (COMPLETE_GENERATION, 20)))
    search_process.add_error("response", 3).run_minutes(
        10,
        *build_traffic(
            "/summary", (COMPLETE_GENERATION, 15), (empty_generation, 4), (unexpected_generation, 1)
        ),
        *build_traffic(
            SPECIAL_ENDPOINT,
            (COMPLETE_GENERATION, 8),
            (replace(TRUNCATED_GENERATION, cause=Cause.REPETITION), 2),
        ),
        *build_traffic("/filter", (refused_generation, 9), (interrupted_generation, 1), configured_cap=2048),
    )
    worker_process = Process(start_time, job="worker", instance="a").run_minutes(
        61,
        *build_traffic(None, (COMPLETE_GENERATION, 9), (TRUNCATED_GENERATION, 1)),
        *build_traffic("index", (COMPLETE_GENERATION, 10)),
    )
    return [helpdesk_process, search_process, worker_process]


@pytest.fixture(scope="module", params=VERSION_PARAMS)
def prometheus(request, tmp_path_factory):
    directory, groups = tmp_path_factory.mktemp("history"), build_rule_groups(SETTINGS)
    with run_prometheus_with_history(
        request.param, directory, simulate_processes(), groups, END_TIME
    ) as server:
        yield server


def query_dashboard(prometheus, name, **selections):
    """Run every query, and return what each panel shows at the end of the time range, by title.

    A table is a list of rows in display order. Another panel is a value, or its values by legend.
    """
    dashboard = load_dashboard(name)
    variables = {variable["name"]: variable.get("allValue") for variable in dashboard["templating"]["list"]}
    variables |= {"__range": f"{RANGE_SECONDS}s", "__interval": "1m", "__rate_interval": "4m"}
    variables |= {name: re.escape(value).replace("\\", "\\\\") for name, value in selections.items()}

    def run_target(target):
        query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"])
        if target.get("instant"):
            return prometheus.query(query, time=QUERY_TIME)
        time_range = {"start": QUERY_TIME - RANGE_SECONDS, "end": QUERY_TIME, "step": 60}
        result = prometheus.fetch_data("query_range", query=query, **time_range)["result"]
        return [(series["metric"], float(series["values"][-1][1])) for series in result]

    panels = {}
    for panel in list_panels(dashboard):
        results = [(target, run_target(target)) for target in panel["targets"]]
        panels[panel["title"]] = (
            merge_rows(panel, results) if panel["type"] == "table" else format_series(results)
        )
    return panels


def format_series(results):
    values = {}
    for target, samples in results:
        for labels, value in samples:
            legend = target.get("legendFormat", "").replace("{{", "{0[").replace("}}", "]}")
            legend = " ".join(legend.format(defaultdict(str, labels)).split())
            assert legend not in values
            values[legend] = round(value, 4)
    return values.get("") if values.keys() <= {""} else values


def merge_rows(panel, results):
    """Apply Grafana's `merge` and `organize` transformations and the sort order, and omit empty cells."""
    rows = []
    for target, samples in results:
        value_name = f"Value #{target['refId']}" if len(results) > 1 else "Value"
        empty_labels = {name: "" for labels, _ in samples for name in labels}
        for labels, value in samples:
            cells = empty_labels | labels | {value_name: round(value, 4)}
            matching_rows = [
                row for row in rows if all(row.get(name, cell) == cell for name, cell in cells.items())
            ]
            for row in matching_rows:
                row.update(cells)
            if not matching_rows:
                rows.append(cells)
    column_titles = panel["transformations"][-1]["options"]["renameByName"]
    rows = [
        {title: row[field] for field, title in column_titles.items() if row.get(field, "") != ""}
        for row in rows
    ]
    [sort_order] = panel["options"]["sortBy"]
    rows.sort(key=lambda row: [str(value) for value in row.values()])
    return sorted(rows, key=lambda row: row[sort_order["displayName"]], reverse=sort_order["desc"])


def get_cells(rows):
    return [tuple(row.values()) for row in rows]


def test_overview_ranks_current_problems_first_and_names_their_causes(prometheus):
    rows = query_dashboard(prometheus, "overview")["Endpoints"]
    assert list(rows[0]) == [
        *("Endpoint", "Problem", "Cause", "Model", "Cap", "Lowered from"),
        *("Ratio", "Threshold", "Excess", "Generations", "Job"),
    ]
    assert get_cells(rows) == [
        ("/summary", "truncated", "requested_cap", "new", "512", "1024", 0.2, 0.01, 95, 500, "helpdesk"),
        ("/filter", "refused", 0.9, 0.5, 40, 100, "search"),
        ("/summary", "empty", 0.2, 0.02, 36, 200, "search"),
        (SPECIAL_ENDPOINT, "truncated", "repetition", "old", "1024", 0.2, 0.01, 19, 100, "search"),
        ("truncated", "requested_cap", "old", "1024", 0.1, 0.01, 9, 100, "worker"),
        ("/healthy", 0, 0.01, 0, 500, "helpdesk"),
        ("/probe", 0, 0.01, 0, 10, "helpdesk"),
        ("/retries", 0, 0.01, 0, 200, "helpdesk"),
        ("/titles", 0.2, 0.25, 0, 1000, "helpdesk"),
        ("index", 0, 0.01, 0, 100, "worker"),
    ]


def test_overview_cause_of_unnamed_endpoint_is_not_merged_into_other_rows(prometheus):
    rows = query_dashboard(prometheus, "overview", job="worker")["Endpoints"]
    assert [(row.get("Endpoint"), row.get("Cause")) for row in rows] == [
        (None, "requested_cap"),
        ("index", None),
    ]


def test_overview_for_one_service_shows_only_its_values(prometheus):
    panels = query_dashboard(prometheus, "overview", job="search")
    assert [row["Job"] for row in panels.pop("Endpoints")] == ["search"] * 3
    alerts = get_cells(panels.pop("Firing alerts"))
    assert ("StopReasonTruncationHigh", "critical", SPECIAL_ENDPOINT, "search") in alerts
    assert (alerts[0][1], {alert[-1] for alert in alerts}) == ("critical", {"search"})
    assert panels == {
        "Unhealthy endpoints": 3,
        "Generations": 400,
        "Truncated": 0.05,
        "Empty": 0.1,
        "Refused": 0.225,
        "Interrupted": 0.025,
        "Reporting processes": 1,
        "Unrecovered truncations": {f"{SPECIAL_ENDPOINT} search": 0.2, "all": 0.05},
        "Empty ratio": {"/summary search": 0.2, "all": 0.1},
        "Refused ratio": {"/filter search": 0.9, "all": 0.225},
        "Interrupted ratio": {"/filter search": 0.1, "all": 0.025},
        "Outcomes": {
            "complete": 23,
            "empty": 4,
            "unexpected": 1,
            "truncated": 2,
            "refused": 9,
            "interrupted": 1,
        },
        "Recoveries": None,
        "Wasted output tokens": {"/summary search": 8, f"{SPECIAL_ENDPOINT} search": 2048},
        "Unexpected reasons": 10,
        "Internal errors": 3,
    }


def test_overview_for_healthy_endpoint_shows_zeros(prometheus):
    panels = query_dashboard(prometheus, "overview", job="helpdesk", endpoint="/healthy")
    for title in ("Unhealthy endpoints", "Truncated", "Empty", "Unexpected reasons", "Internal errors"):
        assert panels[title] == 0, title
    assert (panels["Unrecovered truncations"], panels["Firing alerts"]) == ({"all": 0}, [])


def test_endpoint_dashboard_shows_lowered_cap_and_its_cost(prometheus):
    panels = query_dashboard(prometheus, "endpoint", job="helpdesk", endpoint="/summary")
    assert get_cells(panels.pop("Causes and limits")) == [("requested_cap", "new", "512", 100)]
    assert get_cells(panels.pop("Provider reasons")) == [
        ("old", "stop", "complete", 2500),
        ("new", "stop", "complete", 400),
        ("new", "length", "truncated", 100),
    ]
    token_buckets, utilization_buckets = panels.pop("Output tokens"), panels.pop("Cap utilization")
    assert [token_buckets[bound] for bound in ("128", "256", "512", "+Inf")] == [0, 40, 50, 50]
    assert [utilization_buckets[bound] for bound in ("0.25", "0.5", "0.99", "+Inf")] == [0, 40, 40, 50]
    assert panels == {
        "Generations": 500,
        "Truncated": 0.2,
        "Empty": 0,
        "Refused": 0,
        "Interrupted": 0,
        "Recovered": 0,
        "Wasted tokens": 51200,
        "Reporting processes": 1,
        "Outcomes": {"complete": 40, "truncated": 10},
        "Truncations by cause": {"requested_cap": 10},
        "Sent cap": {"/summary old v1": 1024, "/summary new v2": 512},
        "Mean output tokens": {"old": 100, "new": 262.4},
        "Wasted output tokens": {"truncated": 5120},
        "Recoveries": {"truncated": 10, "recovered": 0},
        "Reasoning ratio": {"new": 0.25},
        "Truncation exemplars": {"requested_cap": 100},
        "Cap mismatches": [],
    }


def test_dashboards_show_recoveries_and_exclude_retry_from_sent_cap(prometheus):
    panels = query_dashboard(prometheus, "endpoint", endpoint="/retries")
    assert (panels["Recovered"], panels["Recoveries"]) == (50, {"truncated": 5, "recovered": 5})
    assert panels["Sent cap"] == {"/retries old": 1024}
    assert query_dashboard(prometheus, "overview")["Recoveries"] == {"/retries helpdesk": 5}


def test_endpoint_dashboard_lists_cap_mismatches(prometheus):
    panels = query_dashboard(prometheus, "endpoint", endpoint="/filter")
    assert get_cells(panels["Cap mismatches"]) == [("old", "1024", "2048", 100)]


def test_comparison_without_selection_ranks_worse_variant_first(prometheus):
    panels = query_dashboard(prometheus, "comparison")
    assert get_cells(panels["Models and prompt versions"]) == [
        ("/summary", "new", "v2", 0.2, 0.2, 0, 0, 0, "512", "262", 500, "helpdesk"),
        ("/summary", "old", "v1", -0.2, 0, 0, 0, 0, "1024", "100", 2500, "helpdesk"),
    ]
    old_variant, new_variant = "/summary old v1 helpdesk", "/summary new v2 helpdesk"
    assert panels["Endpoints with several variants"] == 1
    assert panels["Abnormal ratio"] == {old_variant: 0, new_variant: 0.2}
    assert panels["Generations"] == {old_variant: 50, new_variant: 50}
    assert panels["Sent cap"] == {old_variant: 1024, new_variant: 512}
    assert (panels["Truncated, B minus A"], panels["Mean tokens, B over A"]) == (None, None)


def test_comparison_of_two_models_shows_differences(prometheus):
    panels = query_dashboard(
        prometheus, "comparison", job="helpdesk", endpoint="/summary", model_a="old", model_b="new"
    )
    expected = {
        "Truncated, B minus A": 0.2,
        "Empty, B minus A": 0,
        "Refused, B minus A": 0,
        "Interrupted, B minus A": 0,
        "Mean tokens, B over A": 2.624,
        "A: Generations": 2500,
        "A: Mean tokens": 100,
        "A: 95th percentile": 124.8,
        "A: Outcomes": [{"Outcome": "complete", "Ratio": 1}],
        "B: Generations": 500,
        "B: Mean tokens": 262.4,
        "B: 95th percentile": 448,
        "B: Outcomes": [{"Outcome": "complete", "Ratio": 0.8}, {"Outcome": "truncated", "Ratio": 0.2}],
    }
    assert {title: panels[title] for title in expected} == expected
    assert (panels["A: Output tokens"]["+Inf"], panels["B: Output tokens"]["+Inf"]) == (0, 50)


def test_comparison_of_two_prompt_versions_shows_difference(prometheus):
    panels = query_dashboard(prometheus, "comparison", prompt_version_a="v1", prompt_version_b="v2")
    assert (panels["A: Generations"], panels["B: Generations"]) == (2500, 500)
    assert panels["Truncated, B minus A"] == 0.2


def test_variables_offer_recorded_label_values(prometheus):
    options = {}
    for variable in load_dashboard("comparison")["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        selector = re.sub(r"\$\w+", ".*", selector.replace("$job", "search"))
        options[variable["name"]] = prometheus.fetch_data(f"label/{label}/values", **{"match[]": selector})
    assert {name: values for name, values in options.items() if values} == {
        "job": ["helpdesk", "search", "worker"],
        "endpoint": [SPECIAL_ENDPOINT, "/filter", "/summary"],
        "model_a": ["old"],
        "model_b": ["old"],
    }


def test_dashboards_without_rules_report_missing_rules_and_no_zeros(tmp_path):
    with run_prometheus_with_history(
        "prometheus3", tmp_path, simulate_processes(), [], END_TIME
    ) as prometheus:
        overview_panels = query_dashboard(prometheus, "overview")
        assert query_dashboard(prometheus, "overview", job="absent")["Reporting processes"] == 0
    assert all(value in (None, []) for value in overview_panels.values())
    for name in DASHBOARD_NAMES:
        panel = find_panel(load_dashboard(name), "Reporting processes")
        assert panel["fieldConfig"]["defaults"]["noValue"] == "Rules not loaded"
