"""Reads the TOML configuration file: caps and thresholds per endpoint, and defaults for `export`."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from otel_stopreason._errors import InputError, sanitize_text
from otel_stopreason._validation import parse_positive_integer, parse_ratio

CONFIG_VARIABLE = "OTEL_PYTHON_STOPREASON_CONFIG"
MAX_CONFIG_BYTES = 2**20

_HTTP_METHOD = re.compile(r"(?i:GET|POST|PUT|PATCH|DELETE) +(?=\S)")
_REGEX_METACHARACTER = re.compile(r"[\\.+?()|\[\]{}^$]")

ValueParser = Callable[[Any, str], Any]
"""Takes a value and its key path, and returns the validated value or raises `InputError`."""


class EndpointConfig(msgspec.Struct, frozen=True):
    """The settings of one endpoint. `None` means that the file does not set the value."""

    cap: int | None = None
    threshold: float | None = None
    """The tolerated truncation ratio. Zero means that every generation must finish."""


class ExportConfig(msgspec.Struct, frozen=True):
    """Defaults for the flags of `export` with the same names."""

    threshold: float | None = None
    interrupted: float | None = None
    reasoning: float | None = None
    near_cap: float | None = None
    declined: float | None = None
    empty: float | None = None
    malformed: float | None = None
    group_by: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    runbook_url: str | None = None
    grafana_url: str | None = None
    prometheus_url: str | None = None
    trace_datasource: str | None = None


class Config(msgspec.Struct, frozen=True):
    """The content of a configuration file."""

    endpoints: dict[str, EndpointConfig] = {}
    """Settings keyed by endpoint pattern, most specific first."""
    services: dict[str, dict[str, EndpointConfig]] = {}
    """Settings keyed by service name, then by endpoint pattern as in `endpoints`."""
    export: ExportConfig = ExportConfig()

    def find_endpoint(self, name: str | None, service: str | None = None) -> EndpointConfig:
        """Return each setting from the first matching pattern that sets it, trying `service` first.

        The time is linear in the number of patterns, so cache the result on a hot path.
        """
        entries = [*self.services.get(service or "", {}).items(), *self.endpoints.items()]
        matches = [entry for pattern, entry in entries if name and _matches_pattern(pattern, name)]
        return EndpointConfig(
            cap=next((entry.cap for entry in matches if entry.cap is not None), None),
            threshold=next((entry.threshold for entry in matches if entry.threshold is not None), None),
        )


def build_pattern_regex(pattern: str) -> str:
    """Translate an endpoint pattern to a regular expression for a full match, valid in Python and RE2.

    `*` matches any characters. A leading HTTP method is optional, because frameworks name an endpoint by
    its route alone: `POST /invoices` matches `/invoices`.
    """
    regex = re.sub(r"\*+", ".*", _REGEX_METACHARACTER.sub(r"\\\g<0>", pattern))
    method_match = _HTTP_METHOD.match(regex)
    return f"(?:{method_match[0]})?{regex[method_match.end() :]}" if method_match else regex


def _matches_pattern(pattern: str, name: str) -> bool:
    """Return whether the endpoint `name` matches `pattern`."""
    return re.fullmatch(build_pattern_regex(pattern), name) is not None


def rank_pattern(pattern: str) -> tuple[bool, int]:
    """Return a sort key that puts exact names first, then patterns with more literal characters."""
    return "*" in pattern, -len(pattern.replace("*", ""))


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read the file at `path`, or else the one named by `OTEL_PYTHON_STOPREASON_CONFIG`.

    Returns an empty `Config` if neither is set. Raises `InputError`, which names the invalid key.
    """
    path = os.fspath(path or os.environ.get(CONFIG_VARIABLE, "").strip())
    if not path:
        return Config()
    try:
        with open(os.path.expanduser(path), "rb") as file:
            config_bytes = file.read(MAX_CONFIG_BYTES + 1)
        if len(config_bytes) > MAX_CONFIG_BYTES:
            raise InputError(f"file size exceeds MAX_CONFIG_BYTES ({MAX_CONFIG_BYTES} bytes)")
        document = msgspec.toml.decode(config_bytes.decode(json.detect_encoding(config_bytes)))
        return Config(**_parse_fields(document, "", _CONFIG_PARSERS))
    except OSError as error:
        error_message = str(error.strerror)
    except UnicodeDecodeError as error:
        error_message = f"byte {error.start} is not valid {error.encoding}; save the file as UTF-8"
    except (msgspec.DecodeError, RecursionError) as error:
        error_message = f"invalid TOML: {error}"
    except InputError as error:
        error_message = str(error)
    raise InputError(f"configuration file {path!r}: {sanitize_text(error_message)}")


