import re

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._verify.quantization.file_types import FILE_TYPES


def test_file_type_numbers_match_pinned_source(toolchain):
    source = toolchain.provide(ToolRequirements(source=True)).source
    numbers = dict(re.findall(r"(?m)^ +(LLAMA_FTYPE_\w+) += (\d+)", (source / "include/llama.h").read_text()))
    options = re.findall(r'\{ "(\w+)", *(LLAMA_FTYPE_\w+)', (source / "tools/quantize/quantize.cpp").read_text())
    expected = {name: int(numbers[constant]) for name, constant in options if name != "COPY"}
    assert {name: file_type.number for name, file_type in FILE_TYPES.items()} == expected
