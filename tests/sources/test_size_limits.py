"""A record that does not fit in memory is rejected with an error message and exit status 2."""

import gzip
import subprocess
import sys

import pytest

from otel_stopreason._errors import InputError
from otel_stopreason._sources import csv_records, json_reader, json_records

MEBIBYTE = 1 << 20
MEMORY_LIMITED_MAIN_CODE = (
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)); "
    "runpy.run_module('otel_stopreason', run_name='__main__')"
)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
@pytest.mark.parametrize(
    ("prefix", "repeated_text", "size_mebibytes", "expected_message"),
    [
        ("finish_reason\nstop\n", "x", 600, "line 3: CSV record size exceeds the limit of 32 MiB"),
        ("finish_reason,model\n", "ab,", 30, "line 2: CSV record size exceeds the limit of"),
        ('{"data":[', "{},", 75, "one JSON record would take over 640 MiB"),
        ('{\n"data":[', "[],", 75, "one JSON record would take over 640 MiB"),
        ('{"text":"😀', "x", 600, "line 1: one JSON record"),
    ],
    ids=["CSV line", "CSV cells", "JSON line", "JSON document", "JSON string"],
)
def test_oversized_record_under_1_gib_limit_exits_with_2(
    tmp_path, prefix, repeated_text, size_mebibytes, expected_message
):
    path = tmp_path / "input.gz"
    gzip_member = gzip.compress(repeated_text.encode() * (MEBIBYTE // len(repeated_text)))
    path.write_bytes(gzip.compress(prefix.encode()) + gzip_member * size_mebibytes)
    command = [sys.executable, "-c", MEMORY_LIMITED_MAIN_CODE, "diagnose", path, "--fail-above", "1%"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert expected_message in result.stderr


@pytest.mark.parametrize("prefix", ['{"a":"', '[{"a":"'])
def test_json_record_over_length_limit_raises_input_error(read_rows, monkeypatch, prefix):
    monkeypatch.setattr(json_records, "MAX_RECORD_LENGTH", MEBIBYTE)
    with pytest.raises(InputError, match="line 1: one JSON record exceeds the size limit of 1 MiB"):
        read_rows(prefix + "x" * 4 * MEBIBYTE)


def test_array_over_length_limit_is_read_item_by_item(read_rows, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_LENGTH", MEBIBYTE)
    record_json = '{"finish_reason": "stop", "note": "%s"}' % ("x" * 10_000)
    assert len(read_rows(f"[{','.join([record_json] * 300)}]")) == 300


@pytest.mark.parametrize("line", ["x" * 99 + "\n", '",' + "ab," * 30 + '"\n'], ids=["one cell", "many cells"])
def test_multiline_csv_record_over_limit_raises_input_error(read_rows, monkeypatch, line):
    monkeypatch.setattr(csv_records, "MAX_RECORD_LENGTH", 2 * MEBIBYTE)
    with pytest.raises(InputError, match="line 2: CSV record size exceeds the limit of 2 MiB"):
        read_rows('finish_reason,note\nstop,"' + line * 30_000)


def test_memory_error_below_limits_raises_input_error(read_rows, monkeypatch):
    def raise_memory_error(_line):
        raise MemoryError

    monkeypatch.setattr(json_reader, "_decode_value", raise_memory_error)
    with pytest.raises(InputError, match="does not fit in memory"):
        read_rows({"finish_reason": "stop"})
