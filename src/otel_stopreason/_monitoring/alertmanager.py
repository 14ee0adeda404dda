"""Alertmanager's grouping and inhibition, which limit each incident to one notification."""

from typing import Any

from otel_stopreason._monitoring.ratio_condition import PAGE, TICKET
from otel_stopreason._monitoring.recorded_series import ALERT_PREFIX
from otel_stopreason._monitoring.settings import Settings

_IS_PAGE, _IS_TICKET = (f'severity = "{policy.severity}"' for policy in (PAGE, TICKET))


def build_alertmanager_config(settings: Settings) -> dict[str, Any]:
    """Return an Alertmanager configuration whose two receivers have no integration yet."""
    page_route = {
        "matchers": [_IS_PAGE],
        "receiver": "stopreason-pages",
        "group_wait": "30s",
        "group_interval": "5m",
        "repeat_interval": "12h",
    }
    route = {
        "matchers": [_build_name_matcher(".+")],
        "receiver": "stopreason-tickets",
        # `group_by` omits `endpoint`: one faulty release or provider outage affects many endpoints.
        "group_by": list(settings.service_labels),
        # The delay lets a page for the same incident arrive and inhibit the ticket.
        "group_wait": "5m",
        "group_interval": "30m",
        "repeat_interval": "24h",
        "routes": [page_route],
    }
    return {
        "route": {"receiver": "stopreason-tickets", "routes": [route]},
        "inhibit_rules": _build_inhibit_rules(settings.endpoint_labels),
        "receivers": [{"name": "stopreason-pages"}, {"name": "stopreason-tickets"}],
    }


def _build_inhibit_rules(labels: tuple[str, ...]) -> list[dict[str, list[str]]]:
    """Return the rules that inhibit redundant target alerts while a source alert fires."""

    def build_rule(source: list[str], target: list[str], *extra_labels: str) -> dict[str, list[str]]:
        return {"source_matchers": source, "target_matchers": target, "equal": [*labels, *extra_labels]}

    return [
        build_rule(
            [_build_name_matcher(".+"), _IS_PAGE], [_build_name_matcher(".+"), _IS_TICKET], "alertname"
        ),
        build_rule(
            [_build_name_matcher("TruncationHigh|MustFinish"), _IS_PAGE],
            [_build_name_matcher("CapMismatch|WallBelowCap|ReasoningBudget|NearCap")],
        ),
        build_rule([_build_name_matcher("CapMismatch|CapLowered")], [_build_name_matcher("NearCap")]),
        build_rule([_build_name_matcher("PromptVersionRefused")], [_build_name_matcher("RefusalsUp")]),
        build_rule([_build_name_matcher("ServiceSilent")], [_build_name_matcher("TrafficVanished")]),
    ]


def _build_name_matcher(regex: str) -> str:
    return f'alertname =~ "{ALERT_PREFIX}({regex})"'
