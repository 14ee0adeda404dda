"""Tests how `otel-stopreason run` instruments the Python processes of a program."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

from tests.support.cli import read_journal, run_cli
from tests.support.external import NO_EXPORTERS, find_executable


def test_bootstrap_instruments_every_type_of_child_process(run_app, journal_path):
    result = run_app("""
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            subprocess.run(f'"{sys.executable}" -c "import app; app.send_request()"', shell=True, check=True)
            for method in ["fork", *multiprocessing.get_all_start_methods()]:
                child = multiprocessing.get_context(method).Process(target=send_request)
                child.start()
                child.join()
                send_request()
                print(method)
    """)
    assert len(read_journal(journal_path)) == 1 + 2 * len(result.stdout.split()) > 1


def test_bootstrap_without_client_import_loads_no_dependency(run_app):
    result = run_app("""
        import importlib.util, sys
        assert importlib.util.find_spec("httpx").loader.get_filename().endswith("__init__.py")
        print(sorted({"logging", "opentelemetry", "otel_stopreason", "wrapt"} & sys.modules.keys()))
    """)
    assert result.stdout == "[]\n"


def test_trigger_modules_cover_every_hook_that_records_calls(run_app):
    result = run_app(
        """
        import importlib, sys, wrapt
        hooked_names = []
        wrapt.register_post_import_hook = lambda hook, name: hooked_names.append(name)
        triggers = next(finder for finder in sys.meta_path if hasattr(finder, "_callback"))._module_names
        importlib.import_module("otel_stopreason._instrumentation")
        print(*(name for name in hooked_names if not name.startswith(triggers)))
        print(*(name for name in triggers if name in sys.modules))
        """
    )
    uncovered_names, imported_triggers = (line.split() for line in result.stdout.splitlines())
    # Hooks on these modules have an effect only after a client or this package has been imported.
    package_names = {name.partition(".")[0] for name in uncovered_names}
    assert "concurrent" in package_names
    assert package_names <= sys.stdlib_module_names | {"opentelemetry", "vcr"}
    assert imported_triggers == ["otel_stopreason._instrumentation"]


@pytest.mark.parametrize(
    ("code", "expected_endpoints"),
    [
        (
            """
            import flask
            app = flask.Flask("app")
            app.get("/items/<id>")(lambda id: send_request() or "")
            app.test_client().get("/items/1")
            """,
            ["/items/<id>"],
        ),
        (
            """
            from concurrent.futures import ThreadPoolExecutor
            from otel_stopreason import endpoint
            with endpoint("batch"), ThreadPoolExecutor() as pool:
                pool.submit(send_request)
            """,
            ["batch"],
        ),
        (
            """
            import http.client  # urllib3 1.26 imports it under the global import lock, which can deadlock.
            from threading import Thread
            def send_with_httpx():
                import httpx
                httpx.post(URL, json={"model": "m"})
            def import_package():
                from otel_stopreason import watch
                send_request()
            for target in (send_request, send_with_httpx, import_package) * 2:
                Thread(target=target).start()
            """,
            [None] * 6,
        ),
        ("os.environ.clear(); send_request(); assert not os.environ", [None]),
    ],
    ids=["framework first", "thread pool first", "concurrent imports", "cleared environment"],
)
def test_bootstrap_with_late_client_import_records_first_call(
    code, expected_endpoints, run_app, journal_path
):
    result = run_app(code)
    assert "Traceback" not in result.stderr
    assert [record["endpoint"] for record in read_journal(journal_path)] == expected_endpoints


def test_bootstrap_leaves_original_loader_on_client_module(run_app):
    result = run_app(
        "import httpx; print(type(httpx.__loader__).__name__, type(httpx.__spec__.loader).__name__)"
    )
    assert result.stdout == "SourceFileLoader SourceFileLoader\n"


@pytest.mark.parametrize("exception_name", ["TimeoutError", "KeyboardInterrupt"])
def test_bootstrap_with_signal_during_instrumenting_propagates_exception(
    exception_name, run_app, journal_path
):
    result = run_app(f"""
        import signal, sys

        def raise_exception(*_):
            raise {exception_name}

        class SignalOnImport:
            def find_spec(self, name, *_):
                if name == "opentelemetry":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGALRM)

        signal.signal(signal.SIGALRM, raise_exception)
        sys.meta_path.insert(0, SignalOnImport())
        try:
            import urllib3
        except {exception_name}:
            print("propagated")
        send_request()
    """)
    assert result.stdout == "propagated\n"
    assert len(read_journal(journal_path)) == 1


def test_bootstrap_with_missing_dependency_reports_it_and_runs_program(run_app, provider):
    result = run_app("import sys; sys.modules['wrapt'] = None; send_request()")
    assert (result.returncode, len(provider.requests)) == (0, 1)
    assert f"cannot instrument {sys.executable} (ModuleNotFoundError" in result.stderr
    assert "no generations" not in result.stderr


def test_bootstrap_imports_existing_sitecustomize(run_app, tmp_path, journal_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("VALUE = 7")
    source_code = "import sitecustomize, sys; print(sitecustomize.VALUE, sys.path[1:])"
    result = run_app(source_code + "; send_request()", env={"PYTHONPATH": tmp_path / "site"})
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert result.stdout == subprocess.check_output(
        [sys.executable, "-c", source_code], env=environment, text=True
    )
    assert len(read_journal(journal_path)) == 1


def test_bootstrap_with_failing_sitecustomize_still_instruments(run_app, tmp_path, journal_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import urllib3, no_such_module")
    result = run_app("send_request()", env={"PYTHONPATH": tmp_path / "site"})
    # The ModuleNotFoundError message is printed twice: by the `run` process and by its child process.
    assert result.stderr.count("No module named 'no_such_module'") == 2
    assert len(read_journal(journal_path)) == 1


@pytest.mark.parametrize("app_journal", ["app.jsonl", "journal.jsonl"])
def test_bootstrap_with_self_instrumenting_app_keeps_its_options(
    run_app, tmp_path, journal_path, app_journal
):
    result = run_app(f"""
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from otel_stopreason import StopReasonInstrumentor

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        if not StopReasonInstrumentor().is_instrumented_by_opentelemetry:
            StopReasonInstrumentor().instrument(journal={app_journal!r})
        send_request()
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        counters = [metric for scope in scopes for metric in scope.metrics
            if metric.name == "stopreason.generations"]
        print(sum(point.value for counter in counters for point in counter.data.data_points))
    """)
    assert result.stdout == "1\n"
    assert len(read_journal(journal_path)) == len(read_journal(tmp_path / app_journal)) == 1
    assert "already" not in result.stderr


def test_bootstrap_with_journal_variable_writes_both_journals(run_app, tmp_path, journal_path):
    run_app("os.chdir('/'); send_request()", env={"OTEL_PYTHON_STOPREASON_JOURNAL": "app.jsonl"})
    assert len(read_journal(journal_path)) == len(read_journal(tmp_path / "app.jsonl")) == 1


@pytest.mark.parametrize("position", ["inside", "outside"])
def test_bootstrap_with_opentelemetry_instrument_records_once(run_app, journal_path, position):
    launcher_path = find_executable("opentelemetry-instrument")
    if position == "outside" and version("opentelemetry-instrumentation").startswith("0.51"):
        pytest.skip("this version of opentelemetry-instrument does not instrument child processes")
    options = (
        {"python": (launcher_path, sys.executable)} if position == "inside" else {"wrapper": (launcher_path,)}
    )
    result = run_app("send_request()", env=NO_EXPORTERS | {"OTEL_TRACES_EXPORTER": "console"}, **options)
    assert len(read_journal(journal_path)) == result.stdout.count('"stopreason.outcome"') == 1
    assert "already" not in result.stderr


def test_bootstrap_with_invalid_option_logs_it_and_records(run_app, journal_path):
    result = run_app("send_request()", env={"OTEL_PYTHON_STOPREASON_METRICS": "statsd"})
    assert "OTEL_PYTHON_STOPREASON_METRICS" in result.stderr
    assert (result.returncode, len(read_journal(journal_path))) == (0, 1)


@pytest.mark.skipif(os.name == "nt", reason="POSIX paths")
def test_bootstrap_without_package_warns_while_program_runs(tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    interpreter_path = tmp_path / "empty/bin/python"
    command = [find_executable("otel-stopreason"), "run", "--", interpreter_path, "-c", "print(input())"]
    pipe_options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, cwd=tmp_path, **pipe_options) as process:
        warning_line = process.stderr.readline()
        assert process.communicate("input\n") == ("input\n", "")
    assert (
        f"cannot instrument {interpreter_path} (ModuleNotFoundError: No module named 'otel_stopreason')"
        in warning_line
    )
    assert process.returncode == 0


@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_bootstrap_with_environment_ignored_reports_nothing_instrumented(flag):
    result = run_cli("run", "--", sys.executable, flag, "-c", "pass")
    assert result.returncode == 0
    assert "nothing was instrumented" in result.stderr


def test_dict_config_after_instrumenting_keeps_asyncio_logger_enabled(run_app):
    result = run_app("""
        import logging, logging.config, urllib3
        app_logger = logging.getLogger("app")
        logging.config.dictConfig({"version": 1})
        import asyncio

        app_logger.error("disabled by dictConfig")
        asyncio.new_event_loop().call_exception_handler({"message": "a task failed"})
    """)
    assert result.stderr.startswith("a task failed\n")
