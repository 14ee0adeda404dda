"""Compares the added CPU time with that of other instrumentations. Needs ../shared/peers and uv.

Run: python -m benchmarks.peers [--instructions] VENVS [PEER...]
"""

import argparse
import json
import os
import runpy
import subprocess
import tempfile
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import httpx2

from benchmarks.clocks import InstructionClock
from benchmarks.timing import enable_instrumentation, measure_cost, print_header, print_row
from benchmarks.workloads import WORKLOADS
from tests.support.external import ROOT, SHARED

HARNESS_PATH = SHARED / "peers" / "overhead.py"
CLOCK_TITLES = {"thread": "Calling thread", "total": "Total with export"}
BASE_CLASS_IMPORT = """
import gc, time, anthropic, openai
import opentelemetry.sdk.metrics.export, opentelemetry.sdk.trace.export
gc.collect(); gc.freeze()
start = time.process_time()
import opentelemetry.instrumentation.instrumentor
print((time.process_time() - start) * 1e3)
"""


def select_fastest(results, clock):
    """Return the result whose peer is fastest relative to otel-stopreason in the same process."""
    return max(results, key=lambda result: result[clock]["stopreason"] / result[clock]["peer"])


def format_peer(result, clock):
    timings = result[clock]
    return f"{timings['peer']:,.0f} ({result['peer']})", f"{timings['stopreason'] / timings['peer']:.2f}"


def run_worker(harness, interpreters, peer, counts_instructions):
    site_packages_directory = next(interpreters["candidate"].parents[1].glob("lib/*/site-packages"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(harness.SETTINGS)}
    command = [
        interpreters[peer],
        "-m",
        "benchmarks.peer_worker",
        HARNESS_PATH,
        peer,
        site_packages_directory,
    ]
    with tempfile.TemporaryDirectory() as counts_directory:
        if counts_instructions:
            command = [*InstructionClock(counts_directory).build_command(), *command, counts_directory]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment | harness.CONTENT_OFF))


def print_call_costs(harness, interpreters, counts_instructions):
    results = [
        result
        for peer in sorted(interpreters.keys() - {"candidate"})
        for result in run_worker(harness, interpreters, peer, counts_instructions)
    ]
    unit = "Added 1,000 instructions" if counts_instructions else "Added µs"
    for clock, title in CLOCK_TITLES.items():
        print_header(title, unit, "Comparable peer", "Ratio", "Lower bound", "Any peer", "Ratio")
        for workload, sdk in product(WORKLOADS, harness.SDKS):
            candidate_results = [
                result for result in results if (result["sdk"], result["workload"]) == (sdk, workload)
            ]
            if comparable_results := [result for result in candidate_results if result["is_comparable"]]:
                fastest_result = select_fastest(comparable_results, clock)
                timings = fastest_result[clock]
                print_row(
                    f"{workload}, {sdk}",
                    f"{timings['stopreason']:,.0f}",
                    *format_peer(fastest_result, clock),
                    f"{timings['lower_bound'] / timings['peer']:.2f}",
                    *format_peer(select_fastest(candidate_results, clock), clock),
                )


def print_startup_costs(harness, interpreters):
    print_header("Import and instrument", "ms")
    for peer, python_path in interpreters.items():
        if peer != "anthropic-builtin":
            print_row(peer, f"{harness.measure_peer(python_path, peer, ['startup'])['startup_ms']:.0f}")
    command = [interpreters["candidate"], "-c", BASE_CLASS_IMPORT]
    print_row(
        "BaseInstrumentor alone", f"{min(float(subprocess.check_output(command)) for _ in range(3)):.0f}"
    )
    print()


def print_non_llm_costs():
    client = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json={"id": 7})))
    for method in ("GET", "POST"):
        request = partial(client.request, method, "https://shop.test/orders/7")
        baseline_time, added_time = measure_cost(lambda _, send=request: send(), 200, 201)
        print(
            f"Non-LLM {method}: {added_time:.2f} µs added to {baseline_time:.0f} µs, "
            f"{added_time / baseline_time:.1%}"
        )


def measure_peak_memory(make_call):
    tracemalloc.start()
    make_call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def print_stream_memory(harness):
    for sdk in harness.SDKS:
        make_long_call = harness.make_call(sdk, chunks=50_000)
        with enable_instrumentation():
            harness.make_call(sdk, chunks=1000)()
            peak_bytes = measure_peak_memory(make_long_call)
        added_bytes = peak_bytes - measure_peak_memory(make_long_call)
        print(f"Extra memory over 50,000 {sdk} events: {added_bytes / 1000:.1f} KB")


def main():
    harness = SimpleNamespace(**runpy.run_path(str(HARNESS_PATH)))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venvs", type=Path, help="a directory for the peers' virtual environments")
    parser.add_argument("peers", nargs="*", default=list(harness.PEERS), help="default: all")
    parser.add_argument("--instructions", action="store_true", help="count instructions; needs valgrind")
    arguments = parser.parse_args()
    environment_names = dict.fromkeys(["candidate", *arguments.peers])
    interpreters = {
        name: harness.prepare(arguments.venvs.resolve(), name, ROOT) for name in environment_names
    }
    print_call_costs(harness, interpreters, arguments.instructions)
    if arguments.instructions:
        return
    print_startup_costs(harness, interpreters)
    print_non_llm_costs()
    print_stream_memory(harness)


if __name__ == "__main__":
    main()
