"""The fields of a Kvist manifest that samebits uses. Every section is optional."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from samebits._pinned.common.validation import Digest, RelativeName, build_choice_validator
from samebits._verify.formats.external_schema import ExternalModel, Integer, Real

Pair = tuple[Integer, Integer]
Width = Annotated[Integer, Field(gt=0)]
Layers = Annotated[Width, Field(le=4096)]
Verdict = Annotated[str, build_choice_validator(["PASS", "FAIL"])]
Percent = Annotated[
    Real, BeforeValidator(lambda value: value.strip().removesuffix("%") if isinstance(value, str) else value)
]
LeadingDigest = Annotated[
    Digest, BeforeValidator(lambda value: re.split(r"[\s(,;]", value.strip())[0] if isinstance(value, str) else value)
]
"""A digest that may be followed by free text."""
ARMS = ("treated", "control", "reference")


class Score(ExternalModel):
    """Fidelity metrics, under each of the format's three sets of key names."""

    mean_kld: Real | None = None
    top1: Real | None = None
    margin_q: Real | None = None
    top8: Real | None = None
    top1_pct: Percent | None = None
    margin_q_pct: Percent | None = None
    top1_agreement_pct: Percent | None = None
    top1_margin_qualified_pct: Percent | None = None
    mean_top8_overlap: Real | None = None
    positions_scored: Integer | None = None
    rule: str | None = None
    verdict: Verdict | None = None


class Scores(ExternalModel):
    """The description of an evaluator, and its scores under arbitrary keys."""

    instrument: str = ""
    positions: Integer | None = None
    __pydantic_extra__: dict[str, Score] = Field(init=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_text_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key in cls.model_fields or isinstance(value, dict)}

    @property
    def scores(self) -> dict[str, Score]:
        """The scores, by key."""
        return self.__pydantic_extra__


class Imatrix(ExternalModel):
    """How the importance matrix of a quant was computed."""

    model: str = ""
    file: RelativeName | None = None
    imatrix_sha256: LeadingDigest | None = None
    chunks: Integer | None = None
    ctx: Integer | None = None
    flags: str = ""


class Gguf(ExternalModel):
    """One listed GGUF file."""

    sha256: LeadingDigest | None = None
    bytes: Integer | None = None
    note: str = ""
    types: dict[str, Integer] = Field(default_factory=dict)
    share_by_type: dict[str, Real] = Field(default_factory=dict)
    imatrix: Imatrix | None = None
    fidelity_vs_bf16: Score | None = None


class Files(ExternalModel):
    """The `artifact_files` section."""

    safetensors: dict[RelativeName, LeadingDigest] = Field(default_factory=dict)
    gguf: dict[RelativeName, Gguf] = Field(default_factory=dict)
    layout: str = ""


class Parent(ExternalModel):
    """The model that was pruned."""

    repo: str | None = None
    revision: str | None = None
    files_sha256: dict[str, LeadingDigest] = Field(default_factory=dict)
    parameters_total: Integer | None = None
    parameters_language_model: Integer | None = None
    parameters_vision: Integer | None = None


class Widths(ExternalModel):
    """Each pair has the parent's value, then the student's."""

    hidden: tuple[Width, Width] | None = None
    ffn: tuple[Width, Width] | None = None
    heads: tuple[Width, Width] | None = None
    kv_heads: tuple[Width, Width] | None = None
    layers: tuple[Layers, Layers] | None = None


class Pruning(ExternalModel):
    """The `pruning` section. Each pair has the parent's value, then the student's."""

    calibration: str = ""
    widths: Widths = Field(default_factory=Widths)
    parameters: dict[str, Pair] = Field(default_factory=dict)
    fraction_of_language_model_kept: Real | None = None
    vision_encoder: str = ""


class Corpus(ExternalModel):
    """The size of a tokenized training corpus."""

    sequences: Integer | None = None
    seq_len: Integer | None = None
    tokens: Integer | None = None
    fraction_used: Real | None = None


