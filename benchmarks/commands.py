"""Times the guards and the demo, run and tokens commands. Run: python -m benchmarks.commands"""

import json
import resource
import subprocess
import sys
import time
import timeit
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from otel_stopreason import text_or_raise
from tests.cli.counting_server import CountingServer
from tests.cli.test_tokens import TEXTS
from tests.support.external import BIN
from tests.support.provider import Provider
from tests.support.sdk_objects import CALLS, get_sdk_response

CLI_PATH = str(BIN / "otel-stopreason")


def time_command(name, *command, round_count=7):
    wall_times, cpu_times = [], []
    for _ in range(round_count):
        usage_before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        wall_times.append(time.perf_counter() - start_time)
        cpu_times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(usage_before[:2]))
    print(f"{name:36}{min(wall_times) * 1e3:8.0f}{min(cpu_times) * 1e3:8.0f}")


def time_commands():
    print(f"{'Best, in ms':36}{'wall':>8}{'CPU':>8}")
    time_command("python -c pass", sys.executable, "-c", "pass")
    for subcommand in ([], ["demo"], ["run"], ["tokens"]):
        time_command(" ".join([*subcommand, "--help"]), CLI_PATH, *subcommand, "--help")
    time_command("run -- python -c pass", CLI_PATH, "run", "--", sys.executable, "-c", "pass")
    time_command("python -c 'import httpx'", sys.executable, "-c", "import httpx")
    time_command(
        "run -- python -c 'import httpx'", CLI_PATH, "run", "--", sys.executable, "-c", "import httpx"
    )
    time_command("demo", CLI_PATH, "demo", round_count=3)
    with CountingServer() as server, TemporaryDirectory() as directory:
        path = Path(directory, "responses.jsonl")
        provider_flags = [f"--provider=anthropic:{model},url={server.url}" for model in ("words", "letters")]
        for row_count in (100, 10_000, 100_000):
            path.write_text(
                "".join(json.dumps({"text": text * 8}) + "\n" for text in TEXTS.values()) * (row_count // 4)
            )
            name = f"tokens, {row_count:,} rows, {path.stat().st_size / 1e6:.1f} MB"
            time_command(name, CLI_PATH, "tokens", path, *provider_flags, round_count=2)


def time_guards():
    print(
        f"\n{'text_or_raise, best, in µs':28}"
        + "".join(f"{form:>8}" for form in ("object", "dict", "bytes") * 2)
    )
    print(f"{'':28}{'1 kB of text':>24}{'100 kB':>24}")
    with Provider() as provider:
        for name, (*_, build_body, normal_reason, _) in CALLS.items():
            row = f"{name:28}"
            for text_size in (1_000, 100_000):
                body = build_body(normal_reason, text="word " * (text_size // 5))
                for response in (get_sdk_response(name, provider, body), body, json.dumps(body).encode()):
                    best_time = min(timeit.repeat(partial(text_or_raise, response), number=100, repeat=7))
                    row += f"{best_time * 1e4:8.0f}"
            print(row)


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    time_commands()
    time_guards()
