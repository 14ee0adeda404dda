"""Parses field values as logs, spreadsheets and databases write them, and removes secrets from them."""

import base64
import re
from functools import lru_cache
from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.stop_reasons import ReasonOverrides, interpret_reason
from otel_stopreason._sources.read_status import InvalidRecordError
from otel_stopreason._validation import MAX_INTEGER

BLANK_SPELLINGS = frozenset(
    spelling
    for text in (
        "",
        "null",
        "none",
        "NaN",
        "n/a",
        "na",
        "#n/a",
        "-",
        "\\N",
        "nil",
        "undefined",
        "[]",
        "not_given",
    )
    for spelling in (text, text.lower(), text.upper(), text.capitalize())
)
_MAX_BLANK_LENGTH = 100
_OMIT_REPR_PATTERN = re.compile(r"<[\w.]+\.Omit object at \w+>")
_GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([,.\s'\u2019_])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_OTLP_INTEGER_PATTERN = re.compile(r'\{"intValue": ?"?(\d+)"?\}')
"""The OTLP form in which Langfuse stores some integer span attributes."""
_LIST_PUNCTUATION_PATTERN = re.compile(r"""[\[\](){}"']""")
_ENUM_REPR_PATTERN = re.compile(r"<?[\w.]*Reason\.(\w+)(?:: ?\w+>)?")
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z0-9_.:/+=-]{1,128}")
_BASE64_TRACE_ID_PATTERN = re.compile(r"[A-Za-z0-9+/]{22}==")
_MAX_TEXT_LENGTH = 4096
_URL_CREDENTIALS_PATTERN = re.compile(
    r"(?<=://)(?:[^/]*|[^/:]*:(?!\d+/)[^@]*)@"  # Userinfo after a scheme. The password may contain a slash.
    r"|^[^\s/:@]+:[^\s/@]+@(?=[\w.-]+[/:]|[\w-]+\.[\w.-]+$)"  # Userinfo, but not `model:tag@version`.
)
_URL_PARAMETERS_PATTERN = re.compile(r"[?#;][\w.%$&\[\]-]+=.*", re.DOTALL)


class AmbiguousNumberError(InvalidRecordError):
    """A separator in a number could be a decimal mark or a thousands separator."""


def is_blank(value: object) -> bool:
    """Return whether `value` is None, or a placeholder for a missing value, such as `NULL`."""
    if type(value) is not str or len(value) > _MAX_BLANK_LENGTH:
        return value is None
    return value in BLANK_SPELLINGS or (value[0] == "<" and bool(_OMIT_REPR_PATTERN.fullmatch(value)))


def parse_count(value: Any, field: str, decimal_mark: str = ".") -> int | None:
    """Return the non-negative integer in `value`, the sum for a tuple, or None if it is blank.

    For the field `cap`, zero and negative numbers mean no limit and give None.
    """
    if type(value) is str and len(value) < 16 and value.isdecimal():
        value = int(value)
    if type(value) is int and 0 <= value <= MAX_INTEGER and (value or field != "cap"):
        return value
    if is_blank(value):
        return None
    if type(value) is tuple:
        return sum(parse_count(partial_count, field, decimal_mark) or 0 for partial_count in value)
    if type(value) is str and (otlp_integer := _OTLP_INTEGER_PATTERN.fullmatch(value)):
        value = otlp_integer[1]
    elif type(value) is str:
        value = _remove_thousands_separators(value, field, decimal_mark)
    try:
        number = float(value.replace(",", ".")) if type(value) is str else value
        if field == "cap" and number <= 0:
            return None
        if 0 <= number <= MAX_INTEGER and number % 1 == 0 and type(number) is not bool:
            return int(number)
    except (TypeError, ValueError):
        pass
    raise InvalidRecordError(f"{field} must be an integer from 0 to {MAX_INTEGER}")


def _remove_thousands_separators(text: str, field: str, decimal_mark: str) -> str:
    match = _GROUPED_DIGITS_PATTERN.fullmatch(text)
    if match and match[1] == decimal_mark and text.partition(decimal_mark)[2] == "000":
        raise AmbiguousNumberError(
            f"{field} is {text}, where {decimal_mark!r} could be a decimal mark or a thousands separator: "
            "save the numbers without separators"
        )
    return text.replace(match[1], "") if match else text


def parse_boolean(value: Any) -> bool:
    """Return whether `value` is true, as JSON, Python, SQL or a spreadsheet writes it."""
    return value is True or (value is not False and str(value).lower() in ("true", "t", "1", "yes"))


def parse_identifier(value: Any) -> str | None:
    """Return a trace, response or generation identifier, or None if `value` is not one."""
    return (
        value if type(value) is str and _IDENTIFIER_PATTERN.fullmatch(value) and "://" not in value else None
    )


def parse_trace_id(value: Any) -> str | None:
    """Return a trace id as tracing backends display it: in hex, without `0x`. Tempo exports it in base64."""
    if type(value) is not str:
        return None
    if len(value) == 32 and value.isalnum():
        return value
    if _BASE64_TRACE_ID_PATTERN.fullmatch(value):
        return base64.b64decode(value).hex()
    return parse_identifier(value.removeprefix("0x"))


def parse_string_list(value: Any, field: str) -> tuple[str, ...]:
    """Return the non-empty items of a list, or of a list as JSON, Python or SQL prints it."""
    if type(value) is str:
        value = [item.strip() for item in _LIST_PUNCTUATION_PATTERN.sub("", value).split(",")]
    if type(value) is tuple or type(value) is list:
        for item in value:
            if type(item) is not str and item is not None:
                break
        else:
            return tuple(value) if all(value) else tuple(filter(None, value))
    raise InvalidRecordError(f"{field} must be a string or a list of strings")


def parse_reasons(value: Any, overrides: ReasonOverrides) -> tuple[str, ...]:
    """Return the stop reasons in `value`. A message that starts with a known reason gives only that."""
    reasons = []
    for reason in parse_string_list(value, "the stop reason"):
        if enum_match := _ENUM_REPR_PATTERN.fullmatch(reason):
            reason = enum_match[1]
        safe_reason, outcome = interpret_reason(reason, overrides)
        reasons.append(safe_reason)
        if safe_reason != reason and " " in reason:
            if outcome is Outcome.UNEXPECTED:  # Probably model output in the wrong column.
                raise InvalidRecordError("the stop reason field must be a single word without spaces")
            break  # Later commas belong to the message.
    return tuple(reasons)


@lru_cache(maxsize=4096)
def _redact_url(name: str) -> str:
    name = _URL_CREDENTIALS_PATTERN.sub("", name)
    return re.split("[?#;]", name)[0] if "://" in name else _URL_PARAMETERS_PATTERN.sub("", name)


def redact_name(name: str | None) -> str | None:
    """Return `name` without the user, password, query and fragment of any URL or path in it."""
    return name and _redact_url(name[:_MAX_TEXT_LENGTH])
