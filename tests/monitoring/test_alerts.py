"""Tests each alert's condition and text with promtool."""

from typing import NamedTuple

import pytest
import yaml
from msgspec.structs import replace

from otel_stopreason import Outcome
from otel_stopreason._cli import main
from tests.monitoring.generations import (
    BELOW_CAP,
    CLAMPED,
    COMPLETE,
    INTERRUPTED,
    LOOPING,
    NEAR_CAP,
    REASONING_ONLY,
    REFUSED,
    TRUNCATED,
    UNEXPECTED,
)
from tests.monitoring.rule_evaluation import SHIPPED_GROUPS, evaluate_rules, select_rules
from tests.monitoring.scenario import Process
from tests.support.monitoring_servers import VERSION_PARAMS

pytestmark = pytest.mark.slow

PAGE_ALERT, TICKET_ALERT = "TruncationHigh critical", "TruncationHigh warning"
CAUSE_TEXT = "Most common cause: requested_cap, with model m1 and cap 1000."
BUSIEST_TEXT = "Its busiest endpoint was sum, with model m1."


class AlertHistory(NamedTuple):
    """Alerts are keyed by their name without the prefix, a space, and their severity."""

    firing_minutes: dict
    """The minutes for which each alert fired at any time. Alerts that never fired are absent."""
    alerts: dict
    """The alerts that fire in the last minute."""

    def get_descriptions(self, key):
        return sorted(alert.annotations["description"] for alert in self.alerts[key])


def format_key(labels):
    return f"{labels['alertname'].removeprefix('StopReason')} {labels['severity']}"


@pytest.fixture(params=VERSION_PARAMS)
def evaluate_alerts(request, tmp_path):
    def evaluate_alerts(*processes, flags=(), alert_name=None):
        """Return the `AlertHistory`, with rules exported with `flags`. `alert_name` selects one alert."""
        groups = SHIPPED_GROUPS
        if flags:
            assert main(["export", str(tmp_path), *flags]) == 0
            groups = yaml.safe_load((tmp_path / "alerts/rules.yml").read_text("utf-8"))["groups"]
        if alert_name:
            groups = select_rules(groups, f"StopReason{alert_name}")
        query = 'max by (alertname, severity) (count_over_time(ALERTS{alertstate="firing"}[ALL]))'
        evaluation, alerts = evaluate_rules(request.param, groups, processes, [query]), {}
        for alert in evaluation.alerts:
            alerts.setdefault(format_key(alert.labels), []).append(alert)
        return AlertHistory({format_key(labels): value for labels, value in evaluation.results[0]}, alerts)

    return evaluate_alerts


def build_traffic(total_count, event_count, event=TRUNCATED, **fields):
    """Return one minute's traffic, of which `event_count` generations are `event`."""
    return (replace(COMPLETE, **fields), total_count - event_count), (replace(event, **fields), event_count)


def test_alerts_with_healthy_or_no_traffic_do_not_fire(evaluate_alerts):
    busy_process = Process()
    for _ in range(12):
        busy_process.add(TRUNCATED).add(REFUSED).add(INTERRUPTED).add(NEAR_CAP).run_minutes(
            10, (COMPLETE, 50)
        )
    assert (
        evaluate_alerts(busy_process, Process(job="idle", instance="b").run_minutes(120)).firing_minutes == {}
    )


# Truncation


def test_truncation_page_on_jump_states_ratio_threshold_and_cause(evaluate_alerts):
    alert_history = evaluate_alerts(
        Process().run_minutes(60, (COMPLETE, 50)).run_minutes(12, *build_traffic(50, 2))
    )
    assert set(alert_history.firing_minutes) == {PAGE_ALERT}
    [page_alert] = alert_history.alerts[PAGE_ALERT]
    assert page_alert.labels == {
        "alertname": "StopReasonTruncationHigh",
        "severity": "critical",
        "job": "app",
        "endpoint": "sum",
    }
    assert page_alert.annotations == {
        "summary": "sum in app: 4% of responses are truncated",
        "description": f"sum in app: 4% of responses are truncated. The threshold is 1%. {CAUSE_TEXT}",
        "runbook_url": "docs/runbooks.md#stopreasontruncationhigh",
    }


