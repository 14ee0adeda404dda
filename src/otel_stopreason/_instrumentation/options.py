"""Parses the options of `instrument()` and their `OTEL_PYTHON_STOPREASON_<OPTION>` variables."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import msgspec

from otel_stopreason._config import Config, load_config
from otel_stopreason._errors import InputError
from otel_stopreason._protocol.dialects import DIALECT_MODULES
from otel_stopreason._protocol.stop_reasons import NO_OVERRIDES, ReasonOverrides, parse_reason_overrides
from otel_stopreason._validation import parse_port

ENVIRONMENT_PREFIX = "OTEL_PYTHON_STOPREASON_"
_FALLBACK_VARIABLES = {"excluded_urls": "OTEL_PYTHON_EXCLUDED_URLS"}
"""OpenTelemetry's variables for all instrumentations. Used if the option's own variable is unset."""
_REQUIRED_METHODS = {
    "tracer_provider": "get_tracer",
    "meter_provider": "get_meter",
    "prometheus_registry": "register",
}
"""The options that take an object and have no variable, with a method that the object must have."""


class Options(msgspec.Struct, frozen=True):
    """The validated options. docs/reference.md describes each."""

    tracer_provider: Any = None
    meter_provider: Any = None
    metrics: str = "otel"
    journal: str | None = None
    config: Config = Config()
    prometheus_registry: Any = None
    prometheus_port: int | None = None
    prometheus_host: str = "127.0.0.1"
    excluded_urls: list[re.Pattern[str]] = []
    providers: dict[str, str] = {}
    paths: dict[str, str] = {}
    reasons: ReasonOverrides = NO_OVERRIDES


def read_options(keywords: Mapping[str, Any]) -> tuple[Options, list[InputError]]:
    """Return the options and an error for each invalid one, which keeps its default value."""
    option_names = Options.__struct_fields__
    errors = [
        InputError(f"unknown option {name}; expected one of {', '.join(option_names)}")
        for name in sorted(keywords.keys() - option_names)
    ]
    option_values: dict[str, Any] = {}
    for name in option_names:
        description, value = name, keywords.get(name)
        if value is None and name not in _REQUIRED_METHODS:
            variable_name = ENVIRONMENT_PREFIX + name.upper()
            if variable_name not in os.environ:
                variable_name = _FALLBACK_VARIABLES.get(name, variable_name)
            description = f"{name} ({variable_name})"
            value = os.environ.get(variable_name, "").strip() or None
        if value is not None:
            try:
                option_values[name] = _OPTION_PARSERS[name](value)
            except (ValueError, TypeError, AttributeError, re.error) as error:
                errors.append(InputError(f"invalid option {description}: {error}"))
    return Options(**option_values), errors


def _require_method(method_name: str, value: object) -> object:
    if not hasattr(value, method_name):
        raise TypeError(f"expected an object with a {method_name}() method, got {type(value).__name__}")
    return value


def _parse_choice(choices: Collection[str], value: object) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, got {value!r}")
    return choice


def _parse_list(value: Any) -> list[str]:
    return [item.strip() for item in (value.split(",") if isinstance(value, str) else value) if item.strip()]


def _parse_pairs(value: Any, syntax: str) -> list[tuple[str, str]]:
    if isinstance(value, Mapping):
        raw_pairs = list(value.items())
    else:
        raw_pairs = [item.rpartition("=")[::2] for item in _parse_list(value)]
    pairs = [(str(key).strip(), str(item).strip()) for key, item in raw_pairs]
    if not all(key and item for key, item in pairs):
        raise ValueError(f"expected a comma-separated list of {syntax} pairs, got an empty key or value")
    return pairs


def _parse_journal_path(value: Any) -> str:
    # The path is made absolute because the application may change its working directory.
    path = os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    if os.path.isdir(path):
        raise ValueError(f"{path!r} is a directory; expected a file path")
    return path


def _parse_providers(value: Any) -> dict[str, str]:
    pairs = _parse_pairs(value, "HOST=NAME")
    if any("/" in host for host, _ in pairs):
        raise ValueError("HOST must be a host name or host:port, not a URL containing '/'")
    return {host.lower(): name for host, name in pairs}


def _parse_paths(value: Any) -> dict[str, str]:
    pairs = _parse_pairs(value, "/PATH=DIALECT")
    if not all(path.startswith(("/", ":")) and path.strip("/") for path, _ in pairs):
        raise ValueError("PATH must be a URL path suffix starting with '/' or ':', such as /llm/complete")
    return {path.removesuffix("/"): _parse_choice(DIALECT_MODULES, name) for path, name in pairs}


_OPTION_PARSERS: dict[str, Callable[[Any], object]] = {
    **{name: partial(_require_method, method_name) for name, method_name in _REQUIRED_METHODS.items()},
    "metrics": partial(_parse_choice, ("otel", "prometheus", "none")),
    "journal": _parse_journal_path,
    "config": load_config,
    "prometheus_port": lambda value: parse_port(value, "the port"),
    "prometheus_host": str,
    "excluded_urls": lambda value: [re.compile(pattern) for pattern in _parse_list(value)],
    "providers": _parse_providers,
    "paths": _parse_paths,
    "reasons": lambda value: parse_reason_overrides(value, "the value"),
}
