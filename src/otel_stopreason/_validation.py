"""Validates the values that options, command-line flags and the configuration file share."""

import operator
from decimal import Decimal
from typing import Any

from otel_stopreason._errors import InputError

MAX_INTEGER = 2**53 - 1
MAX_PORT = 2**16 - 1


def require_positive_integer(value: Any, name: str, maximum: int = MAX_INTEGER) -> int:
    """Return `value` as an `int`. Accepts every integer type, such as `numpy.int64`, except `bool`."""
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or (integer := operator.index(value)) < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    if integer > maximum:
        raise InputError(f"{name} must be at most {maximum}, not {value!r}")
    return integer


def parse_positive_integer(value: Any, name: str, maximum: int = MAX_INTEGER) -> int:
    """Like `require_positive_integer`, but also accepts a string of digits."""
    is_digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 100
    return require_positive_integer(int(value) if is_digits else value, name, maximum)


def parse_port(value: Any, name: str) -> int:
    """Return a TCP port number, given as an integer or a string of digits."""
    return parse_positive_integer(value, name, MAX_PORT)


def parse_ratio(value: object, name: str) -> float:
    """Return a ratio from 0 up to but excluding 1, written as `0.02`, `0,02` or `2%`."""
    text = str(value).strip().replace(",", ".")
    try:
        ratio = float(Decimal(text.removesuffix("%")).scaleb(-2 if text.endswith("%") else 0))
    except (ArithmeticError, ValueError):
        ratio = -1
    if not 0 <= ratio < 1:
        raise InputError(f"{name} must be a ratio below 1, such as 0.02 or 2%, not {value!r}")
    return abs(ratio)
