"""Runs Python code in a subprocess that can import the test helpers."""

import os
import subprocess
import sys
from textwrap import dedent

from tests.support.external import ROOT


def start_python(code, *arguments, prefix=(), env=None, **options):
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_python(code, *arguments, timeout=300, **options):
    """Run `code`, assert that it succeeds within `timeout` seconds, and return its stdout and stderr."""
    with start_python(code, *arguments, **options) as process:
        try:
            stdout_text, stderr_text = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, stderr_text
    return stdout_text, stderr_text
