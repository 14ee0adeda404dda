"""Renders the runbook page, which is exported with the rules so that it can be published at their links."""

from collections import defaultdict
from importlib.resources import files

import jinja2

from otel_stopreason._monitoring.recorded_series import ALERT_PREFIX
from otel_stopreason._monitoring.rule_groups import build_rule_groups
from otel_stopreason._monitoring.settings import EndpointThreshold, Settings
from otel_stopreason._monitoring.threshold_rules import MAX_DECLINED_THRESHOLD


def render_runbooks() -> str:
    """Return the page as Markdown, with one section for each alert."""
    severities = defaultdict(list)
    # `ThresholdUnmatched` is generated only if `endpoint_thresholds` is not empty.
    for group in build_rule_groups(Settings(endpoint_thresholds=(EndpointThreshold("*", 0),))):
        for rule in group["rules"]:
            if "alert" in rule:
                severities[rule["alert"]].append(rule["labels"]["severity"])
    template_source = files(__package__).joinpath("runbooks.md.j2").read_text("utf-8")
    template = jinja2.Environment(undefined=jinja2.StrictUndefined).from_string(template_source)
    return template.render(
        prefix=ALERT_PREFIX,
        severities=dict(severities),
        max_declined_percent=round(MAX_DECLINED_THRESHOLD * 100),
    )
