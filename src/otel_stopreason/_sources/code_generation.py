"""Compiles generated Python functions, as `dataclasses` does for its methods.

Code for one format takes fewer instructions than interpreting its paths for each record.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any


def indent_lines(lines: Iterable[str]) -> list[str]:
    """Return `lines` as the body of a block."""
    return [f"    {line}" for line in lines]


@cache
def compile_function(parameters: str, *statements: str, **constants: Any) -> Callable[..., Any]:
    """Return a function with the body `statements`, in which the names in `constants` are globals.

    Only declarations of this package may be part of `statements`. Pass text from a source as an argument.
    """
    namespace = dict(constants)
    exec("\n".join([f"def generated_function({parameters}):", *indent_lines(statements)]), namespace)
    function: Callable[..., Any] = namespace["generated_function"]
    return function