@pytest.mark.parametrize(
    ("count", "expected"),
    [(9, set()), (12, {TICKET_ALERT}), (19, {TICKET_ALERT}), (25, {TICKET_ALERT, PAGE_ALERT})],
)
def test_truncation_severity_at_steady_ratio_depends_on_twice_the_threshold(evaluate_alerts, count, expected):
    alert_history = evaluate_alerts(Process().run_minutes(30, *build_traffic(1000, count)))
    assert set(alert_history.firing_minutes) == expected


@pytest.mark.parametrize(
    ("count", "expected"), [(2, set()), (3, {TICKET_ALERT}), (5, {TICKET_ALERT, PAGE_ALERT})]
)
def test_truncation_severity_on_low_traffic_endpoint_depends_on_count(evaluate_alerts, count, expected):
    alert_history = evaluate_alerts(
        Process().run_minutes(10).add(COMPLETE).add(TRUNCATED, count).run_minutes(5)
    )
    assert set(alert_history.firing_minutes) == expected


@pytest.mark.parametrize(("count", "min_minutes", "max_minutes"), [(20, 45, 58), (500, 10, 25)])
def test_truncation_page_without_further_traffic_resolves_within_an_hour(
    evaluate_alerts, count, min_minutes, max_minutes
):
    alert_history = evaluate_alerts(
        Process().run_minutes(5).add(TRUNCATED, count).run_minutes(60), alert_name="TruncationHigh"
    )
    assert min_minutes <= alert_history.firing_minutes[PAGE_ALERT] <= max_minutes
    assert PAGE_ALERT not in alert_history.alerts


def test_truncation_page_after_fix_resolves_and_does_not_return(evaluate_alerts):
    process = Process().run_minutes(10, (COMPLETE, 50)).run_minutes(30, (TRUNCATED, 50))
    process.run_minutes(25, (COMPLETE, 50)).add(TRUNCATED, 4).run_minutes(5, (COMPLETE, 50))
    process.run_minutes(12)  # Minutes without traffic must not make the page fire again.
    alert_history = evaluate_alerts(process, alert_name="TruncationHigh")
    assert 30 <= alert_history.firing_minutes[PAGE_ALERT] <= 50
    assert PAGE_ALERT not in alert_history.alerts


def test_truncation_page_for_loops_names_repetition(evaluate_alerts):
    alert_history = evaluate_alerts(Process().run_minutes(12, (COMPLETE, 6), (LOOPING, 3), (TRUNCATED, 1)))
    assert alert_history.get_descriptions(PAGE_ALERT) == [
        "sum in app: 40% of responses are truncated. The threshold is 1%. Most common cause: repetition, "
        "with model m1 and cap 1000. The output loops, so a higher cap will not help."
    ]


def test_truncation_page_for_clamp_names_both_caps(evaluate_alerts):
    alert_history = evaluate_alerts(Process().run_minutes(12, (COMPLETE, 8), (CLAMPED, 2)))
    mismatch_description = "Model m1 was sent cap 512 where 4096 is configured."
    assert set(alert_history.firing_minutes) == {PAGE_ALERT, TICKET_ALERT, "CapMismatch warning"}
    assert alert_history.get_descriptions(PAGE_ALERT) == [
        "sum in app: 20% of responses are truncated. The threshold is 1%. "
        f"Most common cause: cap_mismatch, with model m1 and cap 512. {mismatch_description}"
    ]


@pytest.mark.parametrize(
    ("cap", "flags", "expected"),
    [
        (5, [], set()),
        (6, [], {PAGE_ALERT, TICKET_ALERT}),
        (1, ["--must-finish=sum"], {"MustFinish critical"}),
    ],
)
def test_truncation_alerts_with_cap_up_to_5_fire_only_if_endpoint_must_finish(
    evaluate_alerts, cap, flags, expected
):
    process = Process().run_minutes(6, (replace(TRUNCATED, cap=cap, output_tokens=cap), 20))
    assert set(evaluate_alerts(process, flags=flags).firing_minutes) == expected


