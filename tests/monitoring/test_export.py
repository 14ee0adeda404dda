"""Tests the `export` command: its flags, its configuration file, and the files that it replaces."""

import shlex

import pytest

from otel_stopreason._cli import main
from otel_stopreason._monitoring.render import render_files
from otel_stopreason._monitoring.settings import EndpointThreshold, Settings
from tests.support.docs import get_code_block
from tests.support.external import ROOT
from tests.support.subprocesses import run_python

DEFAULT_FILES = render_files(Settings())


def assert_exported(directory, settings):
    for path, text in render_files(settings).items():
        assert (directory / path).read_text("utf-8") == text, path


def run_documented_command(heading):
    _, *arguments = shlex.split(get_code_block("docs/alerts.md", "sh", heading).code.replace("\\\n", ""))
    assert main(arguments) == 0


@pytest.mark.parametrize("path", DEFAULT_FILES)
def test_committed_file_is_current(path):
    assert (ROOT / path).read_text() == DEFAULT_FILES[path], "run: otel-stopreason export ."


def test_documented_flags_set_thresholds_labels_and_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_documented_command("Your own thresholds")
    expected = Settings(
        truncated=0.02,
        endpoint_thresholds=(EndpointThreshold("POST /invoices", 0.0), EndpointThreshold("titles", 0.2)),
        resource_labels=(("release", "kube-prometheus-stack"),),
        runbook_url="https://wiki.example.com/llm-runbooks",
    )
    assert_exported(tmp_path / "monitoring", expected)


def test_documented_configuration_file_sets_thresholds_by_service(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heading = "Thresholds in the configuration file"
    (tmp_path / "stopreason.toml").write_text(get_code_block("docs/alerts.md", "toml", heading).code)
    run_documented_command(heading)
    expected = Settings(
        endpoint_thresholds=(
            EndpointThreshold("/invoices", 0.0, "billing"),
            EndpointThreshold("/titles/*", 0.2),
        ),
        grafana_url="https://grafana.example.com",
    )
    assert_exported(tmp_path / "monitoring", expected)


def test_flags_with_configuration_file_from_environment_take_precedence(tmp_path, monkeypatch):
    config_path = tmp_path / "stopreason.toml"
    config_path.write_text("""
        endpoints.a.threshold = "9%"
        [export]
        threshold = "9%"
        interrupted = "9%"
        near_cap = "7%"
        group_by = ["region"]
        labels = { release = "old", team = "ml" }
    """)
    monkeypatch.setenv("OTEL_PYTHON_STOPREASON_CONFIG", str(config_path))
    flags = [
        "--threshold=3%",
        "--threshold=a=4%",
        "--interrupted=5%",
        "--group-by=zone",
        "--label=release=new",
    ]
    assert main(["export", str(tmp_path), *flags, "--trace-datasource=jaeger"]) == 0
    expected = Settings(
        truncated=0.03,
        interrupted=0.05,
        near_cap=0.07,
        endpoint_thresholds=(EndpointThreshold("a", 0.04),),
        service_labels=(*Settings().service_labels, "region", "zone"),
        resource_labels=(("release", "new"), ("team", "ml")),
        trace_datasource="jaeger",
    )
    assert_exported(tmp_path, expected)


@pytest.mark.parametrize("text", ["0.5%", "0,5 %", " .005 ", "5e-3"])
def test_threshold_in_any_notation_gives_the_same_files(tmp_path, text):
    assert main(["export", str(tmp_path), f"--threshold={text}"]) == 0
    assert_exported(tmp_path, Settings(truncated=0.005))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threshold=5"], "--threshold must be a ratio below 1"),
        (["--threshold=a=nan"], "--threshold must be a ratio below 1"),
        (["--threshold==2%"], "--threshold requires a non-empty, printable endpoint name"),
        (["--must-finish=a\nb"], "--must-finish requires a non-empty, printable endpoint name"),
        (
            ["--threshold=a=2%", "--must-finish=a"],
            "--must-finish: conflicting thresholds for 'a'",
        ),
        (["--interrupted=0"], "--interrupted must be above 0"),
        (["--group-by=a-b"], "must be a Prometheus label name"),
        (["--group-by=model"], "'model' is reserved"),
        (["--label=release"], "must be a Kubernetes label"),
        (["--runbook-url=https://a.example/{{x}}"], "without spaces, braces or #"),
        (["--trace-datasource=a b"], "must be a Grafana UID"),
        (["--config=missing.toml"], "missing.toml"),
    ],
)
def test_invalid_flag_writes_nothing(tmp_path, capsys, flags, message):
    assert main(["export", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_invalid_value_in_configuration_file_names_its_key(tmp_path, capsys):
    config_path = tmp_path / "stopreason.toml"
    config_path.write_text('export.grafana_url = "grafana.example"')
    assert main(["export", str(tmp_path / "output"), f"--config={config_path}"]) == 2
    assert "export.grafana_url must be an http or https URL" in capsys.readouterr().err


def test_existing_file_is_replaced_only_if_unedited_or_forced(tmp_path, capsys):
    command, path = ["export", str(tmp_path)], tmp_path / "alerts/alertmanager.yml"
    assert main(command) == 0
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert main([*command, "--threshold=3%"]) == 0
    path.write_text(edited_text := path.read_text() + "  webhook_configs: []\n")
    assert main(command) == 2
    assert "alertmanager.yml" in capsys.readouterr().err
    assert path.read_text() == edited_text
    assert main([*command, "--force"]) == 0
    assert_exported(tmp_path, Settings())


def test_export_without_development_packages_writes_the_same_files(tmp_path):
    source_code = """
        import sys
        sys.modules["grafana_foundation_sdk"] = None
        from otel_stopreason._cli import main
        sys.exit(main(["export", sys.argv[1]]))
    """
    run_python(source_code, tmp_path)
    assert_exported(tmp_path, Settings())
