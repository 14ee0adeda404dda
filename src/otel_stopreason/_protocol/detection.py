"""Decides whether an HTTP exchange is an LLM generation. Other APIs use some of the same paths."""

from otel_stopreason._protocol.dialects.base import DETECT_BY_MODEL, DETECT_BY_PATH
from otel_stopreason._protocol.response_parser import EOF, EndReason
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request, ResponseState


def is_confirmed(route: Route, request: Request) -> bool:
    """Return whether the route and the request identify a generation, regardless of the response."""
    return route.detection_rule is DETECT_BY_PATH or (route.known_server and request.resembles_generation)


def expects_generation(route: Route, request: Request) -> bool:
    """Return whether the exchange is treated as a generation until the response shows otherwise."""
    return is_confirmed(route, request) or (
        route.detection_rule is DETECT_BY_MODEL and request.resembles_generation
    )


def is_generation(
    route: Route,
    request: Request,
    state: ResponseState,
    end_reason: EndReason,
    has_unparsed_data: bool = False,
) -> bool:
    """Return whether a finished exchange with a 2xx status is a generation that can be recorded."""
    if state.warm_up or (has_unparsed_data and not (state.stopped or state.failed)):
        return False  # The unparsed data may have contained the stop reason.
    if state.recognized or is_confirmed(route, request):
        return True
    if request.resembles_generation and (state.failed or state.stopped or state.pending):
        return True
    # A response that ended early may not have reached the fields that identify its dialect.
    if end_reason is not EOF and route.known_server and request.cap is not None:
        return True
    ended_early = end_reason is not EOF or bool(request.stream and not state.ended)
    return ended_early and expects_generation(route, request)
