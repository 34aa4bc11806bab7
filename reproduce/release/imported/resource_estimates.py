"""Estimates each step's disk use, memory use and counts from the parent model's dimensions."""

from dataclasses import dataclass, field, replace
from typing import Any

from samebits._reproduce.engine.step import Step
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.steps._model_base import ComputeStep
from samebits._reproduce.steps._training_base import TrainingStep
from samebits._reproduce.steps.convert import ConvertStep
from samebits._reproduce.steps.corpus import CorpusStep
from samebits._reproduce.steps.distillation import TargetsStep
from samebits._reproduce.steps.export import ExportStep
from samebits._reproduce.steps.post_training import RolloutsStep, SegmentStep
from samebits._reproduce.steps.pruning import CaptureStep, PruneStep
from samebits._reproduce.steps.quantize import QuantizeStep
from samebits._reproduce.steps.score import ScoreStep
from samebits._verify.importers.kvist.geometry import Geometry
from samebits._verify.importers.kvist.quants import QuantSpec, SizePrediction
from samebits._verify.records.manifest import get_reference_origin

_FLOAT_BYTES, _HALF_BYTES = 4, 2


@dataclass(frozen=True)
class ResourceEstimate:
    """Sizes are in bytes. They are 0 if they are small or cannot be derived from the model's dimensions."""

    disk: int = 0
    memory: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    model: Geometry | None = None
    gguf: SizePrediction | None = None


def estimate_resources(recipe: Recipe) -> dict[str, ResourceEstimate]:
    """Return an estimate for each input and step of an imported recipe."""
    assert recipe.imported
    estimates = {name: ResourceEstimate(disk=recipe.imported.input_bytes.get(name, 0)) for name in recipe.inputs}
    if parent := recipe.imported.parent:
        model = Geometry(**parent.model_dump(by_alias=True, exclude={"input"}))
        estimates[parent.input] = replace(estimates[parent.input], model=model, counts=_count_parameters(model))
    for name in recipe.sort_steps():
        estimates[name] = _estimate_step(recipe.steps[name], recipe, estimates)
    return estimates


def _estimate_step(step: Step, recipe: Recipe, estimates: dict[str, ResourceEstimate]) -> ResourceEstimate:
    inputs = {role: estimates[get_reference_origin(reference)] for role, reference in step.get_references().items()}
    source = inputs.get("model", ResourceEstimate())
    match step:
        case CorpusStep():
            token_count = step.sequence_length * (step.train_sequences or 0)
            return ResourceEstimate(disk=_FLOAT_BYTES * token_count, counts={"tokens": token_count})
        case ComputeStep():
            corpus = recipe.steps.get(step.get_references().get("corpus", ""))
            length = corpus.sequence_length if isinstance(corpus, CorpusStep) else 0
            block_bytes = max((_estimate_block_bytes(item.model) for item in inputs.values() if item.model), default=0)
            if isinstance(step, TrainingStep) and source.model:
                return _estimate_training_step(step, source.model, length, block_bytes)
            return replace(_estimate_inference_step(step, corpus, length), memory=block_bytes)
        case PruneStep() if source.model:
            model = replace(
                source.model, hidden=step.hidden_size, ffn=step.intermediate_size, heads=step.num_attention_heads
            )
            counts = _count_parameters(model)
            return ResourceEstimate(
                _HALF_BYTES * counts["parameters"], _estimate_largest_tensor_bytes(source.model), counts, model
            )
        case ExportStep() if source.model:
            disk = (_FLOAT_BYTES if step.type == "F32" else _HALF_BYTES) * _count_parameters(source.model)["parameters"]
            return ResourceEstimate(disk, _estimate_largest_tensor_bytes(source.model), model=source.model)
        case ConvertStep() | QuantizeStep() if source.model:
            return _estimate_gguf_step(step, source.model)
    # Any other step is small, or runs a GGUF, which is memory-mapped in full.
    return ResourceEstimate(memory=source.disk)


def _count_parameters(model: Geometry) -> dict[str, int]:
    parts = model.count_parameters()
    return {"parameters": sum(parts.values())} | {f"parameters in {part}": count for part, count in parts.items()}


def _estimate_largest_tensor_bytes(model: Geometry) -> int:
    """Return the total size of the embedding matrix as it is read, in float32, and as it is written."""
    return (_HALF_BYTES + _FLOAT_BYTES + _HALF_BYTES) * model.count_parameters()["embedding"]


def _estimate_block_bytes(model: Geometry) -> int:
    parts = model.count_parameters()
    return _FLOAT_BYTES * (parts["blocks"] // model.layers + parts["embedding"] + parts["lm_head"])


def _estimate_inference_step(step: Step, corpus: Any, sequence_length: int) -> ResourceEstimate:
    match step:
        case CaptureStep():
            return ResourceEstimate(counts={"tokens": step.num_sequences * sequence_length})
        case TargetsStep():
            return ResourceEstimate(step.num_sequences * (sequence_length - 1) * _FLOAT_BYTES * (2 * step.top_k + 1))
        case ScoreStep() if sequence_length:
            return ResourceEstimate(counts={"positions": corpus.held_out_sequences * sequence_length})
        case RolloutsStep():
            return ResourceEstimate(counts={"rollouts": sum(state.count for state in step.states)})
    return ResourceEstimate()


def _estimate_training_step(step: Any, model: Geometry, sequence_length: int, teacher_bytes: int) -> ResourceEstimate:
    parts, step_numbers = model.count_parameters(), range(step.first_step, step.max_steps + 1)
    frozen_count = sum(parts[{"embedding": "embedding", "head": "lm_head"}[part]] for part in set(step.frozen))
    state_bytes = (_FLOAT_BYTES + 2 * _HALF_BYTES) * (sum(parts.values()) - frozen_count)
    policy_step_count = sum(map(step.is_policy_step, step_numbers)) if isinstance(step, SegmentStep) else 0
    counts = {"steps": len(step_numbers)}
    if policy_step_count:
        counts |= {"general steps": len(step_numbers) - policy_step_count, "policy steps": policy_step_count}
    counts["general positions"] = (len(step_numbers) - policy_step_count) * step.batch_size * (sequence_length - 1)
    block_inputs = _FLOAT_BYTES * model.layers * model.hidden * step.batch_size * sequence_length
    memory = state_bytes + _FLOAT_BYTES * frozen_count + block_inputs + teacher_bytes
    return ResourceEstimate(state_bytes * sum(map(step.is_checkpoint, step_numbers)), memory, counts)


def _estimate_gguf_step(step: ConvertStep | QuantizeStep, model: Geometry) -> ResourceEstimate:
    tensor_types = step.tensor_types if isinstance(step, QuantizeStep) else []
    overrides = [(override.names, override.type) for override in tensor_types]
    if not (sizes := QuantSpec("", step.type, overrides, "imatrix" in step.get_references()).predict_sizes(model)):
        return ResourceEstimate(0, _estimate_largest_tensor_bytes(model), model=model)
    counts = {f"{kind} tensors": count for kind, count in sizes.counts.most_common()}
    return ResourceEstimate(sizes.padded_bytes, _estimate_largest_tensor_bytes(model), counts, model, sizes)