@pytest.mark.parametrize("flags", [[], ["--must-finish=sum"]])
@pytest.mark.parametrize("retry_minutes", [0, 1])
def test_truncation_alerts_with_every_truncation_recovered_do_not_fire(evaluate_alerts, retry_minutes, flags):
    process, counts = Process().run_minutes(5), [30, 5, 60, 0, 0, 0, 90, 20, 40, 0]
    for truncated_count, recovered_count in zip(counts, [0] * retry_minutes + counts, strict=False):
        process.add_recovery(TRUNCATED, recovered_count)
        process.run_minutes(1, (TRUNCATED, truncated_count), (COMPLETE, recovered_count))
    assert evaluate_alerts(process.run_minutes(5), flags=flags).firing_minutes == {}


def test_truncation_page_with_some_recoveries_names_the_unrecovered_cause(evaluate_alerts):
    process = Process()
    for _ in range(15):
        process.add_recovery(TRUNCATED, 20).run_minutes(1, (COMPLETE, 50), (TRUNCATED, 20), (LOOPING, 15))
    [description] = evaluate_alerts(process).get_descriptions(PAGE_ALERT)
    assert "Most common cause: repetition" in description


# Thresholds


@pytest.mark.parametrize("count", [0, 1, 40])
@pytest.mark.parametrize("endpoint", ["/invoices", "POST /invoices"])
def test_must_finish_with_method_pages_on_first_truncation(evaluate_alerts, endpoint, count):
    process = Process().run_minutes(5, *build_traffic(50, 0, endpoint=endpoint)).add(TRUNCATED)
    process.add(replace(TRUNCATED, endpoint=endpoint), count).run_minutes(4)
    alert_history = evaluate_alerts(process, flags=["--must-finish=POST /invoices"])
    assert set(alert_history.firing_minutes) == ({"MustFinish critical"} if count else set())
    if count:
        assert alert_history.get_descriptions("MustFinish critical") == [
            f"{endpoint} in app must always finish: {count} truncated in the last 45 minutes. {CAUSE_TEXT}"
        ]


@pytest.mark.parametrize("pattern", ["*", "POST *"])
def test_must_finish_with_wildcard_does_not_match_unnamed_endpoint(evaluate_alerts, pattern):
    process = Process().run_minutes(5).add(TRUNCATED).add(replace(TRUNCATED, endpoint=None)).run_minutes(4)
    alert_history = evaluate_alerts(process, flags=[f"--must-finish={pattern}"], alert_name="MustFinish")
    assert [alert.labels.get("endpoint") for alert in alert_history.alerts["MustFinish critical"]] == ["sum"]


def test_thresholds_from_flags_and_file_apply_by_precedence(evaluate_alerts, tmp_path):
    config_path = tmp_path / "stopreason.toml"
    config_path.write_text("""
        export.threshold = "2%"
        endpoints."/titles/*".threshold = "3%"
        endpoints."/titles/{id}".threshold = "4%"
        endpoints."/titles/flag".threshold = "9%"
        endpoints."/capped".cap = 1000
        services."shop.v2".endpoints."/titles/*".threshold = "5%"
    """)
    endpoints = ["/capped", "/titles/a", "/titles/{id}", "/titles/flag"]
    traffic = [pair for name in endpoints for pair in build_traffic(100, 50, endpoint=name)]
    targets = [{"job": "shopxv2"}, {"job": "team/shop.v2"}, {"job": "collector", "service_name": "shop.v2"}]
    alert_history = evaluate_alerts(
        *[Process(**target).run_minutes(5, *traffic) for target in targets],
        flags=[f"--config={config_path}", "--threshold=*/flag=6%"],
    )
    thresholds = {
        (labels["job"], labels["endpoint"]): annotations["description"].split("threshold is ")[1][:2]
        for labels, annotations in alert_history.alerts[PAGE_ALERT]
    }
    assert [[thresholds[target["job"], name] for name in endpoints] for target in targets] == [
        ["2%", "3%", "4%", "6%"],
        ["2%", "5%", "5%", "6%"],
        ["2%", "5%", "5%", "6%"],
    ]


