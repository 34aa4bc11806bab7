"""Convert a Kvist manifest to a samebits manifest that has only what the record states or implies."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from samebits._pinned.fetch.inputs import Input
from samebits._verify.importers.kvist.gates import iter_measurements
from samebits._verify.importers.kvist.geometry import STUDENT, Geometry, infer_geometries
from samebits._verify.importers.kvist.quants import UNQUANTIZED_TYPES, QuantSpec
from samebits._verify.importers.kvist.schema import Gguf, KvistManifest
from samebits._verify.records.file_record import FileRecord, Outline
from samebits._verify.records.manifest import FORMAT, GateRecord, Manifest, StepRecord

_GGUF_KEY_BY_WIDTH = {
    "layers": "block_count",
    "hidden": "embedding_length",
    "ffn": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
}


def import_manifest(record: KvistManifest) -> Manifest:
    """Return the samebits manifest for `record`."""
    artifact_files = record.artifact_files
    quants = {name: QuantSpec.from_listing(name, gguf) for name, gguf in artifact_files.gguf.items()}
    source = next((name for name, quant in quants.items() if quant.requested in UNQUANTIZED_TYPES), None)
    files = {name: FileRecord(sha256=sha256) for name, sha256 in artifact_files.safetensors.items()}
    for name, gguf in artifact_files.gguf.items():
        if gguf.sha256 is None:
            raise ValueError(f"artifact_files.gguf.{name}.sha256: Field required")
        files[name] = FileRecord(
            size=gguf.bytes, sha256=gguf.sha256, outline=_build_outline(record, quants[name], gguf)
        )
        if gguf.imatrix and gguf.imatrix.file and gguf.imatrix.imatrix_sha256:
            files[gguf.imatrix.file] = FileRecord(sha256=gguf.imatrix.imatrix_sha256)
    inputs = {}
    # A parent that is not fully pinned cannot be fetched, so it is not recorded as an input.
    with suppress(ValidationError):
        parent = record.parent
        inputs["parent"] = Input(hub=parent.repo, revision=parent.revision, files=parent.files_sha256)
    return Manifest(
        format=FORMAT,
        name=record.artifact,
        samebits="",
        imported_from="kvist",
        inputs=inputs,
        steps=_build_training_steps(record, "parent" in inputs)
        | _build_gguf_steps(artifact_files.gguf, quants, source),
        gates=_build_gate_records(record, source),
        files=files,
    )


def _build_gate_records(record: KvistManifest, source: str | None) -> dict[str, GateRecord]:
    """Return a gate record for each measurement that has a verdict. `source` is the unquantized GGUF."""
    gates = {}
    for measurement in iter_measurements(record):
        if measurement.name in gates:
            raise ValueError(f"{measurement.path}: duplicate gate name {measurement.name!r}")
        if measurement.verdict:
            gates[measurement.name] = GateRecord(
                file=measurement.file,
                reference=measurement.file and source,
                rule=measurement.rule,
                metrics=measurement.metrics,
                samples=measurement.samples,
                verdict=measurement.verdict,
            )
    return gates


def _build_outline(record: KvistManifest, quant: QuantSpec, gguf: Gguf) -> Outline:
    fields = {f"{{arch}}.{_GGUF_KEY_BY_WIDTH[name]}": width for name, width in _get_student_widths(record).items()}
    counts, fractions = gguf.types, gguf.share_by_type
    if student := _get_muse_student(record):
        fields |= {f"{{arch}}.attention.{part}_length": student.head_size for part in ("key", "value")}
        if prediction := quant.predict_sizes(student):
            counts = counts or dict(prediction.counts.most_common())
            fractions = fractions or {name: round(value, 6) for name, value in prediction.compute_fractions().items()}
    block_order = True if "blk.0" in record.artifact_files.layout else None
    return Outline(block_order=block_order, type_counts=counts, type_shares=fractions, fields=fields)


def _get_student_widths(record: KvistManifest) -> dict[str, int]:
    return {name: pair[STUDENT] for name in _GGUF_KEY_BY_WIDTH if (pair := getattr(record.pruning.widths, name))}


def _get_muse_student(record: KvistManifest) -> Geometry | None:
    """Return the student's geometry if all parameter counts match the Muse architecture, else None."""
    models, recorded = infer_geometries(record.pruning), record.pruning.parameters
    is_muse = all(
        part in recorded and recorded[part][side] == count
        for side, model in enumerate(models)
        for part, count in model.count_parameters().items()
    )
    return models[STUDENT] if models and is_muse else None


def _build_step(kind: str, inputs: dict[str, str], parameters: dict[str, Any], **fields: Any) -> StepRecord:
    parameters = {key: value for key, value in parameters.items() if value is not None}
    return StepRecord(kind=kind, inputs=inputs, parameters=parameters, hermetic=False, **{"outputs": {}, **fields})


def _build_training_steps(record: KvistManifest, has_parent: bool) -> dict[str, StepRecord]:
    general, envelope, weights = record.general_kd, record.envelope, record.artifact_files.safetensors

    return {
        "pruning": _build_step("prune", {"model": "parent"} if has_parent else {}, _get_student_widths(record)),
        "general_kd": _build_step("distill", {"model": "pruning"}, {"steps": general.steps}, seed=general.seed),
        "envelope": _build_step(
            "envelope",
            {"model": "general_kd"},
            {"steps": envelope.steps_run},
            seed=envelope.seed,
            outputs=weights,
            published={name: name for name in weights},
        ),
    }


def _build_gguf_steps(
    files: dict[str, Gguf], quants: dict[str, QuantSpec], source: str | None
) -> dict[str, StepRecord]:
    labels = [quant.label for quant in quants.values()]
    step_names = {
        name: quant.label.lower() if quant.label and labels.count(quant.label) == 1 else name.replace("/", "-")
        for name, quant in quants.items()
    }
    steps = {}
    for name, gguf in files.items():
        quant = quants[name]
        inputs = {"model": step_names[source] if source and name != source else "envelope"}
        if imatrix := gguf.imatrix:
            inputs["imatrix"] = f"imatrix-{step_names[name]}"
            model_name = next(filter(imatrix.model.startswith, files), None)
            outputs = {"imatrix.gguf": imatrix.imatrix_sha256} if imatrix.imatrix_sha256 else {}
            steps[inputs["imatrix"]] = _build_step(
                "imatrix",
                {"model": step_names[model_name]} if model_name else {},
                {"chunks": imatrix.chunks, "context": imatrix.ctx},
                platform="not stated",
                outputs=outputs,
                published=dict.fromkeys(outputs, imatrix.file) if imatrix.file else {},
            )
        tensor_types = [{"names": roles, "type": type_name} for roles, type_name in quant.overrides]
        steps[step_names[name]] = _build_step(
            "convert" if name == source else "quantize",
            inputs,
            {"type": quant.requested or None, "tensor_types": tensor_types or None},
            outputs={"model.gguf": gguf.sha256},
            published={"model.gguf": name},
            facts={"type": quant.label} if quant.label else {},
        )
    return steps
