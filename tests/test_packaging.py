"""Tests that the commands run when installed from a wheel or a git URL into an empty environment."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.cli.conftest import APP_PRELUDE
from tests.support import payloads
from tests.support.cli import read_journal
from tests.support.external import ROOT, find_executable
from tests.support.provider import json_response

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="POSIX paths")]


def run_checked_command(*command, cwd, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")
    }
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def checkout(tmp_path):
    """Copy the files that a build needs to a temporary directory."""
    checkout_copy = tmp_path / "a checkout"
    for name in ("src", "scripts"):
        shutil.copytree(ROOT / name, checkout_copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout_copy)
    return checkout_copy


def install_package(requirement, checkout):
    """Install `requirement` into a new environment, delete `checkout`, and return the bin directory."""
    directory = checkout.parent
    run_checked_command(find_executable("uv"), "venv", "--python", sys.executable, "env", cwd=directory)
    run_checked_command(
        find_executable("uv"), "pip", "install", "--python", "env", requirement, cwd=directory
    )
    shutil.rmtree(checkout)
    return directory / "env/bin"


def assert_demo_runs(*command, cwd, **variables):
    result = run_checked_command(*command, "--journal", "demo.jsonl", cwd=cwd, **variables)
    assert "simulated provider" in result.stdout
    assert "512" in result.stdout
    assert len(read_journal(cwd / "demo.jsonl")) > 100
    (cwd / "demo.jsonl").unlink()
    return result


def test_wheel_install_runs_commands(checkout, tmp_path, provider):
    run_checked_command(
        find_executable("uv"),
        "build",
        "--python",
        sys.executable,
        "--out-dir",
        tmp_path / "dist",
        cwd=checkout,
    )
    [wheel_path] = (tmp_path / "dist").glob("*.whl")
    sources = {
        str(source_path.relative_to(checkout / "src"))
        for source_path in (checkout / "src").rglob("*")
        if source_path.is_file()
    }
    with zipfile.ZipFile(wheel_path) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources

    bin_directory = install_package(wheel_path, checkout)
    command = bin_directory / "otel-stopreason"
    assert_demo_runs(command, "demo", cwd=tmp_path)

    # `run` needs no distro, no exporter and no SDK.
    assert not list(bin_directory.parent.glob("lib/*/site-packages/opentelemetry_distro*"))
    provider.set_responses(json_response(payloads.build_chat_body("length", 64)))
    app_command = (bin_directory / "python", "-c", APP_PRELUDE + "send_request()")
    result = run_checked_command(command, "run", "--", *app_command, cwd=tmp_path, PROVIDER=provider.url)
    assert "truncated" in result.stderr


def test_git_url_install_runs_demo(checkout, tmp_path):
    git_command = (find_executable("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for git_arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run_checked_command(*git_command, *git_arguments, cwd=checkout, GIT_CONFIG_GLOBAL=os.devnull)
    source_directory = checkout.rename(tmp_path / "repository")
    assert_demo_runs(
        install_package(f"git+{source_directory.as_uri()}", source_directory) / "otel-stopreason",
        "demo",
        cwd=tmp_path,
    )


def test_demo_script_needs_only_python(checkout, tmp_path):
    tools_directory = tmp_path / "tools"
    tools_directory.mkdir()
    (tools_directory / "python3").symlink_to(os.path.realpath(sys.executable))
    script, path = checkout / "scripts/demo", f"{tools_directory}:{os.defpath}"
    assert "Installing" in assert_demo_runs(script, cwd=tmp_path, PATH=path).stderr
    assert not list(checkout.glob(".venv/lib/*/site-packages/pytest"))
    assert assert_demo_runs(script, cwd=tmp_path, PATH=path).stderr == ""
