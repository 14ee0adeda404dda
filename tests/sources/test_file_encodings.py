"""The same generations give the same result in every layout and encoding."""

import gzip
import json
import re
import subprocess

import pytest

from otel_stopreason._sources import json_records
from tests.support.diagnose_command import DIAGNOSE_COMMAND
from tests.support.journal_samples import build_minimal_record, sample_lengths

RECORDS = [build_minimal_record("end_turn", length) for length in sample_lengths(90, exclusive_max=1000)]
RECORDS += [build_minimal_record("max_tokens", 512)] * 9 + [build_minimal_record("max_tokens", 1024)]


def format_lines(convert_record):
    return "".join(json.dumps(convert_record(record)) + "\n" for record in RECORDS)


def format_table(header, line_template):
    return header + "".join(
        line_template.format(reason=record["stop_reason"], usage=record["usage"], **record["usage"])
        for record in RECORDS
    )


JSON_LINES = format_lines(dict)
CSV_TEXT = format_table("stop_reason,output_tokens\n", "{reason},{output_tokens}\n")
FILE_LAYOUTS = {
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "one array item per line": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "concatenated indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array in an object": json.dumps({"data": RECORDS}),
    "array in an object, one item per line": '{"data": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}",
    "no separators": JSON_LINES.replace("\n", ""),
    "JSON Lines": JSON_LINES,
    "blank lines": JSON_LINES.replace("\n", "\n \n"),
    "flat": format_lines(lambda record: {"Finish Reason": record["stop_reason"], **record["usage"]}),
    "numbers as strings": re.sub(r"(\d+)", r'"\1"', JSON_LINES),
    "LangChain": format_lines(
        lambda record: {
            "response_metadata": {"stop_reason": record["stop_reason"]},
            "usage_metadata": record["usage"],
        }
    ),
    "body as JSON text": format_lines(lambda record: {"response": json.dumps(record)}),
    "output object": format_lines(lambda record: record | {"result": {"model": "Corolla", "route": "A1"}}),
    "output with choices": format_lines(
        lambda record: record | {"response": {"choices": ["a"], "usage": "x", "model": "T"}}
    ),
    "output with a stop_reason": format_lines(
        lambda record: record | {"response": {"stop_reason": "speeding", "model": "T"}}
    ),
    "reason outside the body": format_lines(
        lambda record: {
            "stop_reason": record["stop_reason"],
            "response": {"status_code": 200, "body": record},
        }
    ),
    "reason outside LangChain usage": format_lines(
        lambda record: {"stop_reason": record["stop_reason"], "response": {"usage_metadata": record["usage"]}}
    ),
    "reason outside flat usage": JSON_LINES.replace('"usage"', '"response"'),
    "CSV": CSV_TEXT,
    "TSV": CSV_TEXT.replace(",", "\t"),
    "application outcome column": format_table(
        "outcome,stop_reason,output_tokens\n", "failed,{reason},{output_tokens}\n"
    ),
    "usage repr": format_table("stop_reason,usage\n", '{reason},"{usage}"\n'),
    "nested usage repr": format_table(
        "stop_reason;usage\n",
        "{reason};Usage(output_tokens={output_tokens}, parts=[{{'output_tokens': 7}}])\n",
    ),
    "spreadsheet": format_table(
        "Export of 5 January\n\nNote;Stop Reason;Output Tokens\n",
        '"a;\nb"; {reason} ;{output_tokens:_},0\n;;\n',
    ).replace("_0", ".0"),
    "span columns": format_table(
        "attributes.gen_ai.response.finish_reasons,gen_ai.usage.output_tokens\n",
        '"[""{reason}""]",{output_tokens}\n',
    ),
}
ENCODERS = {
    "UTF-8": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "UTF-8 with BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("layout", FILE_LAYOUTS)
def test_layout_in_every_encoding_gives_same_groups(diagnose, layout):
    expected_groups = diagnose.run_json(RECORDS)["groups"]
    assert (expected_groups[0]["total"], expected_groups[0]["cut"]) == (100, 10)
    for encoding, encode in ENCODERS.items():
        report = diagnose.run_json(encode(FILE_LAYOUTS[layout]))
        assert (report["skipped"], report["ignored"], report["groups"]) == (0, {}, expected_groups), encoding


@pytest.mark.parametrize("block_size", [1, 7, 64, 1000])
def test_array_split_at_any_offset_is_read_completely(diagnose, monkeypatch, block_size):
    monkeypatch.setattr(json_records, "BLOCK_SIZE", block_size)
    records = [
        record | {"text": 'é😀 "\\ ]}' * (index % 9), "extra": [None, True, -1.5e-7]}
        for index, record in enumerate(RECORDS)
    ]
    report = diagnose.run_json(json.dumps(records, indent=1).encode())
    assert (report["total"], report["cut"], report["skipped"]) == (100, 10, 0)


@pytest.mark.slow
def test_standard_input_and_file_are_both_counted(diagnose):
    command = [*DIAGNOSE_COMMAND, "-", diagnose.save(CSV_TEXT.encode()), "--json"]
    result = subprocess.run(
        command, input=gzip.compress(JSON_LINES.encode()), capture_output=True, check=True
    )
    assert (json.loads(result.stdout)["total"], result.stderr) == (200, b"")
