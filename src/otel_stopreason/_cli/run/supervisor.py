"""Runs a child process with the signals, open files and exit status that it would have without `run`."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

POLL_INTERVAL_SECONDS = 0.5
PROBE_TIMEOUT_SECONDS = 0.1
_FORWARDED_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")


class _ProcessGroupSignalProbe:
    """Detects whether a signal was sent to the whole process group, as Ctrl-C is, or only to this process.

    The probe is an idle `cat` in this process group. If `cat` exits with the same signal, the child has also
    received that signal. Forwarding it would be a second Ctrl-C, which makes many programs skip cleanup.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._group_signals: set[int] = set()  # Simultaneous signals may be queried in any order.
        self._start_process()

    def _start_process(self) -> None:
        with suppress(OSError):  # Without a shell, every signal is forwarded.
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
            )

    def was_sent_to_group(self, signal_number: int) -> bool:
        if (process := self._process) and signal_number not in self._group_signals and not _is_alive(process):
            self._group_signals.add(-process.wait())
            self.stop_process()
            self._start_process()
        is_group_signal = signal_number in self._group_signals
        self._group_signals.discard(signal_number)
        return is_group_signal

    def stop_process(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


def _is_alive(cat_process: "subprocess.Popen[bytes]") -> bool:
    """Return whether `cat` echoes a byte. Under load, a signal can still be pending after the timeout."""
    with suppress(subprocess.TimeoutExpired):
        cat_process.wait(PROBE_TIMEOUT_SECONDS)
    assert cat_process.stdin and cat_process.stdout
    with suppress(BrokenPipeError):
        cat_process.stdin.write(b".")
    return bool(cat_process.stdout.read(1))


def supervise_child(
    command: Sequence[str], environment: Mapping[str, str], on_poll: Callable[[], None]
) -> int:
    """Run `command` and return its exit status, which is negative for a signal.

    `on_poll` is called every `POLL_INTERVAL_SECONDS` while the child runs.
    """
    received_signals: SimpleQueue[int] = SimpleQueue()
    available_signals = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    # The child inherits SIG_IGN, as set by nohup, only if no handler replaces it here.
    forwarded_signals = [
        number for number in available_signals if signal.getsignal(number) is not signal.SIG_IGN
    ]
    handled_signals = forwarded_signals if sys.platform == "win32" else [*forwarded_signals, signal.SIGCHLD]
    previous_handlers = {
        number: signal.signal(number, lambda signal_number, _: received_signals.put(signal_number))
        for number in handled_signals
    }
    signal_probe = _ProcessGroupSignalProbe()
    try:
        child_process = subprocess.Popen(command, env=environment, close_fds=False)
        while child_process.poll() is None:
            try:
                signal_number = received_signals.get(timeout=POLL_INTERVAL_SECONDS)
            except Empty:
                on_poll()
                continue
            # On Windows, the console sends Ctrl-C to each attached process.
            if sys.platform != "win32" and signal_number in forwarded_signals:
                is_detectable = signal_number != signal.SIGWINCH  # SIGWINCH does not terminate the probe.
                is_group_signal = is_detectable and signal_probe.was_sent_to_group(signal_number)
                if is_group_signal:  # timeout(1) signals this process and then the group.
                    _discard_duplicates(signal_number, received_signals)
                if not is_group_signal or os.getpgid(child_process.pid) != os.getpgrp():
                    child_process.send_signal(signal_number)
        return child_process.returncode
    finally:
        signal_probe.stop_process()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _discard_duplicates(signal_number: int, received_signals: SimpleQueue[int]) -> None:
    for queued_number in [received_signals.get() for _ in range(received_signals.qsize())]:
        if queued_number != signal_number:
            received_signals.put(queued_number)


def propagate_exit_status(exit_status: int) -> int:
    """Return `exit_status`, or terminate by the same signal: a shell aborts a script only in that case."""
    if exit_status >= 0 or sys.platform == "win32":
        return exit_status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would overwrite the child's core file.
    if -exit_status != signal.SIGKILL:
        signal.signal(-exit_status, signal.SIG_DFL)
    signal.raise_signal(-exit_status)
    return 128 - exit_status  # PID 1 in a container ignores signals that have no handler.
