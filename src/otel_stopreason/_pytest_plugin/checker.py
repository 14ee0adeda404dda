"""Records the generations of each test, and fails the test if one has an outcome that it does not allow."""

from collections import Counter, deque
from collections.abc import Generator
from typing import Any

import pytest
from opentelemetry.trace import NoOpTracerProvider

from otel_stopreason._analysis.recovery import remove_recovered
from otel_stopreason._generation import TRUNCATED_OUTCOMES, Generation, Outcome
from otel_stopreason._instrumentation.instrumentor import StopReasonInstrumentor
from otel_stopreason._pytest_plugin import MARKER_NAME

FAILING_OUTCOMES = TRUNCATED_OUTCOMES | {Outcome.EMPTY, Outcome.MALFORMED, Outcome.INTERRUPTED}
MAX_LISTED_GENERATIONS = 10


class GenerationChecker:
    """Attributes each generation to the test that is running when it ends, in any thread or task."""

    def __init__(self) -> None:
        self._generations: deque[Generation] = deque()
        self._allowed_outcomes: set[Outcome] = set()
        self._checked_count = 0
        self._instrumentor = StopReasonInstrumentor()
        self._instrumentor.observers.append(self._generations.append)
        self._ensure_instrumented()

    def _ensure_instrumented(self) -> None:
        """Instrument without spans or metrics, unless the application's own instrumentation is active."""
        self._instrumentor._instrument_with_defaults(tracer_provider=NoOpTracerProvider(), metrics="none")

    def pytest_unconfigure(self) -> None:
        """Remove the instrumentation, for programs that call `pytest.main()`."""
        self._instrumentor.observers.remove(self._generations.append)
        self._instrumentor._uninstrument_defaults()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Discard the generations from before the test, and read its markers."""
        self._ensure_instrumented()  # The previous test may have called `uninstrument()`.
        self._generations.clear()
        self._allowed_outcomes = _parse_allowed_outcomes(item)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        """Fail the phase if it has a failing generation. A successful setup is checked with the call."""
        generations = []
        if call.when != "setup" or call.excinfo:
            self._instrumentor._flush_deferred()
            generations = [self._generations.popleft() for _ in range(len(self._generations))]
        self._ensure_instrumented()
        if message := _describe_failures(generations, self._allowed_outcomes):
            if call.excinfo:
                item.add_report_section(call.when, "stopreason", message)
            else:
                # Setting the exception, instead of the report's outcome, lets `xfail` apply as usual.
                failure = pytest.CallInfo.from_call(lambda: pytest.fail(message, pytrace=False), call.when)
                call.excinfo = failure.excinfo
        hook_result = yield
        # pytest-xdist sends the attributes of a report to the controller process.
        hook_result.get_result().stopreason_generation_count = len(generations)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Add the report's generations to the total."""
        self._checked_count += getattr(report, "stopreason_generation_count", 0)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the total, so that a suite in which no generation is recorded is noticeable."""
        hint = "" if self._checked_count else " (calls to a mocked SDK or in a subprocess are not recorded)"
        noun = "generation" if self._checked_count == 1 else "generations"
        terminalreporter.write_line(f"stopreason: checked {self._checked_count:,} {noun}{hint}")


def _parse_allowed_outcomes(item: pytest.Item) -> set[Outcome]:
    allowed_outcomes: set[Outcome] = set()
    for marker in item.iter_markers(MARKER_NAME):
        value = marker.kwargs.get("allow")
        outcome_names = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
        if marker.args or len(marker.kwargs) != 1 or any(name not in list(Outcome) for name in outcome_names):
            pytest.fail(
                f"expected @pytest.mark.{MARKER_NAME}(allow=[OUTCOME, ...]), where OUTCOME is one of "
                f"{', '.join(Outcome)}; got the arguments {marker.args} and {marker.kwargs}",
                pytrace=False,
            )
        allowed_outcomes.update(map(Outcome, outcome_names))
    return allowed_outcomes


def _describe_failures(generations: list[Generation], allowed_outcomes: set[Outcome]) -> str | None:
    """Return the failure message for `generations`, or None if the test may pass."""
    failing_outcomes = FAILING_OUTCOMES - allowed_outcomes
    failures = [
        generation for generation in remove_recovered(generations) if generation.outcome in failing_outcomes
    ]
    if not failures:
        return None
    outcomes = sorted({str(generation.outcome) for generation in failures})
    lines = [f"{len(failures)} of {len(generations)} LLM generations were {' or '.join(outcomes)}:"]
    descriptions = Counter(map(_describe_generation, failures))
    for description, count in descriptions.most_common(MAX_LISTED_GENERATIONS):
        lines.append(f"  {count} x {description}")
    if len(descriptions) > MAX_LISTED_GENERATIONS:
        lines.append("  ...")
    lines.append(f"If this is expected, add @pytest.mark.{MARKER_NAME}(allow={outcomes})")
    return "\n".join(lines)


def _describe_generation(generation: Generation) -> str:
    fields = {
        "cause": generation.cause,
        "model": generation.request_model or generation.response_model,
        "cap": generation.cap,
        "output_tokens": generation.output_tokens,
        "endpoint": generation.endpoint,
    }
    details = ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    frames = generation.call_stack or filter(None, [generation.call_site])
    return f"{generation.outcome} ({details})" + "".join(f"\n      at {frame}" for frame in frames)
