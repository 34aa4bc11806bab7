"""Invariants for arbitrary input bytes, shared by the fuzzer, the property tests and the regression tests."""

import io
import json
import struct
import xml.etree.ElementTree as ElementTree

from rich.console import Console

from samebits._verify.core.checks import Report
from samebits._verify.diff.causes import explain_difference
from samebits._verify.diff.files import compare_files
from samebits._verify.diff.report import build_changes_table
from samebits._verify.files.comparison import compare_file
from samebits._verify.files.scanner import scan_file
from samebits._verify.records.file_record import FileRecord
from samebits._verify.reports import junit, terminal
from samebits._verify.reports.json import render_json
from samebits._verify.storage.base import MemorySource
from tests.support.raw import (
    ARRAY,
    STRING,
    UINT32,
    encode_array,
    encode_field,
    encode_gguf,
    encode_safetensors,
    encode_string,
    encode_tensor_info,
)

_TENSORS = {
    "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
    "layers.0.b": {"dtype": "BF16", "shape": [8], "data_offsets": [16, 32]},
}
VALID_FILES = {
    "gguf": encode_gguf(
        [
            encode_field("general.alignment", UINT32, struct.pack("<I", 32)),
            encode_field("tokenizer.chat_template", STRING, encode_string("één\ntwo")),
            encode_field("words", ARRAY, encode_array(STRING, 17, encode_string("w") * 17)),
            encode_field("scores", ARRAY, encode_array(6, 17, struct.pack("<17f", *range(17)))),
            encode_field("nested", ARRAY, encode_array(ARRAY, 1, encode_array(7, 2, b"\0\1"))),
        ],
        [
            encode_tensor_info("blk.0.a", [32, 2], 8, 0),
            encode_tensor_info("b", [4], 0, 96),
            encode_tensor_info("new", [4], 99, 128),
        ],
        bytes(range(1, 69)) + bytes(28) + bytes(range(16)) + bytes(16) + bytes(range(32)),
    ),
    "safetensors": encode_safetensors({"__metadata__": {"format": "pt"}, **_TENSORS}, bytes(range(32))),
}


class _BoundsCheckedSource(MemorySource):
    def read(self, offset, length):
        assert offset >= 0 and length >= 0 and offset + length <= self.size, "a read outside the file"
        return super().read(offset, length)


def check_invariants(file_format, content):
    """Assert that nothing raises, a valid file's record round-trips, and diff passes only for equal bytes."""
    source, valid_source = (
        _BoundsCheckedSource(f"model.{file_format}", data) for data in (content, VALID_FILES[file_format])
    )
    scan = scan_file(source, file_format)
    if not scan.error:
        serialized = json.dumps(scan.record.model_dump(mode="json"), allow_nan=False, ensure_ascii=False)
        checks = compare_file("model", FileRecord.model_validate(json.loads(serialized.encode())), scan)
        assert Report("", checks).verdict == "ok"

    difference = compare_files("model", *((valid_source, source) if sum(content) % 2 else (source, valid_source)))
    report = Report("", difference.checks + explain_difference(difference), tables=[build_changes_table([difference])])
    assert report.verdict == ("ok" if content == VALID_FILES[file_format] else "mismatch")
    json.dumps(json.loads(render_json(report)), allow_nan=False)
    if not scan.error:
        ElementTree.fromstring(junit.render_junit(report).encode())
        terminal.draw_report(report, Console(file=(output := io.StringIO()), width=80, color_system=None))
        assert output.getvalue().replace("\n", "").isprintable()
