"""Opens a file or pipe, gzipped or not, as text whose first block can be inspected before it is read."""

import gzip
import io
import json
import zlib
from collections.abc import Callable
from typing import IO, Any, cast

from otel_stopreason._errors import InputError
from otel_stopreason._sources.read_status import ReadStatus

BLOCK_SIZE = 1 << 18
ZIP_SIGNATURE = b"PK\x03\x04"
_GZIP_SIGNATURE = b"\x1f\x8b"
_UNSUPPORTED_FORMATS = {
    ZIP_SIGNATURE: "a zip archive or a workbook: unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV",
    b"PAR1": "Parquet: export it as CSV or JSON Lines",
    b"SQLite format 3": "an SQLite database: export the table as CSV or JSON Lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz: pipe it through xzcat",
    b"BZh9": "compressed with bzip2: pipe it through bzcat",
}


class _CountingStream(io.RawIOBase):
    """A raw binary stream that reads `file`, and calls `on_read` with the size of each block."""

    def __init__(self, file: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = cast(io.BufferedIOBase, file), on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._file.readinto(buffer)
        self._on_read(byte_count)
        return byte_count


def open_text(file: IO[bytes], status: ReadStatus) -> tuple[str, IO[str]]:
    """Return the first block of the text in `file`, and a stream of the entire text.

    Raises InputError for a known binary format.
    """
    stream: io.BufferedReader[Any] = io.BufferedReader(_CountingStream(file, status.on_read), BLOCK_SIZE)
    if stream.peek().startswith(_GZIP_SIGNATURE):
        stream = io.BufferedReader(_GzipStream(stream, status), BLOCK_SIZE)
    file_prefix = stream.peek()
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if file_prefix.startswith(signature):
            raise InputError(f"{status.current_source} is {description}")
    # A crash can leave zero bytes at the start of a journal, which would be detected as UTF-16.
    encoding = "utf-8-sig" if b'{"v":' in file_prefix else json.detect_encoding(file_prefix)
    return file_prefix.decode(encoding, "replace"), io.TextIOWrapper(stream, encoding, "replace")


class _GzipStream(io.RawIOBase):
    """Returns all data before a corrupt or missing part of the archive, which `GzipFile.read` discards."""

    def __init__(self, stream: IO[bytes], status: ReadStatus) -> None:
        self._archive, self._status, self._at_end = gzip.GzipFile(fileobj=stream), status, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = 0
        while not self._at_end and byte_count < len(buffer):
            try:
                chunk = self._archive.read1(len(buffer) - byte_count)
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self._status.skip_record(
                    None, "the gzip data is truncated or corrupt; the data before the error was read"
                )
                chunk = b""
            self._at_end = not chunk
            buffer[byte_count : byte_count + len(chunk)] = chunk
            byte_count += len(chunk)
        return byte_count