def _require_type(value: Any, key: str, expected_type: type, description: str) -> Any:
    if not isinstance(value, expected_type):
        raise InputError(f"{key} must be {description}, not {value!r}")
    return value


def _parse_string(value: Any, key: str) -> Any:
    return _require_type(value, key, str, "a string")


def _parse_string_list(value: Any, key: str) -> tuple[str, ...]:
    return tuple(_parse_string(item, key) for item in _require_type(value, key, list, "a list of strings"))


def _parse_fields(table: Any, key: str, parsers: Mapping[str, ValueParser]) -> dict[str, Any]:
    """Parse a table with fixed keys. Letter case is ignored, and `-` is the same as `_`."""
    fields = {}
    for name, value in _require_type(table, key, dict, "a table").items():
        field_name, field_key = name.lower().replace("-", "_"), f"{key}.{name}".removeprefix(".")
        if field_name not in parsers:
            raise InputError(f"unknown key {field_key}; expected one of {', '.join(parsers)}")
        if field_name in fields:
            raise InputError(f"{field_key} is set twice; keys must be unique, ignoring case and - or _")
        fields[field_name] = parsers[field_name](value, field_key)
    return fields


def _parse_entries(table: Any, key: str, parse_value: ValueParser) -> dict[str, Any]:
    """Parse a table whose keys are user-defined names."""
    entries = {}
    for name, value in _require_type(table, key, dict, "a table").items():
        if not name.strip() or not name.isprintable():
            raise InputError(f"names in {key} must be non-empty and printable, not {name!r}")
        if name.strip() in entries:
            raise InputError(f'{key}."{name}" is set twice; names must be unique after trimming whitespace')
        entries[name.strip()] = parse_value(value, f'{key}."{name}"')
    return entries


def _parse_endpoint(table: Any, key: str) -> EndpointConfig:
    fields = _parse_fields(table, key, _ENDPOINT_PARSERS)
    if fields.pop("must_finish", False) and fields.setdefault("threshold", 0.0):
        raise InputError(
            f"{key} sets both must_finish and a threshold of {fields['threshold']}; "
            "must_finish requires a threshold of 0"
        )
    return EndpointConfig(**fields)


def _parse_endpoints(table: Any, key: str) -> dict[str, EndpointConfig]:
    entries = _parse_entries(table, key, _parse_endpoint)
    return {pattern: entries[pattern] for pattern in sorted(entries, key=rank_pattern)}


def _parse_service(table: Any, key: str) -> Any:
    return _parse_fields(table, key, {"endpoints": _parse_endpoints}).get("endpoints", {})


_ENDPOINT_PARSERS: dict[str, ValueParser] = {
    "cap": parse_positive_integer,
    "threshold": parse_ratio,
    "must_finish": lambda value, key: _require_type(value, key, bool, "true or false"),
}
_EXPORT_PARSERS: dict[str, ValueParser] = {
    **dict.fromkeys(("threshold", "interrupted", "reasoning", "near_cap"), parse_ratio),
    **dict.fromkeys(("declined", "empty", "malformed"), parse_ratio),
    "group_by": _parse_string_list,
    "labels": lambda value, key: _parse_entries(value, key, _parse_string),
    **dict.fromkeys(("runbook_url", "grafana_url", "prometheus_url", "trace_datasource"), _parse_string),
}
_CONFIG_PARSERS: dict[str, ValueParser] = {
    "endpoints": _parse_endpoints,
    "services": lambda value, key: _parse_entries(value, key, _parse_service),
    "export": lambda value, key: ExportConfig(**_parse_fields(value, key, _EXPORT_PARSERS)),
}
