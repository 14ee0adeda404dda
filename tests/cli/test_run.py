"""Tests the arguments, report, messages and exit status of `otel-stopreason run`."""

import os
import socket
import subprocess
import sys

import pytest

from tests.cli.conftest import APP_PRELUDE
from tests.support import payloads
from tests.support.cli import read_journal, run_cli
from tests.support.docs import get_code_block
from tests.support.external import BIN
from tests.support.provider import json_response

TRUNCATED_RESPONSE = json_response(payloads.build_chat_body("length", 64))
COMPLETE_RESPONSE = json_response(payloads.build_chat_body())
NAMED_REQUEST = """
    from otel_stopreason import endpoint
    with endpoint("/titles/7"):
        send_request()
"""


def test_run_without_journal_reports_to_stderr_and_leaves_no_file(run_app, tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    result = run_app(
        "send_request(); print(input())",
        input="input\n",
        keep_journal=False,
        env={"TMPDIR": temporary_directory},
    )
    assert (result.returncode, result.stdout) == (0, "input\n")
    assert "truncated" in result.stderr
    assert list(temporary_directory.iterdir()) == []


def test_run_with_existing_journal_appends_and_reports_new_records(run_app, provider, journal_path):
    run_app("os.chdir('/'); send_request()")
    provider.set_responses(json_response(payloads.build_chat_body("content_filter")))
    result = run_app("send_request()")
    first_record, second_record = read_journal(journal_path)
    assert (first_record["outcome"], first_record["cap"]) == ("truncated", 64)
    assert second_record["outcome"] == "filtered"
    assert "app.py:" in first_record["call_site"]
    assert "1 generation" in result.stderr


def test_run_with_no_llm_call_returns_program_status(run_app):
    result = run_app("raise SystemExit(3)")
    assert result.returncode == 3
    assert "no generations were seen" in result.stderr


def test_run_with_report_error_returns_program_status(run_app):
    result = run_app("send_request(); os.remove('journal.jsonl')")
    assert result.returncode == 0
    assert "cannot complete the report" in result.stderr


def test_run_with_http_errors_reports_status_codes(run_app, provider):
    provider.set_responses(*(json_response({"error": {}}, status=status) for status in (401, 500, 401)))
    result = run_app("for _ in range(3): send_request()")
    assert result.returncode == 0
    assert result.stderr == (
        "otel-stopreason run: 3 LLM calls failed and produced no generation: "
        "2 with HTTP 401 (127.0.0.1), 1 with HTTP 500 (127.0.0.1).\n"
    )


def test_run_with_generation_and_connection_error_reports_both(run_app):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        result = run_app(f"""
            send_request()
            URL = "http://127.0.0.1:{closed_socket.getsockname()[1]}/v1/chat/completions"
            import httpx
            httpx.post(URL, json={{"model": "m", "max_tokens": 64}}, trust_env=False)
        """)
    assert "truncated" in result.stderr
    assert "1 LLM call failed and produced no generation: 1 with ConnectError" in result.stderr


def test_run_with_http_error_from_other_api_reports_no_failed_call(run_app, provider):
    provider.set_responses(json_response({}, status=500))
    result = run_app("""
        import urllib3
        urllib3.PoolManager().request("POST", os.environ["PROVIDER"] + "/reports/generate")
    """)
    assert len(provider.requests) == 1
    assert "no generations were seen" in result.stderr


@pytest.mark.parametrize(
    ("ratio", "code", "expected_status", "message"),
    [
        ("25%", "for _ in range(4): send_request()", 0, ""),
        ("0,2", "for _ in range(4): send_request()", 1, "--fail-above 20%"),
        ("0", "send_request(); raise SystemExit(7)", 7, "--fail-above 0%"),
        ("0", "pass", 2, "--fail-above could not be checked"),
        ("0", "send_request(); os.remove('journal.jsonl')", 2, "--fail-above could not be checked"),
        (
            "60%",
            "send_request(); send_request(); open('journal.jsonl', 'a').write('{\"v\":1,')",
            2,
            "--fail-above could not be checked",
        ),
    ],
    ids=["at limit", "above limit", "program fails", "no generations", "report error", "partial write"],
)
def test_fail_above_sets_exit_status(ratio, code, expected_status, message, run_app, provider):
    provider.set_responses(TRUNCATED_RESPONSE, COMPLETE_RESPONSE)
    result = run_app(code, "--fail-above", ratio)
    assert result.returncode == expected_status
    assert message in result.stderr if message else "--fail-above" not in result.stderr


def test_config_gives_cap_to_program_and_threshold_to_gate(run_app, provider, tmp_path, journal_path):
    (tmp_path / "stopreason.toml").write_text('[endpoints."/titles/*"]\ncap = 64\nthreshold = "60%"\n')
    provider.set_responses(TRUNCATED_RESPONSE, COMPLETE_RESPONSE)
    source_code = NAMED_REQUEST + "        send_request()"
    python_command = ("sh", "-c", 'cd / && exec "$0" "$OLDPWD/$1"', sys.executable)
    result = run_app(source_code, "--config", "stopreason.toml", "--fail-above", "1%", python=python_command)
    assert result.returncode == 0, result.stderr
    assert [record["configured_cap"] for record in read_journal(journal_path)] == [64, 64]


def test_run_passes_program_arguments_unchanged():
    arguments = ["--journal", "--", "-h", "a b", ""]
    for separator in (["--"], []):
        result = run_cli(
            "run", *separator, sys.executable, "-c", "import sys; print(sys.argv[1:])", *arguments
        )
        assert result.stdout == f"{arguments}\n"


@pytest.mark.skipif(os.name == "nt", reason="POSIX exit statuses")
@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        ([], 2, "COMMAND is required"),
        (["--", "no-such-program"], 127, "cannot start 'no-such-program'"),
        (["--", "./app.py"], 126, "try: python ./app.py"),
        (["--journal", "absent/j.jsonl", "--", "touch", "ran"], 2, "cannot write --journal"),
        (["--journal", ".", "--", "touch", "ran"], 2, "not a regular file"),
        (["--fail-above", "2", "--", "touch", "ran"], 2, "must be a ratio below 1"),
        (["--config", "invalid.toml", "--", "touch", "ran"], 2, "unknown key endpoint"),
        (["--config", os.devnull, "--", "touch", "ran"], 2, "not a regular file"),
    ],
)
def test_run_with_invalid_arguments_does_not_start_program(arguments, expected_status, message, tmp_path):
    (tmp_path / "app.py").touch()
    (tmp_path / "invalid.toml").write_text("[endpoint]")
    result = run_cli("run", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (expected_status, "")
    assert message in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(os.name == "nt", reason="the examples need a POSIX shell")
@pytest.mark.parametrize(
    ("page", "heading", "expected_status"), [("docs/run.md", "run", 0), ("docs/ci.md", "Gate on a ratio", 1)]
)
def test_documented_example_reports_truncation(page, heading, expected_status, provider, tmp_path):
    provider.set_responses(TRUNCATED_RESPONSE)
    for name in ("app.py", "evaluate.py"):
        (tmp_path / name).write_text(APP_PRELUDE + "send_request()")
    environment = os.environ | {"PROVIDER": provider.url, "PATH": f"{BIN}:{os.environ['PATH']}"}
    command = ["sh", "-ec", get_code_block(page, "sh", heading).code]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr
    assert "truncated" in result.stderr
