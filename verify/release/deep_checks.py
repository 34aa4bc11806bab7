"""`verify --deep` and `verify --sample`: derives a release's quants and re-measures its gates."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.runtime.process import run_command
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements, require_reader_sandbox
from samebits._verify.core.checks import Check, check_equal, create_check, create_note, create_unchecked
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.core.sandbox_note import build_sandbox_note
from samebits._verify.core.text import format_name_list
from samebits._verify.files.comparison import ABSENT
from samebits._verify.files.input_resolver import InputResolver
from samebits._verify.files.scanner import scan_header
from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.formats.header import Tensor
from samebits._verify.formats.reader import get_file_format
from samebits._verify.formats.split import GgufModel, group_model_shards, open_model_in_directory
from samebits._verify.gates.checks import remeasure_gates
from samebits._verify.gates.evidence import GateMeasurer
from samebits._verify.quantization.derivation import build_underived_check, check_derivation, load_imatrix
from samebits._verify.quantization.file_types import format_tensor_type_file, resolve_tensor_types
from samebits._verify.quantization.sampling import RowSample
from samebits._verify.quantization.tensor_pairs import Imatrix
from samebits._verify.quantization.type_checks import QuantizeParameters, check_type_label
from samebits._verify.records.manifest import Manifest, StepRecord
from samebits._verify.storage.locations import get_local_path

_QUANTIZE_PROGRAM = "llama-quantize"
_DRY_RUN_LINE = re.compile(r"\[ *\d+/ *\d+\] (\S+) +- \[[\d ,]+\], type = +(\w+), size = [^(]*(?:\((\w+)\))?")


def run_deep_checks(
    resolver: InputResolver, toolchain: Toolchain, jobs: int, sample: int | None = None, seed: int | None = None
) -> list[Check]:
    """Derive each quant and re-measure each gate. With `sample`, compare that many rows and skip the gates."""
    manifest = resolver.manifest
    row_sample = RowSample.create(sample, seed) if sample else None
    # Report a missing sandbox before llama.cpp is built.
    sandbox = require_reader_sandbox() if sample is None else None
    steps_by_file = {
        name: step for step in manifest.steps.values() if step.kind == "quantize" for name in step.published.values()
    }
    checks: list[Check] = []
    models = group_model_shards(steps_by_file)
    for shards in models:
        checks += _check_quant(shards, steps_by_file[shards[0]], resolver, toolchain, row_sample, jobs)
    derived_names = {name for shards in models for name in shards}
    for name in manifest.files:
        if name not in derived_names and _is_quantized(name, resolver):
            reason = "the manifest names no source GGUF for it; pass one to `samebits derives --from`"
            checks.append(build_underived_check(name, reason))
    if sandbox:
        with toolchain.cache.create_scratch_directory() as scratch:
            checks += remeasure_gates(GateMeasurer(resolver, toolchain, jobs, scratch))
        checks.append(build_sandbox_note("deep", sandbox))
    if all(check.status == "note" for check in checks):
        reason = "the manifest lists no quant to derive" + " and no gate to measure" * (sample is None)
        checks.append(build_underived_check(manifest.name, reason))
    if recorded_pin := _get_other_pin(manifest, toolchain):
        pins = recorded_pin, toolchain.llama_cpp
        checks.append(create_check("note", QuantizationCode.PIN, "toolchain", "llama_cpp", *pins, "deep"))
    if sample and manifest.gates:
        message = "not re-measured; use --deep without --sample"
        checks.append(create_note(QuantizationCode.GATES_SKIPPED, manifest.name, "gates", message, "deep"))
    return checks


def _check_quant(
    shards: list[str],
    step: StepRecord,
    resolver: InputResolver,
    toolchain: Toolchain,
    sample: RowSample | None,
    jobs: int,
) -> Iterator[Check]:
    """Derive one quant. An unreadable file is `unchecked` here, since its digest check reports the mismatch."""
    name = shards[0]
    try:
        if resolver.is_own_ancestor(step) and _is_quantized(name, resolver):
            raise Unavailable("the manifest's steps make it its own source")
        imatrix = None
        if reference := step.inputs.get("imatrix"):
            try:
                imatrix = load_imatrix(resolver.open_imatrix(reference))
            except Unavailable as error:
                yield create_unchecked(QuantizationCode.IMATRIX, name, "imatrix", "available", str(error), "deep")
        with (
            open_model_in_directory(resolver.directory, name) as quant,
            resolver.open_model(step.inputs.get("model", "")) as source,
        ):
            if len(quant.shards) < len(shards):
                raise Unavailable(f"its header does not declare {shards[-1]} as a shard of the same model")
            checks = check_derivation(name, quant, source, imatrix, toolchain, sample, jobs)
            if not resolver.manifest.is_built:
                yield from checks
                return
            # A `quantize` step cannot exclude a tensor from its imatrix.
            for check in checks:
                yield replace(check, status="mismatch") if check.code is QuantizationCode.IMATRIX_EXCLUSION else check
            tensors = [stored.tensor for stored in quant.tensors.values()]
            yield from check_type_label(name, step, quant.header.get_value("general.file_type"), tensors, "deep")
            if sample is None and (imatrix or not reference):
                with convert_validation_errors(f"the parameters of {name}"):
                    parameters = QuantizeParameters.model_validate(step.parameters)
                selected_types = _select_tensor_types(parameters, source, imatrix, toolchain)
                check = _check_tensor_types(name, parameters.type, tensors, selected_types)
                if check.status == "mismatch" and _get_other_pin(resolver.manifest, toolchain):
                    actual = f"with llama.cpp {toolchain.llama_cpp}: {check.actual}"
                    check = replace(check, status="unchecked", actual=actual)
                yield check
    except SamebitsError as error:
        yield build_underived_check(name, str(error))


def _select_tensor_types(
    parameters: QuantizeParameters, source: GgufModel, imatrix: Imatrix | None, toolchain: Toolchain
) -> dict[str, str]:
    """Return the type that `llama-quantize --dry-run` selects for each tensor of `source`."""
    source_path, *_ = [get_local_path(shard.source.name) for shard in source.shards]
    options: list[str | Path] = ["--imatrix", get_local_path(imatrix.name)] if imatrix else []
    tools = toolchain.provide(ToolRequirements(programs=(_QUANTIZE_PROGRAM,)))
    lines: list[str] = []
    with toolchain.cache.create_scratch_directory() as scratch:
        source_tensors = [stored.tensor for stored in source.tensors.values()]
        if explicit_types := resolve_tensor_types(parameters.tensor_types, source_tensors):
            type_file = scratch / "tensor-types.txt"
            type_file.write_text(format_tensor_type_file(explicit_types), encoding="utf-8")
            options += ["--tensor-type-file", type_file]
        command = tools.build_command(_QUANTIZE_PROGRAM, "--dry-run", *options, source_path, parameters.type)
        run_command(command, environment=tools.variables, on_line=lines.append)
    return {match[1]: (match[3] or match[2]).upper() for match in map(_DRY_RUN_LINE.match, lines) if match}


def _check_tensor_types(name: str, file_type: str, tensors: list[Tensor], selected_types: dict[str, str]) -> Check:
    differences = [
        f"{tensor.name} is {tensor.type}, not {selected_types.get(tensor.name, ABSENT)}"
        for tensor in tensors
        if tensor.type != selected_types.get(tensor.name)
    ]
    expected = f"as llama-quantize selects them for {file_type}"
    actual = format_name_list(differences) or expected
    return check_equal(QuantizationCode.TENSOR_TYPES, name, "types of its tensors", expected, actual, "deep")


def _get_other_pin(manifest: Manifest, toolchain: Toolchain) -> str | None:
    """Return the manifest's llama.cpp pin if it differs from the one in use."""
    recorded_pin = manifest.toolchain.llama_cpp if manifest.toolchain else None
    return None if recorded_pin == toolchain.llama_cpp else recorded_pin


def _is_quantized(name: str, resolver: InputResolver) -> bool:
    """Return whether the file has a quantized tensor.

    If the manifest lists no types, the file's header is read, so that omitting them hides nothing.
    """
    contents = record.contents if (record := resolver.manifest.files.get(name)) else None
    if contents is None and get_file_format(name) == "gguf":
        # A missing or unreachable file is already reported as unchecked.
        with suppress(SamebitsError), resolver.open_file(name) as source:
            contents = scan_header(source, None).contents
    shares = contents.types if contents and contents.format == "gguf" else []
    return any(share.type not in BY_NAME or BY_NAME[share.type].block_weights > 1 for share in shares)
