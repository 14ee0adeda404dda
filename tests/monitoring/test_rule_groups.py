"""Tests the structure of the rule groups, their documentation, and Alertmanager's routing."""

import re

import pytest
import yaml

from otel_stopreason._monitoring.render import render_files
from otel_stopreason._monitoring.rule_groups import build_rule_groups
from otel_stopreason._monitoring.settings import EndpointThreshold, Settings
from tests.monitoring.rule_evaluation import find_recorded_inputs
from tests.support.external import ROOT
from tests.support.monitoring_servers import VERSIONS, run_program

RENDERED_FILES = render_files(Settings())
ENDPOINT_THRESHOLDS = tuple(EndpointThreshold(f"/route{index}/*", 0.05, "shop") for index in range(50))
RULE_GROUPS = build_rule_groups(Settings(endpoint_thresholds=ENDPOINT_THRESHOLDS))
ALERT_RULES = [rule for group in RULE_GROUPS for rule in group["rules"] if "alert" in rule]


def test_groups_with_many_thresholds_have_at_most_20_rules():
    assert max(len(group["rules"]) for group in RULE_GROUPS) <= 20


def test_rules_read_only_series_of_earlier_groups():
    available_names = set()
    for index, group in enumerate(RULE_GROUPS):
        later_names = {
            rule.get("record") for later_group in RULE_GROUPS[index:] for rule in later_group["rules"]
        }
        for rule in group["rules"]:
            input_series = find_recorded_inputs(f"{rule['expr']} {rule.get('annotations')}")
            assert input_series <= available_names - later_names, rule
            assert "ALERTS" not in rule["expr"]
        available_names |= {rule.get("record") for rule in group["rules"]}


def test_prometheus_rule_resource_has_the_same_groups():
    assert yaml.safe_load(RENDERED_FILES["alerts/prometheusrule.yml"])["spec"] == yaml.safe_load(
        RENDERED_FILES["alerts/rules.yml"]
    )


def test_each_alert_has_a_runbook_and_a_documented_severity():
    page_text = (ROOT / "docs/alerts.md").read_text()
    for rule in ALERT_RULES:
        alert_name, severity = rule["alert"], rule["labels"]["severity"]
        assert f"\n## {alert_name}\n" in RENDERED_FILES["docs/runbooks.md"]
        assert re.search(rf"\| `{alert_name}` \| [^|]*{severity}", page_text), alert_name


def test_inhibit_rules_name_existing_alerts():
    alternatives = re.findall(r"StopReason\(([\w|]+)\)", RENDERED_FILES["alerts/alertmanager.yml"])
    alert_names = {f"StopReason{name}" for alternative in alternatives for name in alternative.split("|")}
    assert alert_names and alert_names <= {rule["alert"] for rule in ALERT_RULES}


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_rules_pass_promtool_check(version, tmp_path):
    path = tmp_path / "rules.yml"
    path.write_text(yaml.safe_dump({"groups": RULE_GROUPS}))
    assert "SUCCESS" in run_program(version, "promtool", "check", "rules", "--lint-fatal", path)


@pytest.mark.slow
@pytest.mark.parametrize(("severity", "receiver"), [("critical", "pages"), ("warning", "tickets")])
def test_routing_by_severity_selects_the_receiver(severity, receiver):
    arguments = [
        f"--config.file={ROOT / 'alerts/alertmanager.yml'}",
        "alertname=StopReasonX",
        f"severity={severity}",
    ]
    output = run_program("alertmanager", "amtool", "config", "routes", "test", *arguments)
    assert output.strip() == f"stopreason-{receiver}"