class GeneralKd(ExternalModel):
    """The general knowledge distillation stage."""

    resume_chain: str = ""
    steps: Integer | None = None
    windows_per_step: Integer | None = None
    predicted_positions_per_window: Integer | None = None
    tokens: Integer | None = None
    seed: Integer | None = None
    corpus: Corpus = Field(default_factory=Corpus)


class Segment(ExternalModel):
    """One run of the post-training stage."""

    run: str | None = None
    resume: str | None = None
    steps: Pair | None = None
    general_steps: Integer | None = None
    policy_steps: Integer | None = None
    general_positions: Integer | None = None
    policy_loss_positions: Integer | None = None
    wall_seconds: Real | None = None
    general_per_policy: Integer | None = None
    trainer_sha256: LeadingDigest | None = None
    note: str = ""


class Envelope(ExternalModel):
    """The post-training stage."""

    resume: str = ""
    steps_budgeted: Integer | None = None
    steps_run: Integer | None = None
    checkpoint_released: str | None = None
    run_released: str | None = None
    segments: list[Segment] = Field(default_factory=list)
    general_steps: str = ""
    seed: Integer | None = None
    general_tokens: Integer | None = None
    policy_loss_positions: Integer | None = None
    mean_step_seconds: Real | None = None
    wall_seconds: Real | None = None
    trainer_sha256: LeadingDigest | None = None
    corpus: Corpus = Field(default_factory=Corpus)


class ArmSuccesses(ExternalModel):
    """The number of tasks that one arm solved."""

    success_n: Integer | None = None


class ClosedLoop(ExternalModel):
    """Gate E3: multi-turn tasks with tool execution."""

    task_set: str = ""
    n_tasks: Integer | None = None
    reference: ArmSuccesses | None = None
    control: ArmSuccesses | None = None
    treated: ArmSuccesses | None = None
    rule: str | None = None
    min_required_n: Integer | None = None
    verdict: Verdict | None = None


class ArmCounts(ExternalModel):
    """Each pair is a count and its denominator."""

    scored: Integer | None = None
    E1: Pair | None = None
    E2: Pair | None = None
    E5: Pair | None = None


class Turns(ExternalModel):
    """Gates E1, E2 and E5: single-turn checks of each arm."""

    reference: ArmCounts | None = None
    control: ArmCounts | None = None
    treated: ArmCounts | None = None
    rules: dict[str, str] = Field(default_factory=dict)
    verdicts: dict[str, Verdict] = Field(default_factory=dict)


class EnvelopeGate(ExternalModel):
    """The gates of the post-training stage."""

    E4_retention: Score | None = None
    E3_closed_loop: ClosedLoop | None = None
    E1_E2_E5: Turns | None = None
    outcome: str = ""


class Measured(ExternalModel):
    """The `measured` section."""

    k_gates: Scores = Field(default_factory=Scores)
    envelope_gate: EnvelopeGate = Field(default_factory=EnvelopeGate)
    gguf_fidelity_vs_own_bf16: Scores = Field(default_factory=Scores)


class KvistManifest(ExternalModel):
    """The root of a Kvist manifest."""

    artifact: str = "unnamed"
    artifact_files: Files
    parent: Parent = Field(default_factory=Parent)
    pruning: Pruning = Field(default_factory=Pruning)
    general_kd: GeneralKd = Field(default_factory=GeneralKd)
    envelope: Envelope = Field(default_factory=Envelope)
    measured: Measured = Field(default_factory=Measured)

    @model_validator(mode="before")
    @classmethod
    def _treat_null_as_absent(cls, data: Any) -> Any:
        return _drop_nulls(data)


def _drop_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _drop_nulls(value) for key, value in data.items() if value is not None}
    return list(map(_drop_nulls, data)) if isinstance(data, list) else data
