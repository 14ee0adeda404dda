"""Counts from real processes on Prometheus 2, Prometheus 3 and vmalert, scraped and through an OTLP receiver.

For five minutes, each export method has 45-second pods, a pod that restarts with the same labels, and a
stable pod.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.external import ROOT, find_free_port
from tests.support.monitoring_servers import (
    VERSIONS,
    build_scrape_config,
    run_otlp_receiver,
    run_prometheus,
    run_victoria_metrics,
)
from tests.support.payloads import build_chat_body
from tests.support.provider import Provider, json_response

pytestmark = [pytest.mark.slow, pytest.mark.extended]

RULES_PATH = ROOT / "alerts/rules.yml"
SCRAPE_SECONDS = 15
POD_SEQUENCES = [
    [(f"short{index}", 45) for index in range(7)],
    [("restarting", 105)] * 3,
    [("stable", 315)],
]
"""Each list is run in order, as pairs of pod name and lifetime in seconds."""
MATCHERS_BY_EXPORT_METHOD = {"scrape": 'job="scraped"', "otlp": 'service_name="pushed"'}


def run_pods(pods, export_method, build_environment, provider_urls, directory):
    """Run `pods` one after another, and return the generations that they sent, by outcome."""
    outcome_counts = Counter()
    for index, (name, lifetime) in enumerate(pods):
        temporary_directory = directory / f"{export_method}-{name}-{index}"
        temporary_directory.mkdir()
        exit_time = time.time() + lifetime
        # Generations after a process's last scrape are not counted. An OTLP exporter flushes at exit.
        stop_time = exit_time - (SCRAPE_SECONDS + 2 if export_method == "scrape" else 0)
        arguments = [*provider_urls, temporary_directory.name, str(stop_time), str(exit_time)]
        output = subprocess.check_output(
            [sys.executable, "-m", "tests.monitoring.traffic_process", *arguments],
            cwd=ROOT,
            env={**os.environ, "TMPDIR": str(temporary_directory), **build_environment(name)},
        )
        outcome_counts.update(json.loads(output))
    return outcome_counts


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Yield the servers by name, the clients that list their rules, and the counts by export method."""
    directory = tmp_path_factory.mktemp("deployment")
    ports = {name: find_free_port() for pods in POD_SEQUENCES for name, _ in pods}
    scrape_configs = [build_scrape_config("scraped", *ports.values(), interval=f"{SCRAPE_SECONDS}s")]
    config = {"scrape_configs": scrape_configs, "rule_files": [str(RULES_PATH)]}
    with ExitStack() as exit_stack:
        provider_urls = []
        for reason, token_count in (("stop", 10), ("length", 100)):
            provider = exit_stack.enter_context(Provider())
            provider.set_responses(json_response(build_chat_body(reason, token_count)))
            provider_urls.append(provider.url)
        servers = {
            version: exit_stack.enter_context(
                run_prometheus(version, directory / version, config, "--web.enable-remote-write-receiver")
            )
            for version in VERSIONS
        }
        rule_evaluators = dict(servers)
        servers["vmalert"], rule_evaluators["vmalert"] = exit_stack.enter_context(
            run_victoria_metrics(directory / "victoria", scrape_configs, RULES_PATH)
        )
        otlp_url = exit_stack.enter_context(
            run_otlp_receiver(directory / "vmagent", *[server.url for server in servers.values()])
        )
        environment_builders = {
            "scrape": lambda name: {
                "OTEL_PYTHON_STOPREASON_METRICS": "prometheus",
                "OTEL_PYTHON_STOPREASON_PROMETHEUS_PORT": str(ports[name]),
            },
            "otlp": lambda name: {
                "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": otlp_url,
                "OTEL_METRIC_EXPORT_INTERVAL": str(SCRAPE_SECONDS * 1000),
                "OTEL_RESOURCE_ATTRIBUTES": f"service.name=pushed,service.instance.id={name}",
            },
        }
        time.sleep(60)  # Wait for the first evaluation of every rule group.
        with ThreadPoolExecutor(2 * len(POD_SEQUENCES)) as pool:
            futures = {
                export_method: [
                    pool.submit(run_pods, pods, export_method, build_environment, provider_urls, directory)
                    for pods in POD_SEQUENCES
                ]
                for export_method, build_environment in environment_builders.items()
            }
        time.sleep(180)  # The rules' offset, one evaluation, and the delays of vmalert and VictoriaMetrics.
        expected_counts = {
            export_method: sum((future.result() for future in pod_futures), Counter())
            for export_method, pod_futures in futures.items()
        }
        yield servers, rule_evaluators, expected_counts


@pytest.mark.parametrize("export_method", MATCHERS_BY_EXPORT_METHOD)
@pytest.mark.parametrize("engine", [*VERSIONS, "vmalert"])
def test_recorded_counts_with_short_pods_and_restarts_are_within_one_percent(
    deployment, engine, export_method
):
    servers, _, expected_counts = deployment
    matcher = MATCHERS_BY_EXPORT_METHOD[export_method]
    query = f"sum_over_time(stopreason:generations:increase1m{{{matcher}}}[1h])"
    outcome_counts = servers[engine].sum_by_label("outcome", query)
    print(engine, export_method, outcome_counts, dict(expected_counts[export_method]))
    assert outcome_counts == pytest.approx(dict(expected_counts[export_method]), rel=0.01)


@pytest.mark.parametrize("engine", [*VERSIONS, "vmalert"])
def test_truncation_page_on_each_engine_fires_and_names_the_cause(deployment, engine):
    rules = [rule for group in deployment[1][engine].fetch_data("rules")["groups"] for rule in group["rules"]]
    assert [rule["lastError"] for rule in rules if rule["health"] != "ok"] == []
    page_descriptions = [
        alert["annotations"]["description"]
        for rule in rules
        for alert in rule.get("alerts") or ()
        if alert["labels"]["severity"] == "critical"
    ]
    assert page_descriptions
    for description in page_descriptions:
        assert "The threshold is 1%. Most common cause: requested_cap, with model " in description
