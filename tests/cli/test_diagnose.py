"""The argument checks and the progress bar of `diagnose`."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.diagnose_command import DIAGNOSE_COMMAND
from tests.support.journal_samples import build_journal_record


@pytest.mark.parametrize(
    "arguments",
    [
        ("--configured-cap", "0"),
        ("--fail-above", "2"),
        ("--fail-above", "nan"),
        ("--target", "0"),
        ("--since", "yesterday"),
        ("--since", "1h", "--until", "2h"),
        ("--compare", "color=a,b"),
        ("--compare", "model=a,a"),
        ("--compare", "time=2027-01-01..2027-01-05,2027-01-03..2027-01-09"),
        ("--match", 'job="a"'),
        ("--tenant", "a"),
        ("--config", "missing.toml"),
    ],
)
def test_diagnose_invalid_option_is_named_in_error(diagnose, arguments):
    message = diagnose.get_error_message([build_journal_record("stop", 9)], *arguments).splitlines()[-1]
    assert arguments[0] in message or arguments[1] in message


def test_diagnose_selection_without_rows_is_an_error(diagnose):
    assert "outside the selection" in diagnose.get_error_message(
        [build_journal_record("stop", 9)], "--endpoint", "none"
    )


def test_html_option_does_not_overwrite_data(diagnose):
    first_path, second_path = (diagnose.save([build_journal_record("stop", 9)]) for _ in range(2))
    assert "overwrite" in diagnose.get_error_message(first_path, "--html", first_path)
    assert "overwrite" in diagnose.get_error_message("--html", first_path, second_path)
    assert first_path.read_bytes() == second_path.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("line_count", "is_shown"), [(10, False), (20_000, True)])
def test_progress_bar_appears_only_for_large_input(diagnose, line_count, is_shown):
    source_path = diagnose.save([build_journal_record("stop", 9)] * line_count)
    master_fd, slave_fd = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*DIAGNOSE_COMMAND, source_path, "--json"], stdout=subprocess.PIPE, stderr=slave_fd, env=environment
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with suppress(OSError):  # Linux raises EIO once the slave side is closed.
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        os.close(master_fd)
        assert process.stdout.read().startswith(b"{")
    assert (b"Reading" in terminal_output and b"100%" in terminal_output) == is_shown
