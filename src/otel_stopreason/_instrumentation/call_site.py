"""Finds the application frames that made a call, and the libraries between them and the HTTP client."""

import os
import re
import sys
from collections.abc import Iterable
from itertools import accumulate, repeat, starmap
from types import CodeType, FrameType
from typing import Any

import msgspec

from otel_stopreason._generation import Generation
from otel_stopreason._instrumentation.task_stack import (
    find_waiting_task,
    get_current_task,
    get_suspended_frames,
)

MAX_TASKS = 32
"""The number of waiting tasks that a walk visits."""
MAX_APPLICATION_FRAMES = 5
MAX_CACHE_SIZE = 10_000

_BACK_ATTRIBUTES = repeat("f_back")

# The category of a frame is one of these constants, or the name of a library.
_APPLICATION_CATEGORY, _IGNORED_CATEGORY, _BOUNDARY_CATEGORY, _EVENT_LOOP_CATEGORY = (
    "<application>",
    "<ignored>",
    "<boundary>",
    "<event loop>",
)

# The frames beyond these modules belong to the code that runs a task or a thread, not to the caller.
_EVENT_LOOP_MODULE_PATTERN = re.compile(r"(asyncio\.(events|base_events|runners)|uvloop)\b")
_BOUNDARY_MODULE_PATTERN = re.compile(
    r"(threading|concurrent|trio\._core|gevent|otel_stopreason\._instrumentation\.frameworks)\b"
)
_NAMESPACE_PACKAGES = frozenset({"google", "azure", "opentelemetry"})
_STANDARD_LIBRARY_DIRECTORY = os.path.dirname(os.__file__)
_SCRIPTS_DIRECTORY = os.path.dirname(sys.executable or "")

# Programs that run an application. Each is a process's entry point without being the application.
_LAUNCHER_PACKAGES = frozenset(
    "_pytest pytest celery django dramatiq fastapi fastapi_cli flask granian gunicorn hypercorn "  # noqa: SIM905
    "ipykernel ipykernel_launcher IPython rq streamlit uvicorn waitress daphne".split()
)
_APPLICATION_ARGUMENT_PATTERN = re.compile(
    r"(?:^| )(?:(?:-A|--app)[ =](\w+)|(\w+)[\w.]*:[A-Za-z_][\w.()]*(?= |$))"
)


class CallSite(msgspec.Struct, gc=False):
    """The result of a stack walk, in order from the HTTP client outward. Formatted only when it is needed."""

    application_frames: list[tuple[CodeType, int]]
    """The code of each frame, and the offset of its current instruction. A frame would retain its locals."""
    libraries: list[str]


