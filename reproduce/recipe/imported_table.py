"""A recipe's `[imported]` table."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from samebits._pinned.common.validation import Digest, StrictModel, suggest_choice
from samebits._verify.records.manifest import get_reference_origin

UNRECORDED = "0" * 64
"""The placeholder for a digest that the record omits. It is replaced before the recipe is built."""


class ParentModel(StrictModel):
    """The dimensions of a Muse model, which `--plan` needs before anything is downloaded."""

    input: str
    """The input that is the model."""
    hidden_size: Annotated[PositiveInt, Field(serialization_alias="hidden")]
    """The width of the residual stream."""
    intermediate_size: Annotated[PositiveInt, Field(serialization_alias="ffn")]
    """The width of the feed-forward layers."""
    num_attention_heads: Annotated[PositiveInt, Field(serialization_alias="heads")]
    """The number of attention heads."""
    num_key_value_heads: Annotated[PositiveInt, Field(serialization_alias="kv_heads")]
    """The number of key and value heads."""
    num_hidden_layers: Annotated[PositiveInt, Field(serialization_alias="layers")]
    """The number of transformer blocks."""
    head_dim: Annotated[PositiveInt, Field(serialization_alias="head_size")]
    """The dimension of each attention head."""
    vocab_size: Annotated[PositiveInt, Field(serialization_alias="vocabulary")]
    """The number of tokens in the vocabulary."""


class ImportedTable(StrictModel):
    """Metadata of a release that was built without samebits."""

    parent: ParentModel | None = None
    """The model that the release was derived from."""
    input_bytes: dict[str, PositiveInt] = Field(default_factory=dict)
    """The size of each input, for the disk estimate of `--plan`."""
    unpublished: dict[str, str] = Field(default_factory=dict)
    """A description of each input that cannot be downloaded."""
    not_executable: dict[str, list[str]] = Field(default_factory=dict)
    """For each step, what the original build did that the step does not."""
    digests: dict[str, Digest] = Field(default_factory=dict)
    """The digests of unpublished intermediate files, by STEP/FILE."""
    counts: dict[str, dict[str, int]] = Field(default_factory=dict)
    """The counts that the record states, by input or step, for comparison with the plan's."""

    def validate_names(self, inputs: Collection[str], steps: Collection[str]) -> None:
        """Raise ValueError if the table names something that is not in `inputs` or `steps`."""
        input_names = [*self.input_bytes, *self.unpublished, *([self.parent.input] if self.parent else [])]
        step_names = [*self.not_executable, *map(get_reference_origin, self.digests)]
        for names, known_names, category in (
            (input_names, inputs, "input"),
            (step_names, steps, "step"),
            ([*self.counts], [*inputs, *steps], "input or step"),
        ):
            if unknown := [name for name in names if name not in known_names]:
                hint = suggest_choice(unknown[0], known_names)
                raise ValueError(f"imported: {unknown[0]!r} is not a known {category}; {hint}")


def insert_placeholder_digests(recipe: dict[str, Any]) -> dict[str, Any]:
    """Replace the digest "unrecorded" with UNRECORDED in place, in an imported recipe only. Return `recipe`."""
    if "imported" in recipe and isinstance(inputs := recipe.get("inputs"), dict):
        for input_table in inputs.values():
            if isinstance(input_table, dict) and isinstance(files := input_table.get("files"), dict):
                files.update({name: UNRECORDED for name, digest in files.items() if digest == "unrecorded"})
    return recipe
