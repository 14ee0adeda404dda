"""An exception that the application's signal handler raises reaches the application."""

import functools
import gc
import inspect
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry import context
from opentelemetry.sdk.trace import Span, SpanProcessor

from otel_stopreason import StopReasonInstrumentor
from otel_stopreason._instrumentation.gc_deferral import DeferredWork
from tests.support.exchanges import CHAT, build_truncated_exchange, replay_exchange
from tests.support.subprocesses import run_python
from tests.support.telemetry import instrument_in_memory

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
PACKAGE_DIRECTORY = os.path.dirname(sys.modules["otel_stopreason"].__file__)


class SoftLimitError(Exception):
    pass


def raise_soft_limit(*_):
    raise SoftLimitError


def raise_after_restoring_default(signal_number, frame):
    signal.signal(signal_number, signal.SIG_IGN)
    raise SoftLimitError


def raise_after_deleting_arguments(signal_number, frame):
    del signal_number, frame
    raise_soft_limit()


class TimeoutHandler:
    def __call__(self, _signal_number, _frame):
        raise SoftLimitError

    def expire(self, _label, signal_number, frame):
        del signal_number, frame
        raise SoftLimitError


SIGNAL_HANDLERS = {
    "variadic": raise_soft_limit,
    "replaced": raise_after_restoring_default,
    "deleted arguments": raise_after_deleting_arguments,
    "lambda": lambda *_: raise_soft_limit(),
    "callable object": TimeoutHandler(),
    "partial of a bound method": functools.partial(TimeoutHandler().expire, "label"),
}


class CallbackProcessor(SpanProcessor):
    def __init__(self, callback):
        self.on_end = lambda _span: callback()


@pytest.fixture
def restore_handler():
    previous_handler = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, previous_handler)


@pytest.mark.parametrize("handler", SIGNAL_HANDLERS)
def test_guard_with_handler_exception_reraises_it(handler, telemetry, restore_handler):
    signal.signal(signal.SIGUSR1, SIGNAL_HANDLERS[handler])
    telemetry.tracer_provider.add_span_processor(
        CallbackProcessor(lambda: signal.raise_signal(signal.SIGUSR1))
    )
    with pytest.raises(SoftLimitError):
        replay_exchange(*build_truncated_exchange("chat", stream=True))
    assert (telemetry.get_only_generation().outcome, telemetry.count_errors()) == ("truncated", 0)


def test_guard_with_same_exception_from_a_sink_swallows_it(telemetry, restore_handler, monkeypatch):
    signal.signal(signal.SIGUSR1, TimeoutHandler())
    monkeypatch.setattr(Span, "set_attributes", raise_soft_limit)
    assert len(replay_exchange(*build_truncated_exchange("chat", stream=True))) == 1
    assert telemetry.count_errors(stage="span") == 1


def test_handler_exception_in_application_span_is_left_to_the_sdk(telemetry, restore_handler, caplog):
    signal.signal(signal.SIGUSR1, TimeoutHandler())
    telemetry.exporter.export = lambda _spans: signal.raise_signal(signal.SIGUSR1)
    telemetry.tracer.start_span("application").end()
    assert caplog.records[0].exc_info[0] is SoftLimitError


def test_guard_with_gevent_timeout_reraises_it():
    program = """
        import gevent, pytest
        from tests.safety.test_signals import *

        with instrument_in_memory() as telemetry:
            telemetry.tracer_provider.add_span_processor(CallbackProcessor(lambda: gevent.sleep(60)))
            with pytest.raises(SoftLimitError), gevent.Timeout(0.01, SoftLimitError()):
                replay_exchange(*build_truncated_exchange("chat", stream=True))
            print(telemetry.get_only_generation().outcome, telemetry.count_errors())
    """
    assert run_python(program)[0].split() == ["truncated", "0"]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("error_type", [SoftLimitError, KeyboardInterrupt])
