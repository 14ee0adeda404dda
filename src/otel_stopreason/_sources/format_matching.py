"""Finds the declared format of a decoded JSON object, and extracts what the format declares."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

from otel_stopreason._sources.code_generation import indent_lines
from otel_stopreason._sources.field_aliases import Fields
from otel_stopreason._sources.field_parsing import BLANK_SPELLINGS
from otel_stopreason._sources.formats import FORMATS, UNDECLARED, Format
from otel_stopreason._sources.json_paths import (
    compile_statements,
    is_single_valued,
    match_keys,
    translate_path,
)
from otel_stopreason._sources.read_status import InvalidRecordError

Record = dict[str, Any]

_MAX_BLANK_LENGTH = max(map(len, BLANK_SPELLINGS))
_IS_NOT_BLANK = f"type(value) is not str or len(value) > {_MAX_BLANK_LENGTH} or value not in BLANK_SPELLINGS"
"""The length check avoids hashing long text."""


def _split_first_step(path: str) -> list[tuple[str | None, str]]:
    """Return each top-level key that `path` names, with the other steps. The key None is the record."""
    if path == ".":
        return [(None, "")]
    first_step, _, remaining_path = path.partition("/")
    return [(None, path)] if "*" in first_step else [(key, remaining_path) for key in first_step.split("|")]


def _translate_lookup(key: str | None, path: str, statement: str) -> list[str]:
    """Return statements that run `statement` for each `value` at `path` under `key`."""
    if key is None:
        return translate_path(path, "record", statement)
    body = translate_path(path, "value", statement) if path else [statement]
    return [f"if (value := record.get({key!r})) is not None:", *indent_lines(body)]


def _translate_selection(path: str) -> list[str]:
    """Return statements that set `values` to the list of values at `path`."""
    statements = ["values = []"]
    for key, remaining_path in _split_first_step(path):
        statements += _translate_lookup(key, remaining_path, "values.append(value)")
    return statements


def _translate_field(field: str, key: str | None, path: str) -> list[str]:
    """Return statements that store the value at `path` in `fields`, unless it is missing or blank."""
    assignment = f"if {_IS_NOT_BLANK}: fields[{field!r}] = value"
    if is_single_valued(path):
        return _translate_lookup(key, path, assignment)
    is_combined = field.endswith(("_tokens", "reasons"))
    value = "tuple(values) if len(values) > 1 else values[0]" if is_combined else "values[0]"
    return [
        "values = []",
        *_translate_lookup(key, path, "values.append(value)"),
        f"if values and (value := {value}) is not None:",
        f"    {assignment}",
    ]


def _compile_fields(paths: Mapping[str, str]) -> Callable[[Record], Fields]:
    """Return a function that gives each field the first value among its alternative `paths`."""
    statements = ["fields = {}"]
    for field, alternative_paths in paths.items():
        lookups = [lookup for path in alternative_paths.split() for lookup in _split_first_step(path)]
        for index, (key, path) in enumerate(lookups):
            lines = _translate_field(field, key, path)
            statements += [f"if {field!r} not in fields:", *indent_lines(lines)] if index else lines
    return compile_statements(*statements, "return fields", BLANK_SPELLINGS=BLANK_SPELLINGS)


@cache
def _compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return `fullmatch` of `pattern`, with a cache because conditions test fields with few values."""
    return lru_cache(maxsize=64)(re.compile(pattern).fullmatch)


def _compile_conditions(conditions: Mapping[str, str]) -> Callable[[Record], bool]:
    """Return a function that checks the first value at each path of `conditions` against its pattern."""
    statements, matchers = [], {}
    for index, (path, pattern) in enumerate(conditions.items()):
        matchers[f"match{index}"] = _compile_pattern(pattern)
        statements += [
            *_translate_selection(path),
            "value = values[0] if values else ''",
            f"if not match{index}(value if type(value) is str else f'<{{type(value).__name__}}>'):",
            "    return False",
        ]
    return compile_statements(*statements, "return True", **matchers)


class FormatReader:
    """Applies one `Format` to objects. Use `_get_reader` to obtain one."""

    def __init__(self, declaration: Format) -> None:
        self.format = declaration
        self.matches_record = _compile_conditions(declaration.conditions) if declaration.conditions else None
        """Returns whether a record meets the conditions of the format. None if there are none."""
        self.extract_fields = _compile_fields(declaration.paths)
        """Returns the fields of the generation that a record describes."""
        self.item_matcher = get_matcher(declaration.item_formats) if declaration.item_formats else None
        """None if the items may have any format."""
        self._extract_shared_fields = _compile_fields(declaration.shared_paths)
        self.select_items: Callable[[Record], list[Any]] = compile_statements(
            *_translate_selection(declaration.items), "return values"
        )
        """Returns the records that a record contains."""

    def check_item_type(self, record: Record) -> None:
        """Raise InvalidRecordError if `record` has a scalar in place of its items."""
        item_keys = match_keys(self.format.items.partition("/")[0], tuple(record))
        if any(record[key] and type(record[key]) not in (dict, list) for key in item_keys):
            raise InvalidRecordError(f"the record does not match the format of {self.format.name}")

    def extract_shared_fields(self, record: Record, outer_fields: Fields) -> Fields:
        """Return the fields that apply to the items of `record`."""
        fields = self._extract_shared_fields(record)
        for name in outer_fields:
            if name not in self.format.shared_paths:
                fields[name] = outer_fields[name]
        return fields


class FormatMatcher:
    """Finds the first of `formats` that matches a record. The key checks run once per list of keys."""

    def __init__(self, formats: tuple[Format, ...]) -> None:
        self._formats = formats
        self.find_candidates = lru_cache(maxsize=1024)(self._build_candidates)
        """Returns a reader for each format whose required keys are among the given keys."""

    def _build_candidates(self, keys: tuple[str, ...]) -> list[FormatReader]:
        candidates = []
        for declaration in self._formats:
            if all(
                bool(match_keys(path_step.lstrip("!"), keys)) != path_step.startswith("!")
                for path_step in declaration.keys.split()
            ):
                if declaration is UNDECLARED:
                    break
                candidates.append(_get_reader(declaration))
        return candidates

    def find_format(self, record: Record) -> FormatReader | None:
        """Return a reader for the first format that matches `record`."""
        for reader in self.find_candidates(tuple(record)):
            if reader.matches_record is None or reader.matches_record(record):
                return reader
        return None


_get_reader = cache(FormatReader)
get_matcher = cache(FormatMatcher)
"""Returns the shared `FormatMatcher` for a tuple of formats."""
find_format = get_matcher(FORMATS).find_format
"""Returns the reader for a top-level record, or None if it has no declared format."""