SPECIAL_NAME = '/a/{id}/"b"\\ `c` %s {{ d }} $1 (é+😀)=1'


def test_threshold_with_special_characters_matches_literally(evaluate_alerts):
    process = Process().run_minutes(12, *build_traffic(10, 5, endpoint=SPECIAL_NAME))
    assert evaluate_alerts(process, flags=[f"--threshold={SPECIAL_NAME}=5%"]).get_descriptions(
        PAGE_ALERT
    ) == [f"{SPECIAL_NAME} in app: 50% of responses are truncated. The threshold is 5%. {CAUSE_TEXT}"]


def test_threshold_that_matches_no_endpoint_opens_a_ticket(evaluate_alerts):
    flags = ["--threshold=su*=5%", "--must-finish=/invoice", f"--threshold={SPECIAL_NAME}=5%"]
    alert_history = evaluate_alerts(
        Process().run_minutes(35, (COMPLETE, 1)), flags=flags, alert_name="ThresholdUnmatched"
    )
    assert sorted(
        alert.annotations["summary"] for alert in alert_history.alerts["ThresholdUnmatched warning"]
    ) == [f"The threshold for {pattern} matches no endpoint" for pattern in (SPECIAL_NAME, "/invoice")]


# Caps


@pytest.mark.parametrize(
    ("fields", "keeps_old_traffic", "target"),
    [
        ({}, False, "m1"),
        ({"request_model": "m2"}, False, "m2"),
        ({"request_model": "m2"}, True, "m2"),
        ({"prompt_version": "v2"}, True, "m1 with prompt version v2"),
    ],
)
def test_cap_lowered_states_both_caps(evaluate_alerts, fields, keeps_old_traffic, target):
    process = Process().run_minutes(10, (COMPLETE, 5))
    process.run_minutes(20, (replace(COMPLETE, cap=512, **fields), 5), (COMPLETE, 50 * keeps_old_traffic))
    alert_history = evaluate_alerts(process)
    assert set(alert_history.firing_minutes) == {"CapLowered warning"}
    assert alert_history.get_descriptions("CapLowered warning") == [
        f"sum in app: the sent cap was lowered from 1000 to 512. It is sent to model {target}."
    ]


def test_truncation_page_after_lowered_cap_states_both_caps(evaluate_alerts):
    lowered_cap_traffic = (replace(COMPLETE, cap=512), 7), (replace(TRUNCATED, cap=512, output_tokens=512), 3)
    alert_history = evaluate_alerts(
        Process().run_minutes(10, (COMPLETE, 10)).run_minutes(8, *lowered_cap_traffic)
    )
    assert alert_history.get_descriptions(PAGE_ALERT)[0].endswith(
        "cap 512. The sent cap was lowered from 1000 to 512."
    )


@pytest.mark.parametrize(
    ("caps_before", "caps_after"),
    [
        ([1000], [2000]),
        ([1000, 256], [256]),
        ([1000], [1000, 256]),
        ([1000], [1]),
        (range(900, 905), range(800, 805)),
    ],
    ids=["raised", "sent before", "one of two", "probe", "varying"],
)
def test_cap_lowered_without_a_replaced_cap_does_not_fire(evaluate_alerts, caps_before, caps_after):
    process = Process()
    for caps in (caps_before, caps_after):
        process.run_minutes(12, *[(replace(COMPLETE, cap=cap), 5) for cap in caps])
    assert evaluate_alerts(process, alert_name="CapLowered").firing_minutes == {}


def test_cap_lowered_after_rollback_resolves(evaluate_alerts):
    process = Process().run_minutes(10, (COMPLETE, 5)).run_minutes(10, (replace(COMPLETE, cap=512), 5))
    alert_history = evaluate_alerts(process.run_minutes(35, (COMPLETE, 5)), alert_name="CapLowered")
    assert (set(alert_history.firing_minutes), alert_history.alerts) == ({"CapLowered warning"}, {})


