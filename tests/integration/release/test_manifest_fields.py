"""Every field of a manifest is checked at the depth that docs/reference/manifest.md gives, or is exempt there."""

import re
import shutil

import pytest

import samebits
from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from samebits._verify.records.manifest import Manifest
from tests.support.cli import run_samebits
from tests.support.forging import load_manifest, save_manifest
from tests.support.manifest_mutations import find_undetected_mutations, generate_mutations, read_documented_depths
from tests.support.models import flip_bit
from tests.support.recipes import replace_in_file


def run_rebuild(released, *options):
    return run_samebits("reproduce", released.recipe, "--out", released.output_directory.with_name("rebuilt"), *options)


def test_every_field_mutation_is_detected(released):
    def run_command(command, manifest):
        save_manifest(released.output_directory if command == "verify" else released.recipe.parent, manifest)
        return (
            run_samebits("verify", released.output_directory) if command == "verify" else run_rebuild(released)
        ).exit_code

    undetected, tested_fields = find_undetected_mutations(released.manifest.read_bytes(), run_command)
    assert undetected == []
    # Only a bakeoff step has timings.
    assert read_documented_depths().keys() - tested_fields == {"steps.*.facts.timings"}


def test_mutations_cover_schema(released_once):
    schema = Manifest.model_json_schema()
    properties = {name for model in (schema, *schema["$defs"].values()) for name in model["properties"]}
    contents = (released_once.manifest.read_bytes(), (BUNDLED_RELEASES / "smollm2/manifest.json").read_bytes())
    reached = {
        part for content in contents for mutation in generate_mutations(content) for part in mutation.field.split(".")
    }
    # These belong to `outline` and `plugin`, which neither manifest has. Each is added as a whole.
    assert properties - reached == {"type_counts", "type_shares", "distribution"}


def test_mutated_hub_or_pypi_input_is_detected(tmp_path):
    directory = shutil.copytree(BUNDLED_RELEASES / "smollm2", tmp_path / "smollm2")
    assert not run_samebits("verify", directory, "--json").get_codes()
    mutations = generate_mutations((directory / "manifest.json").read_bytes())
    exit_codes = {}
    for mutation in (mutation for mutation in mutations if re.match(r"inputs\.(?!\*\.public)", mutation.field)):
        save_manifest(directory, mutation.manifest)
        exit_codes[mutation.field] = run_samebits("verify", directory).exit_code
    assert set(exit_codes.values()) <= {1, 2}
    assert [exit_codes[f"inputs.*.{name}"] for name in ("hub", "revision", "pypi.package")] == [1, 1, 1]


def test_false_fact_with_false_key_is_unchecked(released):
    manifest = load_manifest(released.recipe.parent)
    manifest["steps"]["text"] |= {"key": "0" * 64, "facts": {"documents": 1_000_000}}
    save_manifest(released.recipe.parent, manifest)
    outcome = run_rebuild(released, "--json")
    assert (outcome.exit_code, outcome.get_targets("unchecked")) == (
        3,
        {("step text", "rebuild.step_fact", "documents")},
    )


@pytest.mark.parametrize(("version", "exit_code"), [(samebits.__version__, 1), ("0.0.1", 3)])
def test_false_fact_with_equal_key_is_mismatch_only_for_equal_version(released, version, exit_code):
    manifest = load_manifest(released.recipe.parent) | {"samebits": version}
    manifest["steps"]["text"]["facts"] = {"documents": 1_000_000}
    save_manifest(released.recipe.parent, manifest)
    assert run_rebuild(released).exit_code == exit_code


def test_false_platform_of_unpublished_step_is_unchecked(released):
    step = (manifest := load_manifest(released.recipe.parent))["steps"]["reference"]
    step |= {"key": "0" * 64, "platform": step["platform"].replace("-linux", "-darwin")}
    step["outputs"]["logits.f32"] = "0" * 64
    save_manifest(released.recipe.parent, manifest)
    assert run_rebuild(released, "--json").get_codes("unchecked") == {("step reference", "platform.tolerance")}


def test_release_updates_checksums_beside_recipe(released):
    assert run_samebits("release", released.recipe, "--replace", "--out", released.recipe.parent).exit_code == 0
    replace_in_file(released.recipe, "mean_kld <= 0.001", "mean_kld <= 0.002")
    assert run_samebits("release", released.recipe, "--replace", "--out", released.output_directory).exit_code == 0
    assert run_rebuild(released).exit_code == 0


@pytest.mark.parametrize("name", ["evidence/imatrix.gguf", "evidence/q8_0.json"])
def test_a_corrupt_file_beside_the_manifest_is_a_mismatch(released, name):
    flip_bit(released.recipe.parent / name, 500)
    assert run_rebuild(released, "--json").get_codes() == {(name, "rebuild.published_copy")}


def test_corrupt_file_in_files_directory_is_mismatch(released):
    flip_bit(released.output_directory / "tiny-Q8_0.gguf", 500_000)
    assert run_rebuild(released, "--files", released.output_directory, "--json").get_codes() == {
        ("tiny-Q8_0.gguf", "rebuild.published_copy")
    }


def test_partial_rebuild_is_not_labeled_verified(released):
    outcome = run_rebuild(released, "--from", "mix", "--files", released.output_directory)
    assert (outcome.exit_code, "verified" in outcome.stdout.splitlines()[-1]) == (0, False)
    assert "verified" in run_rebuild(released).stdout.splitlines()[-1]


def test_required_gate_recorded_as_optional_is_mismatch(released):
    replace_in_file(
        released.output_directory / "recipe.toml",
        'rule = "mean_kld <= 0.001"',
        'rule = "mean_kld <= 0.001"\nrequired = true',
    )
    assert run_samebits("verify", released.output_directory, "--json").get_targets() == {
        ("gate mix", "recipe.field", "required")
    }


@pytest.mark.parametrize("command", ["verify", "reproduce"])
def test_report_lists_unchecked_fields(released, command):
    outcome = (
        run_samebits("verify", released.output_directory, "--json")
        if command == "verify"
        else run_rebuild(released, "--json")
    )
    assert ("tiny", "verify.unchecked_fields") in outcome.get_codes("note")
