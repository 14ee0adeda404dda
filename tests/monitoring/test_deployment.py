"""The Kubernetes resources of `export`, and the examples of docs/deployment.md that need no cluster."""

import json
import re
import shlex

import pytest
import yaml

from otel_stopreason._cli import main
from tests.support.docs import get_code_block
from tests.support.monitoring_servers import fetch_text
from tests.support.payloads import build_chat_body
from tests.support.provider import json_response
from tests.support.service import Service

PAGE_PATH = "docs/deployment.md"
POD_TEMPLATE = yaml.safe_load(get_code_block(PAGE_PATH, "yaml", "Kubernetes").code)["spec"]["template"]
[CONTAINER] = POD_TEMPLATE["spec"]["containers"]
ENVIRONMENT_VARIABLES = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    """The directory that the page's `export` command writes."""
    monkeypatch.chdir(tmp_path)
    export_command, apply_command = get_code_block(PAGE_PATH, "sh", "Kubernetes").code.splitlines()
    assert main(shlex.split(export_command)[1:]) == 0
    assert all((tmp_path / path).exists() for path in re.findall(r"-f (\S+)", apply_command))
    return tmp_path / "monitoring"


def test_pod_monitor_selects_metrics_port_of_example_deployment(output_directory):
    pod_monitor = yaml.safe_load((output_directory / "kubernetes/podmonitor.yml").read_text())
    [scrape_endpoint] = pod_monitor["spec"]["podMetricsEndpoints"]
    pod_labels = POD_TEMPLATE["metadata"]["labels"]
    ports = {port["name"]: str(port["containerPort"]) for port in CONTAINER["ports"]}
    assert pod_monitor["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert pod_monitor["spec"]["selector"]["matchLabels"].items() <= pod_labels.items()
    assert pod_labels[pod_monitor["spec"]["jobLabel"]] == ENVIRONMENT_VARIABLES["OTEL_SERVICE_NAME"]
    assert ports[scrape_endpoint["port"]] == ENVIRONMENT_VARIABLES["OTEL_PYTHON_STOPREASON_PROMETHEUS_PORT"]
    assert scrape_endpoint["honorLabels"] is True


def test_config_map_holds_exported_dashboards_within_annotation_limit(output_directory):
    config_map = yaml.safe_load((output_directory / "kubernetes/dashboards.yml").read_text())
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    paths = list(output_directory.glob("dashboards/*.json"))
    assert len(paths) == len(config_map["data"]) == 3
    for path in paths:
        embedded_dashboard = json.loads(config_map["data"][f"stopreason-{path.name}"])
        exported_dashboard = json.loads(path.read_text())
        assert embedded_dashboard | {"description": ""} == exported_dashboard | {"description": ""}
    assert len(json.dumps(config_map)) < 256 * 1024


@pytest.mark.slow
def test_example_deployment_command_serves_totals_of_all_workers(provider, tmp_path):
    service = Service()
    loopback_variables = {
        "GUNICORN_CMD_ARGS": f"--bind=127.0.0.1:{service.port} --timeout=120",
        "OTEL_PYTHON_STOPREASON_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_PYTHON_STOPREASON_PROMETHEUS_PORT": str(service.metrics_port),
    }
    provider.set_responses(json_response(build_chat_body()))
    with service.run_server(
        tmp_path, provider, shlex.join(CONTAINER["command"]), **ENVIRONMENT_VARIABLES | loopback_variables
    ):
        service.send_requests(12)
        metrics_text = fetch_text(f"http://127.0.0.1:{service.metrics_port}/metrics")
    assert re.findall(r"^stopreason_generations_total\{.*\} (\S+)", metrics_text, re.MULTILINE) == ["12.0"]