class CallSiteFinder:
    """Walks the stack, and caches the category of each source file and the text of each location."""

    def __init__(self) -> None:
        self._categories: dict[str, str] = {}
        # Hashing a code object is slow. Each value references its code, so that the id stays unique.
        self._locations: dict[tuple[int, int], tuple[str, CodeType]] = {}

    def find_call_site(self, innermost_frame: FrameType) -> tuple[CallSite, Any]:
        """Walk outward from `innermost_frame`, and on through the tasks that await the current one.

        The returned task is the one that runs the innermost application frame.
        """
        call_site = CallSite([], [])
        task = calling_task = get_current_task()
        # Follows `f_back` without running Python code, and yields None after the outermost frame.
        frames: Iterable[Any] = accumulate(_BACK_ATTRIBUTES, getattr, initial=innermost_frame)
        if self._collect_frames(frames, call_site) and task:
            for _ in range(MAX_TASKS):
                has_application_frame = bool(call_site.application_frames)
                if not (task := find_waiting_task(task, include_task_groups=not has_application_frame)):
                    break
                calling_task = calling_task if has_application_frame else task
                if not self._collect_frames(get_suspended_frames(task), call_site):
                    break
        return call_site, calling_task

    def _collect_frames(self, frames: Iterable[FrameType | None], call_site: CallSite) -> bool:
        """Add the frames of one task to `call_site`. Return whether the walk continues in its waiter."""
        categories, application_frames = self._categories, call_site.application_frames
        previous_category = _IGNORED_CATEGORY
        for frame in frames:
            if frame is None:
                break
            code = frame.f_code
            category = categories.get(code.co_filename) or self._categorize_frame(frame)
            if category is previous_category:
                continue
            if category is _APPLICATION_CATEGORY:
                application_frames.append((code, frame.f_lasti))
                if len(application_frames) == MAX_APPLICATION_FRAMES:
                    return False
            elif category is _BOUNDARY_CATEGORY:
                return False
            elif category is _EVENT_LOOP_CATEGORY:
                break
            elif category is not _IGNORED_CATEGORY:
                previous_category = category
                if not application_frames:
                    call_site.libraries.append(category)
        return True

    def add_call_site(self, generation: Generation, call_site: CallSite) -> Generation:
        """Return a copy of `generation` with `call_site`, `call_stack` and `libraries`."""
        call_stack = tuple(starmap(self._format_location, call_site.application_frames))
        return msgspec.structs.replace(
            generation,
            call_site=call_stack[0] if call_stack else None,
            call_stack=call_stack or None,
            libraries=tuple(dict.fromkeys(reversed(call_site.libraries))) or None,
        )

    def _format_location(self, code: CodeType, offset: int) -> str:
        if location := self._locations.get((id(code), offset)):
            return location[0]
        if len(self._locations) >= MAX_CACHE_SIZE:
            self._locations.clear()
        line_number = next((line for _, end_offset, line in code.co_lines() if offset < end_offset), None)
        location_text = f"{code.co_filename}:{line_number} in {code.co_name}"
        self._locations[id(code), offset] = location_text, code
        return location_text

    def _categorize_frame(self, frame: FrameType) -> str:
        if len(self._categories) >= MAX_CACHE_SIZE:
            self._categories.clear()
        filename = frame.f_code.co_filename
        category = _categorize_file(filename, str(frame.f_globals.get("__name__")))
        self._categories[filename] = category
        return category


def _categorize_file(filename: str, module: str) -> str:
    package, *submodules = module.split(".")
    directory = os.path.dirname(filename)
    if _EVENT_LOOP_MODULE_PATTERN.match(module):
        return _EVENT_LOOP_CATEGORY
    if _BOUNDARY_MODULE_PATTERN.match(module):
        return _BOUNDARY_CATEGORY
    if package in ("otel_stopreason", "wrapt", "anyio") or filename.startswith("<frozen"):
        return _IGNORED_CATEGORY
    if "site-packages" in directory or "dist-packages" in directory:
        if package == "__main__":
            package = _get_main_package()
        if package in _find_application_packages():
            return _APPLICATION_CATEGORY
        is_namespace = package in _NAMESPACE_PACKAGES and submodules
        return sys.intern(f"{package}.{submodules[0]}" if is_namespace else package)
    if package in sys.stdlib_module_names and directory.startswith(_STANDARD_LIBRARY_DIRECTORY):
        return _IGNORED_CATEGORY
    return _BOUNDARY_CATEGORY if directory == _SCRIPTS_DIRECTORY else _APPLICATION_CATEGORY


def _get_main_package() -> str:
    """Return the package that `python -m` started, or an empty string."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return str(spec.name).partition(".")[0] if spec else ""


def _find_application_packages() -> set[str]:
    """Return the installed packages that the process was started to run.

    Sources: `python -m`, a console script, a server's argument or Django's settings variable.
    """
    module_names = [_get_main_package(), os.environ.get("DJANGO_SETTINGS_MODULE", "")]
    module_names += [
        "".join(match_groups)
        for match_groups in _APPLICATION_ARGUMENT_PATTERN.findall(" ".join(map(str, sys.argv[1:])))
    ]
    main_globals = dict(getattr(sys.modules.get("__main__"), "__dict__", {}))
    if os.path.dirname(main_globals.get("__file__") or "") == _SCRIPTS_DIRECTORY:
        entry_points = [value for name, value in main_globals.items() if not name.startswith("__")]
        module_names += [
            str(getattr(entry_point, "__module__", ""))
            for entry_point in entry_points
            if callable(entry_point)
        ]
    return {module.partition(".")[0] for module in module_names if module} - _LAUNCHER_PACKAGES
