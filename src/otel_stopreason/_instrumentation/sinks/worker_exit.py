"""Exports spans and metrics from worker processes, which end without running the SDK's exit hooks.

A forked worker ends with `os._exit()`. A `multiprocessing.Pool` worker may be terminated as soon as it has
sent a result. The hooks for both are installed only in a worker, at its first generation.
"""

import _thread
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, TracerProvider

from otel_stopreason._generation import Generation
from otel_stopreason._instrumentation.patching import Arguments, Keywords, Patcher
from otel_stopreason._instrumentation.sinks.base import MetricsSink
from otel_stopreason._instrumentation.sinks.queueing import WAIT_TIMEOUT_SECONDS, wait_until


class WorkerExitFlusher:
    """A sink that makes a worker export its generations before it can end."""

    def __init__(
        self,
        tracer_provider: TracerProvider | None,
        metrics: MetricsSink | None,
        patcher: Patcher,
        flush_deferred: Callable[[], object],
    ) -> None:
        self._tracer_provider, self._patcher, self._flush_deferred = tracer_provider, patcher, flush_deferred
        self._flush_functions = [self._flush_spans, *([metrics.flush] if metrics else [])]
        self._running_functions: set[Callable[[], None]] = set()
        self._slow_functions: set[Callable[[], None]] = set()
        """The flush functions whose latest call exceeded `WAIT_TIMEOUT_SECONDS`."""
        self._is_forked = self._has_unflushed_data = self._has_recorded = False

    def reset_after_fork(self) -> None:
        """Discard the parent process's state. Called in the child process."""
        self._is_forked, self._running_functions, self._slow_functions = True, set(), set()
        self._has_unflushed_data = self._has_recorded = False

    def record(self, _generation: Generation, _span: SpanContext) -> None:
        """Mark that there is data to export, and install the hooks if this process is a worker."""
        self._has_unflushed_data = True
        if self._has_recorded:
            return
        self._has_recorded = True
        multiprocessing = sys.modules.get("multiprocessing")
        process_name = multiprocessing.current_process().name if multiprocessing else "MainProcess"
        if self._is_forked or process_name != "MainProcess":
            self._patcher.on_import("os", self._patch_exit)
        if "PoolWorker" in process_name:
            self._patcher.on_import("multiprocessing.reduction", self._patch_result_pickling)

    def _patch_exit(self, module: ModuleType) -> None:
        self._patcher.wrap(module, "_exit", self._flush_before_exit)

    def _patch_result_pickling(self, module: ModuleType) -> None:
        self._patcher.wrap(module.ForkingPickler, "dumps", self._flush_before_call)

    def _flush_before_exit(self, wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> None:
        try:
            self._flush_exporters(is_exiting=True)
        finally:
            wrapped(*args, **kwargs)

    def _flush_before_call(self, wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        self._flush_exporters(is_exiting=False)
        return wrapped(*args, **kwargs)

    def _flush_exporters(self, *, is_exiting: bool) -> None:
        """Export on other threads, so that an unreachable collector delays the worker by a bounded time."""
        if not self._has_unflushed_data:
            return
        try:
            self._flush_deferred()
            # An export that timed out earlier is neither repeated nor awaited while it runs.
            self._has_unflushed_data = bool(self._running_functions)
            flush_functions = set(self._flush_functions) - self._running_functions
            for flush_function in flush_functions:
                self._running_functions.add(flush_function)
                # Unlike `Thread.start()`, this call cannot be corrupted by a signal handler's exception.
                _thread.start_new_thread(self._call_guarded, (flush_function,))
            if not is_exiting:  # During a collector outage, only the first task waits for the timeout.
                flush_functions -= self._slow_functions.copy()
            wait_until(lambda: flush_functions.isdisjoint(self._running_functions.copy()))
        except Exception as error:
            self._patcher.errors.report_error("metrics", error)

    def _call_guarded(self, function: Callable[[], None]) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        try:
            function()
        except Exception as error:
            self._patcher.errors.report_error("metrics", error)
        finally:
            if time.monotonic() > deadline:
                self._slow_functions.add(function)
            else:
                self._slow_functions.discard(function)
            self._running_functions.discard(function)

    def _flush_spans(self) -> None:
        provider = self._tracer_provider or trace.get_tracer_provider()
        # Only the SDK's provider has `force_flush`.
        if force_flush := getattr(provider, "force_flush", None):
            force_flush()
