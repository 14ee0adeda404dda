"""Selects values in decoded JSON by path.

A path is a list of steps separated by `/`. A step is a key, or several keys separated by `|`. A key that
ends in `*` matches as a prefix, and `*` alone selects every item of an array. A string that holds JSON
is decoded when a path continues into it.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import msgspec

from otel_stopreason._sources.code_generation import compile_function, indent_lines
from otel_stopreason._sources.json_records import DECODE_ERRORS, is_safe_to_decode

Selector = Callable[[Any], list[Any]]
"""Returns the values other than None at one path in its argument."""


def decode_embedded_json(value: Any) -> Any:
    """Return the object or array that the string `value` encodes, or else `value` itself."""
    if type(value) is str and value.startswith(("{", "[")) and is_safe_to_decode(value):
        try:
            return msgspec.json.decode(value)
        except DECODE_ERRORS:  # Exporters often truncate long values.
            pass
    return value


@lru_cache(maxsize=256)
def match_keys(step: str, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `keys` that `step` selects."""
    return tuple(key for pattern in step.split("|") for key in keys if fnmatchcase(key, pattern))


def compile_path(path: str) -> Selector:
    """Return the function that selects `path`."""
    statements = ["values = []", *translate_path(path, "record", "values.append(value)"), "return values"]
    return compile_statements(*statements)


def translate_path(path: str, source: str, statement: str) -> list[str]:
    """Return lines of Python that run `statement` for each `value` at `path` in the expression `source`.

    The empty path selects `source` itself. The translation of `choices/*` is equivalent to:

        value = source
        if type(value) is dict and (value := value.get("choices")) is not None:
            if type(value) is list:
                for value in value:
                    statement
    """
    lines = [statement]
    for depth, step in reversed(list(enumerate(path.split("/")))):
        for header in reversed(_translate_step(step, f"parent{depth}")):
            lines = [header, *indent_lines(lines)]
    return [f"value = {source}", *lines]


def _translate_step(step: str, parent: str) -> list[str]:
    """Return nested block headers that move `value` to each match of `step`. `parent` is a free name."""
    if not step:
        return ["if value is not None:"]
    type_name = "list" if step == "*" else "dict"
    type_check = (
        f"if type({parent} := value) is {type_name} "
        f"or type({parent} := decode_embedded_json(value)) is {type_name}:"
    )
    if step == "*":
        return [type_check, f"for value in {parent}:"]
    if is_single_valued(step):
        return [type_check, f"if (value := {parent}.get({step!r})) is not None:"]
    keys = f"match_keys({step!r}, tuple({parent}))" if "*" in step else tuple(step.split("|"))
    return [type_check, f"for key in {keys}:", f"if (value := {parent}.get(key)) is not None:"]


def is_single_valued(path: str) -> bool:
    """Return whether `path` selects at most one value."""
    return "*" not in path and "|" not in path


def compile_statements(*statements: str, **constants: Any) -> Callable[[Any], Any]:
    """Return a function of `record` whose body, `statements`, includes lines from `translate_path`."""
    return compile_function(
        "record", *statements, decode_embedded_json=decode_embedded_json, match_keys=match_keys, **constants
    )
