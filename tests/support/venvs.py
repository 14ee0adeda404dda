"""Creates cached virtual environments for packages that conflict with the development dependencies."""

import hashlib
import os
import subprocess
import sys
from datetime import date
from importlib.metadata import requires

from tests.support.external import CACHE, ROOT, find_executable


def run_in_environment(name, requirements, *arguments, **variables):
    """Run Python on this checkout with `requirements` installed, assert success, and return its stdout."""
    interpreter_path = _create_environment(name, requirements) if requirements else sys.executable
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src"), **variables}
    result = subprocess.run(
        [interpreter_path, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _create_environment(name, requirements):
    """Return the interpreter path. The environment is recreated weekly to test new releases."""
    packages = [*requirements, *(line for line in requires("otel-stopreason") if "extra ==" not in line)]
    cache_key = (sys.version, packages, date.today().isocalendar()[:2])
    directory = CACHE / "venvs" / name
    interpreter_path = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    marker_file = directory / f"ready-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]}"
    if not marker_file.exists():
        uv_path = find_executable("uv")
        subprocess.run(
            [uv_path, "venv", "--quiet", "--clear", "--python", sys.executable, directory], check=True
        )
        subprocess.run(
            [uv_path, "pip", "install", "--quiet", "--python", interpreter_path, *packages], check=True
        )
        marker_file.touch()
    return interpreter_path
