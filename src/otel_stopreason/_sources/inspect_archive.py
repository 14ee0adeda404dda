"""Reads Inspect's `.eval` files: zip archives with a JSON header and one JSON member per sample."""

import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import IO, Any

from otel_stopreason._errors import InputError
from otel_stopreason._sources.json_records import read_json_records
from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.text_input import open_text

# A running evaluation has only the second header file.
_HEADER_MEMBERS = ("header.json", "_journal/start.json")
_SAMPLE_PREFIX = "samples/"


def open_inspect_archive(file: IO[bytes]) -> zipfile.ZipFile | None:
    """Open the seekable `file` as an archive. Return None, with `file` rewound, for other content."""
    zipfile_module: Any = zipfile
    if sys.version_info < (3, 14):
        with suppress(ImportError):
            zipfile_module = import_module("backports.zstd.zipfile")
    with suppress(zipfile_module.BadZipFile, NotImplementedError, ValueError):
        archive: zipfile.ZipFile = zipfile_module.ZipFile(file)
        if any(name in _HEADER_MEMBERS for name in archive.namelist()):
            return archive
    file.seek(0)
    return None


def read_inspect_archive(archive: zipfile.ZipFile, status: ReadStatus) -> Iterator[dict[str, Any]]:
    """Yield the log in its JSON form, one sample at a time."""
    names = dict.fromkeys(archive.namelist())  # A rewritten sample is appended under the same name.
    header: dict[str, Any] = next(
        (value for name in _HEADER_MEMBERS if name in names for value in _read_member(archive, name, status)),
        {},
    )
    log = {"eval": header.get("eval"), "plan": header.get("plan")}
    yield log
    for name in names:
        if name.startswith(_SAMPLE_PREFIX) and name.endswith(".json"):
            yield log | {"samples": _read_member(archive, name, status)}


def _read_member(archive: zipfile.ZipFile, name: str, status: ReadStatus) -> list[dict[str, Any]]:
    try:
        with archive.open(name) as member_file:
            file_prefix, text = open_text(member_file, status)
            return [
                value for _, value in read_json_records(file_prefix, text, status) if type(value) is dict
            ][:1]
    except NotImplementedError:
        raise status.build_error(
            None, "the log is compressed with zstd: use Python 3.14, or run `pip install backports.zstd`"
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception:  # Each decompressor has its own error class.
        status.skip_record(None, "a member of the archive is corrupt")
        return []