def test_call_interrupted_at_each_function_leaves_consistent_state(is_stream, error_type, restore_handler):
    """Sends a signal on entry to the n-th function of the package, for each n."""
    exchange = build_truncated_exchange("chat", is_stream)
    path, body, chunks = exchange
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter(chunks))))

    def raise_error(_signal_number, _frame):
        raise error_type

    def signal_on_nth_call(frame, _event, _argument):
        nonlocal remaining_count
        # A generator is entered again when the interpreter finalizes it.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) and not is_generator:
            remaining_count -= 1
            if remaining_count == 0:
                signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, raise_error)
    with instrument_in_memory() as telemetry:
        recorder = StopReasonInstrumentor()._recorder
        replay_exchange(*exchange)
        initial_context, initial_tracer = context.get_current(), sys.gettrace()
        for index in range(1, 10_000):
            remaining_count, was_raised = index, False
            sys.settrace(signal_on_nth_call)
            try:
                client.post(f"http://llm.test{path}", content=body)
            except error_type:
                was_raised = True
            finally:
                sys.settrace(initial_tracer)
            assert was_raised == (remaining_count <= 0)
            if not was_raised:
                break
            assert context.get_current() == initial_context
            assert [generation.outcome for generation in replay_exchange(*exchange)] == ["truncated"]
        gc.collect()
        assert telemetry.count_errors() == 0
        assert index > 20
        assert not recorder.open_calls
        assert {generation.outcome for generation in telemetry.generations} == {"truncated", "abandoned"}


def record_package_calls(action):
    """Return the names of the package's Python functions that `action()` executes."""
    function_names = []

    def record_call(frame, event, _argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            function_names.append(frame.f_code.co_name)

    sys.setprofile(record_call)
    try:
        action()
    finally:
        sys.setprofile(None)
    return function_names


@pytest.mark.parametrize("is_finished", [True, False])
def test_garbage_collection_of_a_response_executes_no_package_code(is_finished, telemetry):
    _, body, chunks = build_truncated_exchange("chat", stream=True)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter(chunks))))
    gc.collect()
    reference_cycle = [
        client.send(client.build_request("POST", f"http://llm.test{CHAT}", content=body), stream=True)
    ]
    reference_cycle.append(reference_cycle)
    if is_finished:
        reference_cycle[0].read()
    del reference_cycle
    assert record_package_calls(gc.collect) == []
    assert telemetry.get_only_generation().outcome == ("truncated" if is_finished else "abandoned")


def test_is_in_collector_is_true_only_on_the_collecting_thread():
    deferred_work, results = DeferredWork(), []

    class ObjectWithFinalizer:
        def __del__(self):
            results.extend(
                [deferred_work.is_in_collector(), pool.submit(deferred_work.is_in_collector).result()]
            )

    deferred_work.install()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            reference_cycle = [ObjectWithFinalizer()]
            reference_cycle.append(reference_cycle)
            del reference_cycle
            gc.collect()
        assert [*results, deferred_work.is_in_collector()] == [True, False, False]
    finally:
        deferred_work.uninstall()


@pytest.mark.slow
@pytest.mark.parametrize("client", ["httpx", "urllib3", "aiohttp", "websockets"])
def test_random_signals_are_lost_no_more_often_than_without_instrumentation(client):
    output, _ = run_python("from tests.safety.signal_trials import main; main()", client, 50, timeout=240)
    for scenario, trial_counts in json.loads(output).items():
        # Libraries and the event loop also suppress exceptions, so the two counts vary randomly.
        tolerance = 4 * (trial_counts["lost"] + trial_counts["lost_in_baseline"]) ** 0.5
        assert trial_counts["lost"] <= trial_counts["lost_in_baseline"] + tolerance, scenario
        assert trial_counts["swallowed_by_package"] == 0, scenario
        assert trial_counts["next_outcomes"] == ["truncated"], scenario


def test_interrupt_in_span_processor_leaves_instrumentation_enabled(telemetry):
    class InterruptedProcessor(SpanProcessor):
        """Is interrupted once, between `attach` and the `try` block, as `SimpleSpanProcessor` can be."""

        was_interrupted = False

        def on_end(self, span):
            if not self.was_interrupted:
                self.was_interrupted = True
                context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
                raise KeyboardInterrupt

    telemetry.tracer_provider.add_span_processor(InterruptedProcessor())
    with pytest.raises(KeyboardInterrupt):
        replay_exchange(*build_truncated_exchange("chat", stream=False))
    assert len(replay_exchange(*build_truncated_exchange("chat", stream=False))) == 1
