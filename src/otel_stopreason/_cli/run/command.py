"""`otel-stopreason run`: writes only to stderr, because stdout is reserved for the child process."""

import argparse
import os
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from otel_stopreason._cli.arguments import (
    add_config_option,
    add_journal_option,
    parse_ratio_argument,
    prepare_journal,
)
from otel_stopreason._cli.run.status_file import StatusFile
from otel_stopreason._cli.run.supervisor import propagate_exit_status, supervise_child
from otel_stopreason._errors import InputError, sanitize_text
from otel_stopreason._journal import JOURNAL_VARIABLE

if TYPE_CHECKING:
    from otel_stopreason._config import Config

GATE_PASSED, GATE_FAILED, GATE_NOT_EVALUATED = 0, 1, 2
MAX_PRINTED_ERROR_TYPES = 5
# Importing this constant from `_config` would load msgspec.
_CONFIG_VARIABLE = "OTEL_PYTHON_STOPREASON_CONFIG"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `run` to `parser`."""
    parser.usage = "%(prog)s [-h] [--journal PATH] [--config FILE] [--fail-above RATIO] -- COMMAND [ARG ...]"
    add_journal_option(parser)
    add_config_option(parser)
    parser.add_argument(
        "--fail-above",
        type=parse_ratio_argument,
        metavar="RATIO",
        help="if the program succeeds, exit with 1 when an endpoint's truncation ratio exceeds RATIO "
        "(0.02 or 2%%), and with 2 when no generation was recorded",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program that is, or starts, Python"
    )


def execute(arguments: argparse.Namespace) -> int:
    """Run the program and print the report. Return the program's exit status, or the gate's if that is 0."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InputError("COMMAND is required, as in: otel-stopreason run -- python app.py")
    config, config_environment = _prepare_config(arguments.config)
    with TemporaryDirectory(prefix="stopreason-", ignore_cleanup_errors=True) as directory:
        journal_path, journal_offset = prepare_journal(arguments.journal, directory)
        status_file = StatusFile(os.path.join(directory, "status"))
        environment = {
            **os.environ,
            **status_file.build_environment(),
            **config_environment,
            JOURNAL_VARIABLE: journal_path,
        }
        try:
            exit_status = supervise_child(command, environment, lambda: _print_new_problems(status_file))
        except OSError as error:
            hint = f"; try: python {command[0]}" if command[0].endswith(".py") else ""
            _print_message(f"cannot start {command[0]!r}: {error.strerror}{hint}")
            return 127 if isinstance(error, FileNotFoundError) else 126  # POSIX shell exit statuses.
        _print_new_problems(status_file)
        try:
            gate_status = _print_report(
                journal_path, journal_offset, status_file, config, arguments.fail_above
            )
        except Exception as error:  # A reporting error must not replace the program's exit status.
            _print_message(f"cannot complete the report: {error}")
            gate_status = GATE_NOT_EVALUATED
    if arguments.fail_above is not None and gate_status == GATE_NOT_EVALUATED:
        _print_message("--fail-above could not be checked.")
    return propagate_exit_status(exit_status) or (0 if arguments.fail_above is None else gate_status)


def _prepare_config(option_value: str | None) -> tuple["Config | None", dict[str, str]]:
    """Validate the configuration file. Return the config and the child's environment variable for it."""
    path = option_value or os.environ.get(_CONFIG_VARIABLE, "").strip()
    if not path:
        return None, {}
    from otel_stopreason._config import load_config

    config, absolute_path = load_config(path), os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(absolute_path):
        raise InputError(f"configuration file {path!r} is not a regular file, so the program cannot read it")
    return config, {_CONFIG_VARIABLE: absolute_path}


def _print_report(
    journal_path: str, offset: int, status_file: StatusFile, config: "Config | None", fail_above: float | None
) -> int:
    """Report on the journal from `offset` on, and return the status of the gate."""
    if os.path.getsize(journal_path) in (0, offset):
        _print_failed_calls(status_file)
        _explain_empty_journal(status_file)
        return GATE_NOT_EVALUATED
    from otel_stopreason._report.gate import enforce_thresholds
    from otel_stopreason._report.printing import print_journal_report

    diagnosis = print_journal_report(journal_path, sys.stderr, since_offset=offset, config=config)
    _print_failed_calls(status_file)
    if not diagnosis.groups:
        return GATE_NOT_EVALUATED
    if enforce_thresholds(diagnosis, fail_above, sys.stderr):
        return GATE_FAILED
    # An unreadable line means that a write failed, as on a full disk, so later generations may be missing.
    return GATE_NOT_EVALUATED if diagnosis.skipped_count else GATE_PASSED


def _explain_empty_journal(status_file: StatusFile) -> None:
    if status_file.failed_calls:
        return
    if status_file.has_instrumented_process:
        _print_message("no generations were seen: no LLM call completed through httpx, urllib3 or aiohttp.")
    elif not status_file.problems:
        _print_message(
            "nothing was instrumented: the command started no Python process, or started it with -I, -E or "
            "-S, or removed PYTHONPATH from its environment."
        )


def _print_failed_calls(status_file: StatusFile) -> None:
    if failure_count := status_file.failed_calls.total():
        descriptions = [
            sanitize_text(f"{count:,} with {'HTTP ' * error_type.isdecimal()}{error_type} ({provider})")
            for (provider, error_type), count in status_file.failed_calls.most_common(MAX_PRINTED_ERROR_TYPES)
        ]
        if len(status_file.failed_calls) > MAX_PRINTED_ERROR_TYPES:
            descriptions.append("and others")
        noun = "call" if failure_count == 1 else "calls"
        _print_message(
            f"{failure_count:,} LLM {noun} failed and produced no generation: {', '.join(descriptions)}."
        )


def _print_new_problems(status_file: StatusFile) -> None:
    with suppress(OSError):
        for interpreter, problem in status_file.read_new_events().items():
            _print_message(
                f"cannot instrument {interpreter} ({problem}). It runs normally, but its calls are not "
                "recorded. Install otel-stopreason in that interpreter's environment."
            )


def _print_message(message: str) -> None:
    with suppress(OSError):
        print(f"otel-stopreason run: {message}", file=sys.stderr, flush=True)
