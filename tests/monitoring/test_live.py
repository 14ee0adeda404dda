"""Tests the generated files in a real Prometheus and Alertmanager that monitor the seven-route service."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

from tests.support.external import ROOT
from tests.support.faulty_service import (
    CLAMP_ROUTE,
    EMPTY_ROUTE,
    HEALTHY_ROUTE,
    LOOP_ROUTE,
    NEW_MODEL,
    RETRY_ROUTE,
    ROUTES,
    SERVICE_NAME,
    run_faulty_service,
)
from tests.support.monitoring_servers import (
    build_scrape_config,
    fetch_text,
    run_alertmanager,
    run_prometheus,
    wait_until,
)
from tests.support.provider import Provider, json_response

pytestmark = pytest.mark.slow
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def wait_for_series(server, expression, timeout):
    def has_series():
        assert server.query(expression), expression

    wait_until(has_series, timeout=timeout, interval=2)


def scale_durations(text, speed_factor):
    """Divide every Prometheus duration in `text` by `speed_factor`."""

    def scale_duration(match):
        return f"{int(match[1]) * SECONDS_PER_UNIT[match[2]] * 1000 // speed_factor}ms"

    return text if speed_factor == 1 else re.sub(r"\b(\d+)([smhd])\b", scale_duration, text)


@pytest.fixture(
    scope="module", params=[10, pytest.param(1, marks=pytest.mark.extended)], ids="speed{}".format
)
def deployment(request, tmp_path_factory):
    """Run the incident. With unscaled durations, the run takes about ten minutes."""
    directory, speed_factor = tmp_path_factory.mktemp("live"), request.param
    rules_path = directory / "rules.yml"
    rules_path.write_text(scale_durations((ROOT / "alerts/rules.yml").read_text(), speed_factor))
    with ExitStack() as exit_stack:
        webhook = exit_stack.enter_context(Provider())
        webhook.set_responses(json_response({}))
        alertmanager_config = yaml.safe_load(
            scale_durations((ROOT / "alerts/alertmanager.yml").read_text(), speed_factor)
        )
        for receiver in alertmanager_config["receivers"]:
            receiver["webhook_configs"] = [{"url": f"{webhook.url}/{receiver['name']}"}]
        alertmanager_url = exit_stack.enter_context(
            run_alertmanager(directory / "alertmanager", alertmanager_config)
        )
        service = exit_stack.enter_context(run_faulty_service(directory))
        service.send_requests(40)
        # Prometheus starts last, so its first scrape has all these calls: the case that increase() misses.
        alertmanager_targets = [{"targets": [alertmanager_url.removeprefix("http://")]}]
        config = {
            "scrape_configs": [
                build_scrape_config(
                    SERVICE_NAME, service.metrics_port, interval=scale_durations("15s", speed_factor)
                )
            ],
            "rule_files": [str(rules_path)],
            "alerting": {"alertmanagers": [{"static_configs": alertmanager_targets}]},
        }
        server = exit_stack.enter_context(run_prometheus("prometheus3", directory / "prometheus", config))
        timeout = 120 + 600 / speed_factor
        wait_for_series(server, "stopreason:sent_cap:tokens", timeout)
        service.change_model()
        service.send_requests(40)
        wait_for_series(server, 'ALERTS{alertname="StopReasonCapLowered"}', timeout)
        wait_for_series(
            server, f'ALERTS{{alertstate="firing", severity="critical", endpoint="{CLAMP_ROUTE}"}}', timeout
        )
        wait_for_series(
            server, f'ALERTS{{alertstate="firing", severity="warning", endpoint="{LOOP_ROUTE}"}}', timeout
        )
        yield SimpleNamespace(
            server=server, service=service, webhook=webhook, alertmanager_url=alertmanager_url
        )


def wait_for_alert(deployment, name, severity, endpoint):
    """Wait until Alertmanager has the alert, and return it."""
    expected_labels = {"alertname": f"StopReason{name}", "severity": severity, "endpoint": endpoint}

    def fetch_alert():
        alerts = json.loads(fetch_text(f"{deployment.alertmanager_url}/api/v2/alerts"))
        matching_alerts = [alert for alert in alerts if expected_labels.items() <= alert["labels"].items()]
        assert len(matching_alerts) == 1, alerts
        return matching_alerts[0]

    return wait_until(fetch_alert)


def test_recorded_counts_equal_the_generations_sent(deployment):
    generation_counts = deployment.server.sum_by_label(
        "endpoint", "sum_over_time(stopreason:generations:increase1m[1h])"
    )
    assert generation_counts == {route: deployment.service.count_generations(route) for route in ROUTES}
    rules = [rule for group in deployment.server.fetch_data("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_alert_for_clamp_states_both_caps(deployment):
    alert = wait_for_alert(deployment, "CapLowered", "warning", CLAMP_ROUTE)
    assert alert["annotations"]["description"] == (
        f"{CLAMP_ROUTE} in {SERVICE_NAME}: the sent cap was lowered from 1024 to 512. "
        f"It is sent to model {NEW_MODEL}."
    )


def test_page_for_loop_names_repetition_and_inhibits_its_ticket(deployment):
    page_alert, ticket_alert = (
        wait_for_alert(deployment, "TruncationHigh", severity, LOOP_ROUTE)
        for severity in ("critical", "warning")
    )
    assert "Most common cause: repetition" in page_alert["annotations"]["description"]
    assert (page_alert["status"]["state"], ticket_alert["status"]["state"]) == ("active", "suppressed")


def test_empty_output_fires_critical_alert(deployment):
    assert wait_for_alert(deployment, "EmptyOutput", "critical", EMPTY_ROUTE)["status"]["state"] == "active"


def test_retrying_and_healthy_routes_never_page(deployment):
    assert deployment.service.count_affected(RETRY_ROUTE) > 10
    page_count_query = 'count_over_time(ALERTS{alertstate="firing", severity="critical"}[1h])'
    paged_routes = set(deployment.server.sum_by_label("endpoint", page_count_query))
    assert paged_routes == set(ROUTES) - {RETRY_ROUTE, HEALTHY_ROUTE}


def test_pages_of_one_service_are_delivered_as_one_group(deployment):
    def get_notifications():
        bodies = [
            json.loads(body) for _, path, body in deployment.webhook.requests if path == "/stopreason-pages"
        ]
        assert bodies
        return bodies

    assert {body["groupLabels"]["job"] for body in wait_until(get_notifications)} == {SERVICE_NAME}
    assert len({body["groupKey"] for body in get_notifications()}) == 1
