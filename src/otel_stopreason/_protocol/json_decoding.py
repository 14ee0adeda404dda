"""Decodes JSON into partial schemas, which skip undeclared fields without allocating them."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from otel_stopreason._errors import ParseError

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview
Json = Buffer | dict[str, Any]
"""An encoded or a decoded JSON object."""

OPENING_BRACE = ord("{")
MAX_LENIENT_BYTES = 4 * 2**20  # Lenient parsing allocates the entire document.
MAX_INVALID_FIELDS = 8
_MAX_INTEGER_DIGITS = 100
_PATH_STEP = re.compile(r"\.([\w-]+)|\[(\d+)\]")
_DECODE_ERRORS = (msgspec.DecodeError, json.JSONDecodeError, UnicodeError, RecursionError)


class FieldTypeError(ParseError):
    """The JSON is valid, but a field has an unexpected type."""

    path = ""
    """The location of the field, such as `.choices[0].delta`."""


class PartialSchema(msgspec.Struct, gc=False):
    """Base class of the schemas. As a field type, it matches any object and skips its content."""


class Parser(Generic[T]):
    """Parses JSON into `schema`. With `strict=False`, a string is accepted where a number is declared."""

    def __init__(self, schema: type[T], *, strict: bool = True) -> None:
        self._schema, self._strict = schema, strict
        self._decode: Callable[[Buffer], T] = self._create_decoder_and_decode

    def _create_decoder_and_decode(self, data: Buffer) -> T:
        # Created lazily: every dialect is imported, but an application uses few of them.
        self._decode = msgspec.json.Decoder(self._schema, strict=self._strict).decode
        return self._decode(data)

    def parse(self, data: Json) -> T:
        """Return `data` as an instance of the schema. Raises `ParseError`."""
        try:
            if type(data) is not bytes and isinstance(data, dict):
                return msgspec.convert(data, self._schema, strict=self._strict)
            try:
                return self._decode(data)
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:
                # Python programs send lone surrogates and NaN, which msgspec rejects.
                document = _load_permissive_json(bytes(data))
                return self._decode(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
        except msgspec.ValidationError as error:
            type_error = FieldTypeError(
                "document is not valid JSON for the schema (a field has an unexpected type)"
            )
            type_error.path = str(error).partition(" - at `$")[2]
            raise type_error from None
        except _DECODE_ERRORS as error:
            raise ParseError(f"document is not valid JSON for the schema ({type(error).__name__})") from None


parse_object = Parser(dict[str, Any]).parse
"""Parse a JSON object into a dict. Raises `ParseError`."""


@lru_cache(64)
def compile_key_pattern(names: tuple[str, ...], value_pattern: bytes = b"") -> re.Pattern[bytes]:
    """Return a regex for one of `names` as a key at any depth, its colon, and then `value_pattern`."""
    return re.compile(rb'"(?:%s)"\s*:%s' % ("|".join(names).encode(), value_pattern))


def parse_leniently(parse: Callable[[Json], T], data: Buffer) -> T:
    """Call `parse` on `data` without its invalid UTF-8 and its fields of unexpected types."""
    try:
        document = len(data) <= MAX_LENIENT_BYTES and _load_permissive_json(str(data, "utf-8-sig", "replace"))
    except _DECODE_ERRORS:
        document = None
    if not isinstance(document, dict):
        raise ParseError(
            f"document of {len(data)} bytes is not a JSON object "
            f"of at most MAX_LENIENT_BYTES ({MAX_LENIENT_BYTES})"
        )
    for _ in range(MAX_INVALID_FIELDS + 1):
        try:
            return parse(document)
        except FieldTypeError as error:
            if not _remove_field(document, error.path):
                break
    raise ParseError(
        "document is not valid JSON for the schema: a field of an unexpected type cannot be removed, "
        f"or the count of such fields exceeds MAX_INVALID_FIELDS ({MAX_INVALID_FIELDS})"
    )


def _load_permissive_json(data: bytes | str) -> Any:
    return json.loads(
        data,
        parse_constant=lambda _: None,
        parse_int=lambda digits: int(digits) if len(digits) < _MAX_INTEGER_DIGITS else None,
    )


def _remove_field(document: Any, path: str) -> bool:
    """Delete the value at `path`, and return whether it existed."""
    parent_container, key = None, None
    for name, index in _PATH_STEP.findall(path):
        parent_container, key = document, name or int(index)
        if not isinstance(parent_container, dict if name else list) or (
            name and name not in parent_container
        ):
            return False
        document = parent_container[key]
    if parent_container is not None:
        del parent_container[key]
    return parent_container is not None