@pytest.mark.parametrize("cap", [2000, None])
def test_cap_mismatch_without_truncation_fires(evaluate_alerts, cap):
    process = Process().run_minutes(3).add(replace(COMPLETE, configured_cap=1000))
    alert_history = evaluate_alerts(
        process.add(replace(COMPLETE, cap=cap, configured_cap=1000)).run_minutes(3)
    )
    assert set(alert_history.firing_minutes) == {"CapMismatch warning"}
    assert alert_history.get_descriptions("CapMismatch warning") == [
        "sum in app: 1 sent with a cap other than the configured one in the last hour. "
        f"Model m1 was sent cap {cap or 'none'} where 1000 is configured."
    ]


@pytest.mark.parametrize(
    ("key", "event", "total_count", "below_threshold_count", "firing_count", "description"),
    [
        (
            "ReasoningBudget warning",
            REASONING_ONLY,
            1000,
            3,
            9,
            "0.9% of responses are truncated because reasoning used up the cap. The threshold is 0.5%. "
            "Mostly model m1 and cap 1000.",
        ),
        (
            "NearCap warning",
            NEAR_CAP,
            50,
            2,
            10,
            "% of responses use over 80% of the cap (estimated). The threshold is 5%. "
            "Its busiest model is m1. The usual cap is 1000.",
        ),
    ],
    ids=["reasoning", "near cap"],
)
def test_ratio_ticket_fires_only_above_threshold(
    evaluate_alerts, key, event, total_count, below_threshold_count, firing_count, description
):
    below_threshold_traffic = build_traffic(total_count, below_threshold_count, event, endpoint="quiet")
    alert_history = evaluate_alerts(
        Process().run_minutes(15, *below_threshold_traffic, *build_traffic(total_count, firing_count, event))
    )
    assert set(alert_history.firing_minutes) == {key}
    [alert] = alert_history.alerts[key]
    assert alert.labels["endpoint"] == "sum"
    assert alert.annotations["description"].endswith(description)


def test_reasoning_budget_with_probe_cap_does_not_fire(evaluate_alerts):
    probe_generation = replace(REASONING_ONLY, cap=5, output_tokens=5, reasoning_tokens=5)
    assert not evaluate_alerts(
        Process().run_minutes(15, (COMPLETE, 20), (probe_generation, 4))
    ).firing_minutes


def test_wall_below_cap_alert_on_third_truncation_states_the_length(evaluate_alerts):
    traffic = (COMPLETE, 200), (replace(COMPLETE, endpoint="quiet"), 200)
    process = (
        Process().run_minutes(5, *traffic).add(BELOW_CAP, 3).add(replace(BELOW_CAP, endpoint="quiet"), 2)
    )
    alert_history = evaluate_alerts(process.run_minutes(3, *traffic))
    assert set(alert_history.firing_minutes) == {"WallBelowCap warning"}
    assert alert_history.get_descriptions("WallBelowCap warning") == [
        "sum in app: 3 truncated below the sent cap in the last 6 hours. Mostly model m1 and cap 1000. "
        "Most stopped at 256 tokens."
    ]


# Other outcomes


@pytest.mark.parametrize(
    ("outcome", "name", "severities", "predicate", "threshold"),
    [
        (Outcome.INTERRUPTED, "StreamsInterrupted", ["critical", "warning"], "interrupted or fail", 2),
        (Outcome.FAILED, "StreamsInterrupted", ["critical", "warning"], "interrupted or fail", 2),
        (Outcome.EMPTY, "EmptyOutput", ["critical", "warning"], "empty", 2),
        (Outcome.MALFORMED, "MalformedOutput", ["critical", "warning"], "malformed", 2),
        (Outcome.FILTERED, "RefusalsUp", ["warning"], "refused or filtered", 50),
        (Outcome.ABANDONED, None, [], None, None),
    ],
)
def test_outcome_of_every_response_from_launch_fires(
    evaluate_alerts, outcome, name, severities, predicate, threshold
):
    alert_history = evaluate_alerts(Process().run_minutes(6, (replace(COMPLETE, outcome=outcome), 10)))
    assert set(alert_history.firing_minutes) == {f"{name} {severity}" for severity in severities}
    for key in alert_history.firing_minutes:
        assert alert_history.get_descriptions(key) == [
            f"sum in app: 100% of responses are {predicate}. The threshold is {threshold}%. "
            f"Mostly model m1, outcome {outcome.value}, reason stop. The usual cap is 1000."
        ]


