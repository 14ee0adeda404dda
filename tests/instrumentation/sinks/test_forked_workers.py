"""Workers export exactly their own generations through OpenTelemetry, however they end."""

import json
from collections import Counter

import pytest

from tests.support.subprocesses import run_python

SETUP_CODE = """
import concurrent.futures, json, multiprocessing, os, sys, threading, time
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from otel_stopreason import StopReasonInstrumentor
from tests.support.mock_generation import send_generation
from tests.support.telemetry import list_metrics

def write_line(name, value):
    os.write(1, json.dumps([os.getpid(), name, value]).encode() + b"\\n")
    return ""

def format_metrics(data):
    for metric in list_metrics(data):
        write_line(metric.name, sum(getattr(point, "value", 0) for point in metric.data.data_points))
    return ""

def run_task(_):
    send_generation()

def run_in_child(function):
    if not os.fork():
        function()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

# Before the providers are set, so that the API's proxies are used.
StopReasonInstrumentor().instrument()
exporter = ConsoleMetricExporter(formatter=format_metrics)
provider = MeterProvider([PeriodicExportingMetricReader(exporter)])
metrics.set_meter_provider(provider)
trace.set_tracer_provider(TracerProvider())
span_exporter = ConsoleSpanExporter(formatter=lambda span: write_line("span", 1))
trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(span_exporter))
provider.get_meter("app").create_counter("orders").add(5)
context = multiprocessing.get_context("fork")
"""
WORKER_PROGRAMS = {
    "executor": """
with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
    list(pool.map(run_task, range(6)))
""",
    "terminated pool": """
with context.Pool(2) as pool:
    pool.map(run_task, range(6), chunksize=1)
""",
    "os.fork": """
for _ in range(6):
    run_in_child(send_generation)
""",
}


def run_and_sum(code):
    """Return the number of spans, and for each metric the sum of each process's last exported value."""
    output, stderr = run_python(SETUP_CODE + code, timeout=120)
    assert "Error at stage" not in stderr
    lines = [json.loads(line) for line in output.splitlines()]
    metric_totals = Counter()
    for (_, name), value in {(pid, name): value for pid, name, value in lines}.items():
        metric_totals[name] += value
    metric_totals["span"] = sum(name == "span" for _, name, _ in lines)
    return metric_totals


@pytest.mark.parametrize("worker", WORKER_PROGRAMS)
def test_workers_export_their_own_counts_and_not_the_parents(worker):
    # The parent has one generation in the SDK and one in the queue.
    metric_totals = run_and_sum(
        "send_generation(); provider.force_flush(); send_generation()" + WORKER_PROGRAMS[worker]
    )
    assert (metric_totals["stopreason.generations"], metric_totals["span"], metric_totals["orders"]) == (
        8,
        8,
        5,
    )


def test_contract_child_forked_during_an_export_still_exports():
    metric_totals = run_and_sum("""
export, is_exporting, may_finish = exporter.export, threading.Event(), threading.Event()

def export_slowly(*args, **kwargs):
    exporter.export = export
    is_exporting.set()
    may_finish.wait()

exporter.export = export_slowly
threading.Thread(target=provider.force_flush).start()
is_exporting.wait()
run_in_child(send_generation)
may_finish.set()
""")
    assert metric_totals["stopreason.generations"] == 1


def test_blocked_exporter_does_not_prevent_worker_exit():
    metric_totals = run_and_sum("""
def block_exporter_and_send():
    exporter.export = lambda *args, **kwargs: threading.Event().wait()
    send_generation()

run_in_child(block_exporter_and_send)
""")
    assert (metric_totals["span"], metric_totals["stopreason.generations"]) == (1, 0)


def test_start_time_is_unchanged_in_the_parent_after_a_fork():
    output, _ = run_python(SETUP_CODE + "provider.force_flush(); run_in_child(time.time)")
    start_times = [value for _, name, value in map(json.loads, output.splitlines()) if "start_time" in name]
    assert len(start_times) == 2
    assert start_times[0] == start_times[1] > 0


def test_main_process_exit_function_is_not_wrapped():
    output, _ = run_python(SETUP_CODE + "import posix; send_generation(); print(os._exit is posix._exit)")
    assert "True" in output.split()


def test_pool_worker_waits_only_once_for_exports_that_time_out():
    """Each export blocks until the parent has the task's result, as with an unreachable collector."""
    output, _ = run_python(
        SETUP_CODE
        + """
from otel_stopreason._instrumentation.sinks import worker_exit

wait_until, timeout_count = worker_exit.wait_until, 0
has_result = context.Semaphore(0)

def wait_and_count(attempt):
    global timeout_count
    timeout_count += not (is_done := wait_until(attempt))
    return is_done

def export_slowly(*args, **kwargs):
    has_result.acquire()

def send_and_count():
    exporter.export, worker_exit.wait_until = export_slowly, wait_and_count
    time.sleep(0.2)  # Lets the previous export return.
    send_generation()
    return timeout_count

with context.Pool(1) as pool:
    for _ in range(3):
        count = pool.apply(send_and_count)
        has_result.release()
print("timeouts", count)
""",
        timeout=120,
    )
    assert "timeouts 1" in output
