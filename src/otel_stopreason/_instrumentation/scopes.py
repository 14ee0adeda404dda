"""The context variables that hold a call's endpoint, route, watchers and thread pool job."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from otel_stopreason._generation import Generation


class EndpointSettings:
    """The arguments of one `endpoint(...)`."""

    __slots__ = ("_exited_in_other_context", "cap", "name", "prompt_version")

    def __init__(self, name: str, cap: int | None, prompt_version: str | None) -> None:
        self.name, self.cap, self.prompt_version = name, cap, prompt_version
        self._exited_in_other_context = False


class EndpointScope(NamedTuple):
    """A node in the linked list of entered `endpoint` blocks, innermost first."""

    settings: EndpointSettings
    outer: "EndpointScope | None"


class RouteScope:
    """One request, connection or task of a framework."""

    __slots__ = ("__weakref__", "entry_count", "is_connection", "mount_prefix", "template")

    def __init__(self, mount_prefix: str, template: str | None, is_connection: bool = False) -> None:
        self.mount_prefix, self.template = mount_prefix, template
        self.is_connection = is_connection
        """True for a WebSocket route, which serves many requests of its client."""
        self.entry_count = 0
        """The number of framework calls that are running in this scope. Zero after the request."""

    def get_name(self) -> str | None:
        """Return the endpoint name. Called only when a generation starts."""
        return None if self.template is None else self.mount_prefix + self.template


class Watcher:
    """The state of one `watch()` block."""

    def __init__(self) -> None:
        self.generations: list[Generation] = []
        self.exited_in_other_context = False
        self.flush_deferred: Callable[[], None] | None = None
        """Records dropped streams. Set by the first call in the block."""


current_endpoint: ContextVar[EndpointScope | None] = ContextVar("stopreason.endpoint", default=None)
current_route: ContextVar[RouteScope | None] = ContextVar("stopreason.route", default=None)
current_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("stopreason.watchers", default=())
current_job: ContextVar[tuple[int, object] | None] = ContextVar("stopreason.job", default=None)
"""The thread id and a unique object for one thread, greenlet or pool job. Set on first use."""


def get_endpoint_scope() -> EndpointScope | None:
    """Return the innermost `endpoint` block that has not been exited."""
    scope = current_endpoint.get()
    while scope and scope.settings._exited_in_other_context:
        scope = scope.outer
    return scope


def get_watchers() -> tuple[Watcher, ...]:
    """Return the watchers of the enclosing `watch()` blocks that have not been exited."""
    watchers = current_watchers.get()
    return watchers and tuple([watcher for watcher in watchers if not watcher.exited_in_other_context])


def try_reset(token: Token[Any]) -> bool:
    """Reset a context variable. Return False if `token` belongs to another context.

    asyncio closes a dropped generator in a new task, and the garbage collector closes a coroutine in any.
    """
    try:
        token.var.reset(token)
    except ValueError:
        return False
    return True