def test_refusals_up_when_always_filtered_keeps_firing(evaluate_alerts):
    alert_history = evaluate_alerts(Process().run_minutes(120, (REFUSED, 10)), alert_name="RefusalsUp")
    assert alert_history.firing_minutes["RefusalsUp warning"] > 110


@pytest.mark.parametrize(
    ("baseline_count", "current_count", "should_fire"), [(0, 10, True), (10, 13, False), (10, 40, True)]
)
def test_refusals_up_compares_with_endpoint_history(
    evaluate_alerts, baseline_count, current_count, should_fire
):
    process = Process().run_minutes(90, *build_traffic(100, baseline_count, REFUSED))
    alert_history = evaluate_alerts(
        process.run_minutes(25, *build_traffic(100, current_count, REFUSED)), alert_name="RefusalsUp"
    )
    assert set(alert_history.firing_minutes) == ({"RefusalsUp warning"} if should_fire else set())


@pytest.mark.parametrize(
    ("old_count", "new_count", "should_fire"), [(0, 2, True), (200, 2, False), (0, 0, False)]
)
def test_prompt_version_refused_compares_with_previous_version(
    evaluate_alerts, old_count, new_count, should_fire
):
    # The names do not sort in the order of release, and the canary is 1% of the traffic.
    old_traffic = build_traffic(1000, old_count, REFUSED, prompt_version="v9")
    process = Process().run_minutes(5, *build_traffic(10, 3, REFUSED, prompt_version="v8"))
    process.run_minutes(40, *old_traffic)
    process.run_minutes(10, *old_traffic, *build_traffic(10, new_count, REFUSED, prompt_version="v10"))
    alert_history = evaluate_alerts(process, alert_name="PromptVersionRefused")
    assert set(alert_history.firing_minutes) == ({"PromptVersionRefused warning"} if should_fire else set())
    if should_fire:
        assert alert_history.get_descriptions("PromptVersionRefused warning") == [
            "sum in app: 20% of responses to prompt version v10 are refused or filtered. "
            "The threshold is 1%. Mostly model m1, outcome refused, reason refusal. "
            "The previous version is v9. The usual cap is 1000."
        ]


def test_unexpected_on_first_occurrence_fires_for_each_reason(evaluate_alerts):
    process = Process().run_minutes(3, (COMPLETE, 5)).add(UNEXPECTED).add(replace(UNEXPECTED, reasons=()), 2)
    alert_history = evaluate_alerts(process.run_minutes(2))
    assert set(alert_history.firing_minutes) == {"Unexpected warning"}
    assert alert_history.get_descriptions("Unexpected warning") == [
        f"sum in app: unexpected stop reason {displayed_value}, {count} in the last 6 hours. "
        f"Mostly model m1, outcome unexpected, reason {reason}. The usual cap is 1000."
        for displayed_value, count, reason in (("(none)", 2, "none"), ("brand_new", 1, "brand_new"))
    ]


def test_unexpected_after_six_hours_resolves(evaluate_alerts):
    alert_history = evaluate_alerts(
        Process().run_minutes(3).add(UNEXPECTED).run_minutes(365), alert_name="Unexpected"
    )
    assert (set(alert_history.firing_minutes), alert_history.alerts) == ({"Unexpected warning"}, {})


# Services


@pytest.mark.parametrize(
    ("stage", "error_count", "should_fire"),
    [("response", 1, False), ("response", 9, True), ("patch", 1, True)],
)
def test_instrumentation_failing_depends_on_stage_and_ratio(evaluate_alerts, stage, error_count, should_fire):
    alert_history = evaluate_alerts(
        Process().run_minutes(5, (COMPLETE, 400)).add_error(stage, error_count).run_minutes(3)
    )
    assert set(alert_history.firing_minutes) == ({"InstrumentationFailing warning"} if should_fire else set())
    if should_fire:
        assert alert_history.get_descriptions("InstrumentationFailing warning") == [
            f"app: {error_count} failed at stage {stage} of otel-stopreason in the last hour. "
            f"Some generations may not be counted. {BUSIEST_TEXT}"
        ]


