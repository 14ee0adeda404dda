"""The `diagnose` fixture, which runs the command in this process."""

import json
import sys
from typing import NamedTuple

import pytest

from otel_stopreason._cli import main

DIAGNOSE_COMMAND = [sys.executable, "-m", "otel_stopreason", "diagnose"]
"""The arguments that run the command in a subprocess."""


class CommandResult(NamedTuple):
    """The exit status, standard output and standard error of one run."""

    status: int
    out: str
    err: str

    @property
    def unwrapped_output(self):
        """The standard output with each run of whitespace replaced by one space."""
        return " ".join(self.out.split())


class DiagnoseCommand:
    """Runs `otel-stopreason diagnose`. An argument that is bytes or a list of records is saved as a file."""

    def __init__(self, directory, capsys):
        self.directory, self._capsys, self._file_count = directory, capsys, 0

    def save(self, content):
        """Write `content` to a new file, and return its path."""
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content).encode()
        self._file_count += 1
        path = self.directory / f"source{self._file_count}"
        path.write_bytes(content)
        return path

    def run(self, *arguments):
        """Run the command, and return its `CommandResult`."""
        arguments = [
            str(self.save(argument) if isinstance(argument, bytes | list) else argument)
            for argument in arguments
        ]
        try:
            status = main(["diagnose", *arguments])
        except SystemExit as error:
            status = error.code
        return CommandResult(status, *self._capsys.readouterr())

    def run_json(self, *arguments):
        """Return the decoded output of `--json`."""
        result = self.run(*arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    def get_only_group(self, *arguments):
        """Return the only group in the output of `--json`."""
        [group] = self.run_json(*arguments)["groups"]
        return group

    def get_error_message(self, *arguments):
        """Assert that the command rejects its input, and return its message."""
        result = self.run(*arguments)
        assert (result.status, result.out) == (2, "")
        return result.err


@pytest.fixture
def diagnose(tmp_path, capsys, monkeypatch):
    """A `DiagnoseCommand` with a terminal width of 120 columns."""
    monkeypatch.setenv("COLUMNS", "120")
    return DiagnoseCommand(tmp_path, capsys)
