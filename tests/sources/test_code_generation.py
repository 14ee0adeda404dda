"""Tests that the generated code depends on the declared formats only, and not on the input."""

import io
import json
from itertools import combinations

import pytest

from otel_stopreason._sources import ReadStatus, read_file
from otel_stopreason._sources.code_generation import compile_function

OBSERVATION = {
    "traceId": "1",
    "type": "GENERATION",
    "startTime": "2027-01-05T12:00:00Z",
    "modelParameters": {"max_tokens": 64, "finishReason": "length"},
    "usageDetails": {"input": 5, "output": 64},
}
OPTIONAL_KEYS = ("metadata", "usage", "promptTokens", "unit", "traceName", "promptVersion")
RECORD_SETS = {
    "optional keys": [
        OBSERVATION | {"id": str(keys)} | dict.fromkeys(keys) for keys in combinations(OPTIONAL_KEYS, 3)
    ],
    "column counts": [
        {"finish_reason": "stop"} | {f"model{chr(0x4E00 + index)}": "m" for index in range(column_count)}
        for column_count in (1, 2, 3, 5000)
    ],
}


def count_rows(records):
    status = ReadStatus()
    status.start_source("records")
    lines = "".join(json.dumps(record) + "\n" for record in records)
    return len(list(read_file(io.BytesIO(lines.encode()), status)))


@pytest.mark.parametrize("records", RECORD_SETS.values(), ids=RECORD_SETS)
def test_new_record_shape_compiles_no_function(records):
    assert count_rows(records[:1]) == 1
    function_count = compile_function.cache_info().misses
    assert count_rows(records) == len(records)
    assert compile_function.cache_info().misses == function_count