def test_service_silent_fires_for_a_service_but_not_a_replaced_pod(evaluate_alerts):
    stopped_processes = [
        Process(job=job).run_minutes(5, (COMPLETE, 5)).run_minutes(20, is_scraped=False) for job in "ab"
    ]
    replacement_process = (
        Process(job="b", instance="new").run_minutes(10, is_scraped=False).restart().run_minutes(15)
    )
    alert_history = evaluate_alerts(*stopped_processes, replacement_process)
    assert set(alert_history.firing_minutes) == {"ServiceSilent warning"}
    assert alert_history.get_descriptions("ServiceSilent warning") == [
        "a has stopped reporting; previous instance count: 1. "
        f"No other stop-reason alert can fire for it. {BUSIEST_TEXT}"
    ]


def test_traffic_vanished_fires_only_after_continuous_traffic(evaluate_alerts):
    continuous_process = Process().run_minutes(32 * 60, (COMPLETE, 1)).run_minutes(70)
    daytime_process = Process(job="office").run_minutes(9 * 60, (COMPLETE, 1)).run_minutes(14 * 60)
    daytime_process.run_minutes(9 * 60, (COMPLETE, 1)).run_minutes(70)
    assert evaluate_alerts(
        continuous_process, daytime_process, alert_name="TrafficVanished"
    ).get_descriptions("TrafficVanished warning") == [
        "app reports, but with 0 generations in the last hour. "
        f"It previously had generations in every hour of the day. {BUSIEST_TEXT}"
    ]


@pytest.mark.parametrize(
    "target",
    [
        {"job": "app", "instance": "a", "endpoint": "metrics"},
        {"job": "collector", "exported_job": "app", "exported_instance": "a"},
        {"job": "other", "service_name": "app"},
    ],
    ids=["service monitor", "collector", "service_name"],
)
def test_alert_text_with_renamed_labels_names_service_and_endpoint(evaluate_alerts, target):
    [description] = evaluate_alerts(Process(**target).run_minutes(5, *build_traffic(10, 5))).get_descriptions(
        PAGE_ALERT
    )
    assert description == f"sum in app: 50% of responses are truncated. The threshold is 1%. {CAUSE_TEXT}"


@pytest.mark.parametrize(
    ("label", "flags", "service"),
    [
        ("cluster", [], "app (eu)"),
        ("k8s_cluster_name", [], "app (eu)"),
        ("region", ["--group-by=region"], "app"),
    ],
)
def test_alerts_sum_instances_and_separate_clusters(evaluate_alerts, label, flags, service):
    pods = [
        Process(job="app", instance=instance, **{label: value}).run_minutes(5, traffic)
        for value, instance, traffic in [
            ("eu", "a", (TRUNCATED, 5)),
            ("eu", "b", (COMPLETE, 15)),
            ("us", "a", (COMPLETE, 5000)),
        ]
    ]
    [page_alert] = evaluate_alerts(*pods, flags=flags).alerts[PAGE_ALERT]
    assert page_alert.labels[label] == "eu"
    assert page_alert.annotations["summary"] == f"sum in {service}: 25% of responses are truncated"


def test_alert_links_use_the_configured_urls(evaluate_alerts):
    flags = ["--runbook-url=https://wiki.example/llm", "--grafana-url=https://grafana.example/"]
    process = Process().run_minutes(5, *build_traffic(10, 5, endpoint="a&b c"))
    [page_alert] = evaluate_alerts(process, flags=flags).alerts[PAGE_ALERT]
    assert page_alert.annotations["runbook_url"] == "https://wiki.example/llm#stopreasontruncationhigh"
    assert page_alert.annotations["dashboard_url"] == (
        "https://grafana.example/d/stopreason-endpoint?var-job=app&var-service_name=&var-namespace="
        "&var-cluster=&var-k8s_cluster_name=&var-endpoint=a%26b+c"
    )
