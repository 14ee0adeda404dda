"""Under `otel-stopreason run`, a program gets each signal once, and its exit status is propagated."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from otel_stopreason._cli.run.supervisor import PROBE_TIMEOUT_SECONDS
from tests.support.cli import run_cli
from tests.support.external import find_executable

pytestmark = pytest.mark.skipif(os.name == "nt", reason="POSIX signals")

# Prints each signal's number, until SIGUSR2. The wake-up pipe gets a byte for every delivery.
LISTENER_SOURCE = """
import os, signal
read_fd, write_fd = os.pipe()
os.set_blocking(write_fd, False)
signal.set_wakeup_fd(write_fd)
for name in "INT TERM HUP QUIT USR1 USR2 WINCH".split():
    signal.signal(getattr(signal, "SIG" + name), lambda *_: None)
print("ready", flush=True)
while (number := os.read(read_fd, 1)[0]) != signal.SIGUSR2:
    print(number, flush=True)
"""
# Resets signals that the test runner may ignore. A terminal on stdin becomes the controlling terminal.
LAUNCHER_SOURCE = """
import fcntl, os, signal, sys, termios
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
if os.isatty(0):
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@contextmanager
def start_run(code=LISTENER_SOURCE, stdin=subprocess.DEVNULL):
    run_command = [find_executable("otel-stopreason"), "run", "--", sys.executable, "-c", code]
    command = [sys.executable, "-c", LAUNCHER_SOURCE, *run_command]
    pipe_options = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipe_options) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def assert_received_once(process, signal_number):
    assert process.stdout.readline() == f"{signal_number:d}\n"
    # A duplicate would be printed before this signal.
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == f"{signal.SIGUSR1:d}\n"
    process.send_signal(signal.SIGUSR2)
    assert process.stdout.read() == ""
    assert process.wait() == 0


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["process", "group"])
def test_signal_reaches_program_once(name, send_signal):
    with start_run() as process:
        send_signal(process.pid, getattr(signal, name))
        assert_received_once(process, getattr(signal, name))


def test_simultaneous_signals_reach_program_once_each():
    with start_run() as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == f"{signal.SIGTERM:d}\n"
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGCONT)
        assert_received_once(process, signal.SIGHUP)


def test_signal_to_process_then_group_reaches_program_once():
    while True:
        with start_run() as process:
            start_time = time.monotonic()
            os.kill(process.pid, signal.SIGINT)
            time.sleep(0.005)  # Without a delay, the kernel merges the two signals.
            os.killpg(process.pid, signal.SIGINT)
            # A later second signal is not treated as a duplicate, so retry if this process was delayed.
            if time.monotonic() - start_time < PROBE_TIMEOUT_SECONDS / 2:
                assert_received_once(process, signal.SIGINT)
                return


def test_ctrl_c_at_terminal_reaches_program_once():
    master_fd, slave_fd = os.openpty()
    with (
        open(master_fd, "wb", 0) as pty_master,
        open(slave_fd, "rb") as stdin,
        start_run(stdin=stdin) as process,
    ):
        pty_master.write(b"\x03")
        assert_received_once(process, signal.SIGINT)


def test_group_signal_is_forwarded_to_program_in_other_group():
    with start_run("import os; os.setsid()" + LISTENER_SOURCE) as process:
        os.killpg(process.pid, signal.SIGTERM)
        assert_received_once(process, signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_after_fatal_signal_reports_and_exits_by_same_signal(number):
    with start_run("import time; print('ready', flush=True); time.sleep(300)") as process:
        os.killpg(process.pid, number)
        assert "no generations were seen" in process.stderr.read()
        assert process.wait() == -number


def test_run_after_sigkill_exits_by_sigkill():
    result = run_cli("run", "--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")
    assert result.returncode == -signal.SIGKILL


def test_ignored_signal_remains_ignored_in_program():
    source_code = "import signal; print(signal.getsignal(signal.SIGHUP) is signal.SIG_IGN)"
    result = run_cli(
        "run", "--", sys.executable, "-c", source_code, wrapper=["nohup"], stdin=subprocess.DEVNULL
    )
    assert result.stdout == "True\n"


def test_open_file_descriptors_are_inherited(tmp_path):
    with open(tmp_path / "log", "w") as log_file:
        source_code = f"import os; os.write({log_file.fileno()}, b'written')"
        run_cli("run", "--", sys.executable, "-c", source_code, pass_fds=[log_file.fileno()])
    assert (tmp_path / "log").read_text() == "written"
