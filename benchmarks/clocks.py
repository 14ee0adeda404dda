"""The two measures of cost: CPU time, and instructions under callgrind, which host load does not affect."""

import os
import subprocess
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path


class CpuClock:
    """Reads CPU time in microseconds."""

    is_deterministic = False
    count = staticmethod(nullcontext)

    def read(self, include_other_threads):
        return (time.process_time() if include_other_threads else time.thread_time()) * 1e6


class InstructionClock:
    """Reads thousands of instructions, in a process that was started with `build_command`."""

    is_deterministic = True

    def __init__(self, output_directory):
        self._output_directory = Path(output_directory)
        self._main_count = self._total_count = 0

    def build_command(self):
        """Return the prefix of a command line. callgrind writes its counts at each call of `getppid`."""
        options = "--tool=callgrind --quiet --instr-atstart=no --separate-threads=yes --dump-before=getppid"
        return ["valgrind", *options.split(), f"--callgrind-out-file={self._output_directory}/counts"]

    @contextmanager
    def count(self):
        """Count inside the block. Other code runs about ten times faster."""
        subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], check=True, capture_output=True)
        yield
        subprocess.run(
            ["callgrind_control", "--instr=off", str(os.getpid())], check=True, capture_output=True
        )

    def read(self, include_other_threads):
        os.getppid()
        for path in self._output_directory.glob("counts.*-*"):
            with path.open("rb") as counts_file:
                header = counts_file.read(4096)  # A fixed size, so that every read costs the same.
            path.unlink()
            count = int(header.partition(b"\nsummary: ")[2].split()[0])
            self._total_count += count
            self._main_count += count if path.name.endswith("-01") else 0
        return (self._total_count if include_other_threads else self._main_count) / 1000
