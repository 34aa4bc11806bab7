"""Releases with consistent digests and false claims."""

import json
import shutil

import gguf
import pytest

from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.core.codes.rebuild import RecipeCode
from samebits._verify.core.codes.verification import PlatformCode, VerifyCode
from samebits._verify.gates.platform_tolerance import WITHIN_TOLERANCE
from samebits._verify.records.fidelity import FidelityRecord
from tests.support.cli import run_samebits
from tests.support.forging import claim_other_platform, load_manifest, record_changed_file, save_manifest
from tests.support.models import compute_sha256
from tests.support.recipes import replace_in_file

BF16, Q8_0, MIX = "tiny-BF16.gguf", "tiny-Q8_0.gguf", "tiny-IQ4_NL-mix.gguf"


@pytest.fixture
def manifest(released):
    """Without the slow quant and the recipe, which a dishonest publisher can edit or omit."""
    manifest = load_manifest(released.output_directory)
    shutil.copy(released.recipe.with_name("source.gguf"), released.output_directory)
    for name in (MIX, "evidence/mix.json", "recipe.toml"):
        (released.output_directory / name).unlink()
        manifest["files"].pop(name, None)
    del manifest["gates"]["mix"], manifest["steps"]["mix"], manifest["steps"]["score-mix"]
    return manifest


@pytest.fixture
def verify(released, manifest):
    def run_verify(*options):
        save_manifest(released.output_directory, manifest)
        return run_samebits("verify", released.output_directory, "--json", *options)

    return run_verify


def forge_evidence(directory, manifest, change):
    path = directory / "evidence/q8_0.json"
    change(evidence := json.loads(path.read_text()))
    path.write_text(json.dumps(evidence))
    record_changed_file(directory, manifest, "evidence/q8_0.json")
    manifest["gates"]["q8_0"]["metrics"] = FidelityRecord.model_validate(evidence).compute_metrics()


def set_zero_divergence(evidence):
    for position in evidence["positions"]:
        position[1] = 0.0


def test_unmodified_release_passes_with_a_sandbox_note(verify):
    outcome = verify("--deep")
    assert (outcome.exit_code, (Q8_0, QuantizationCode.TENSOR_TYPES) in outcome.get_codes("ok")) == (0, True)
    assert ("sandbox", VerifyCode.SANDBOX) in outcome.get_codes("note")


@pytest.mark.parametrize(
    ("role", "key", "name"), [("reference", "reference_sha256", Q8_0), ("file", "model_sha256", BF16)]
)
def test_model_scored_against_itself_is_a_mismatch(released, manifest, verify, role, key, name):
    def score_against_itself(evidence):
        evidence[key] = compute_sha256(released.output_directory / name)
        set_zero_divergence(evidence)

    forge_evidence(released.output_directory, manifest, score_against_itself)
    manifest["gates"]["q8_0"][role] = name
    assert verify().get_targets() == {("gate q8_0", GateCode.STEP_INPUT, role)}


def test_evidence_with_fewer_positions_than_its_step_is_a_mismatch(released, manifest, verify):
    forge_evidence(
        released.output_directory, manifest, lambda evidence: evidence.update(positions=evidence["positions"][:128])
    )
    assert verify().get_targets() == {("gate q8_0", GateCode.STEP_PARAMETERS, "positions")}
    manifest["steps"]["reference"]["parameters"]["positions"] = 128
    shutil.copy(released.recipe, released.output_directory)
    assert ("step reference", RecipeCode.FIELD, "parameters.positions") in verify().get_targets()


def requantize_q8_0(released, manifest, toolchain, *options):
    """Replace the Q8_0 file with llama-quantize's output for `options`, and delete its gate."""
    program = toolchain.provide(ToolRequirements(programs=("llama-quantize",))).programs["llama-quantize"]
    (released.output_directory / Q8_0).unlink()
    process.run_command([program, *options, released.output_directory / BF16, released.output_directory / Q8_0, "Q8_0"])
    assert "Q4_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(released.output_directory / Q8_0).tensors}
    record_changed_file(released.output_directory, manifest, Q8_0)
    manifest["gates"].clear()


def test_one_q4_0_tensor_in_a_q8_0_is_a_mismatch(released, manifest, verify, toolchain):
    requantize_q8_0(released, manifest, toolchain, "--tensor-type", "blk.1.attn_k=q4_0")
    assert verify("--deep").get_codes() == {(Q8_0, QuantizationCode.TENSOR_TYPES)}


def test_mostly_q4_0_in_a_q8_0_is_a_mismatch_at_every_depth(released, manifest, verify, toolchain):
    requantize_q8_0(released, manifest, toolchain, "--tensor-type", "weight=q4_0")
    assert verify().get_codes() == {(Q8_0, QuantizationCode.TYPE_LABEL)}
    del manifest["files"][Q8_0]["contents"]
    assert verify().get_codes("unchecked") == {(Q8_0, QuantizationCode.STEP_TYPE)}
    assert verify("--sample", 10).get_codes() == {(Q8_0, QuantizationCode.TYPE_LABEL)}


def test_quant_that_is_recorded_as_a_conversion_is_a_mismatch(released, manifest, verify, toolchain):
    options = ("--tensor-type", "weight=q4_0", "--override-kv", "general.file_type=int:32")
    requantize_q8_0(released, manifest, toolchain, *options)
    manifest["steps"]["q8_0"] |= {"kind": "convert", "parameters": {"type": "BF16"}, "facts": {"type": "BF16"}}
    assert verify().get_codes() == {(Q8_0, QuantizationCode.TYPE_LABEL)}


def test_quant_built_without_its_steps_imatrix_is_a_mismatch(released, manifest, verify, toolchain):
    program = toolchain.provide(ToolRequirements(programs=("llama-quantize",))).programs["llama-quantize"]
    (released.output_directory / Q8_0).unlink()
    process.run_command([program, released.output_directory / BF16, released.output_directory / Q8_0, "Q5_0"])
    record_changed_file(released.output_directory, manifest, Q8_0)
    step = manifest["steps"]["q8_0"]
    step["parameters"]["type"] = step["facts"]["type"] = "Q5_0"
    manifest["gates"].clear()
    assert verify("--deep").exit_code == 0
    step["inputs"]["imatrix"] = "imatrix"
    manifest["steps"]["imatrix"]["inputs"]["model"] = "bf16"
    assert (Q8_0, QuantizationCode.IMATRIX_EXCLUSION) in verify("--deep").get_codes()


def delete_platform(manifest):
    del manifest["steps"]["score-q8_0"]["platform"]


def corrupt_platform(manifest):
    manifest["steps"]["score-q8_0"]["platform"] += " elsewhere"


def edit_one_platform(manifest):
    step = manifest["steps"]["score-q8_0"]
    step["platform"] = step["platform"].replace("-linux", "-darwin")


def edit_every_build_digest(manifest):
    for step in manifest["steps"].values():
        if "platform" in step:
            step |= {"platform": step["platform"][:-12] + "0" * 12, "key": "0" * 64}


def edit_every_c_library(manifest):
    for step in manifest["steps"].values():
        if "platform" in step:
            step |= {"platform": step["platform"].replace("glibc-", "glibc-9"), "key": "0" * 64}


@pytest.mark.parametrize(
    ("edit_platform", "deep_code", "reproduce_code"),
    [
        (delete_platform, 1, 1),
        (corrupt_platform, 1, 1),
        (edit_one_platform, 3, 1),
        (edit_every_build_digest, 3, 3),
        (edit_every_c_library, 3, 3),
        (claim_other_platform, 0, 0),
    ],
)
def test_altered_evidence_gets_a_tolerance_only_on_another_platform(
    released, manifest, edit_platform, deep_code, reproduce_code
):
    recipe_directory, full_manifest = released.recipe.parent, load_manifest(released.recipe.parent)
    for directory, record in ((released.output_directory, manifest), (recipe_directory, full_manifest)):
        forge_evidence(directory, record, set_zero_divergence)
        edit_platform(record)
        save_manifest(directory, record)
    outcomes = [
        run_samebits("verify", released.output_directory, "--deep"),
        run_samebits("reproduce", released.recipe, "--out", released.output_directory.with_name("rebuilt")),
    ]
    assert [outcome.exit_code for outcome in outcomes] == [deep_code, reproduce_code]
    assert all((WITHIN_TOLERANCE in outcome.stdout) == (outcome.exit_code == 0) for outcome in outcomes)


def test_missing_platform_passes_if_the_evidence_is_exact(manifest, verify):
    delete_platform(manifest)
    assert verify("--deep").exit_code == 0


def test_pass_that_fails_on_another_platform_exits_3(released, manifest):
    recipe_directory, full_manifest = released.recipe.parent, load_manifest(released.recipe.parent)
    rule = "mean_kld <= 0.0000001"
    replace_in_file(released.recipe, manifest["gates"]["q8_0"]["rule"], rule)
    for directory, record in ((released.output_directory, manifest), (recipe_directory, full_manifest)):
        forge_evidence(directory, record, set_zero_divergence)
        record["gates"]["q8_0"]["rule"] = rule
        claim_other_platform(record)
        save_manifest(directory, record)
    for outcome in (
        run_samebits("verify", released.output_directory, "--deep", "--json"),
        run_samebits("reproduce", released.recipe, "--out", released.output_directory.with_name("rebuilt"), "--json"),
    ):
        assert (outcome.exit_code, outcome.get_codes("unchecked")) == (3, {("gate q8_0", PlatformCode.VERDICT)})


def test_pass_that_depends_on_another_gates_altered_metric_exits_3(released, manifest, verify):
    gates, evidence_path = manifest["gates"], released.output_directory / "evidence/honest.json"
    shutil.copy(released.output_directory / "evidence/q8_0.json", evidence_path)
    step = json.loads(json.dumps(manifest["steps"]["score-q8_0"]))
    manifest["steps"]["honest"] = step | {"published": {"evidence.json": "evidence/honest.json"}}
    record_changed_file(released.output_directory, manifest, "evidence/honest.json")
    gates["honest"] = gates["q8_0"] | {"step": "honest", "evidence": "evidence/honest.json", "rule": "mean_kld < q8_0"}
    forge_evidence(released.output_directory, manifest, lambda evidence: evidence["positions"][0].__setitem__(1, 0.5))
    claim_other_platform(manifest)
    assert verify("--deep").get_codes("unchecked") == {("gate honest", PlatformCode.VERDICT)}


@pytest.mark.parametrize(
    ("edit_lines", "entry"),
    [
        (lambda lines: [line for line in lines if Q8_0 not in line], Q8_0),
        (lambda lines: ["0" * 64 + line[64:] if Q8_0 in line else line for line in lines], Q8_0),
        (lambda lines: ["0" * 64 + line[64:] if "manifest" in line else line for line in lines], "manifest.json"),
        (lambda lines: [*lines, "0" * 64 + "  dropped.gguf"], "dropped.gguf"),
        (lambda lines: [*lines, "not a checksum"], None),
    ],
    ids=["missing", "stale file", "stale manifest", "dropped file", "malformed"],
)
def test_stale_checksum_list_is_a_mismatch(released, edit_lines, entry):
    path = released.output_directory / "SHA256SUMS"
    path.write_text("\n".join(edit_lines(path.read_text().splitlines())))
    code = VerifyCode.CHECKSUM_ENTRY if entry else VerifyCode.CHECKSUM_LIST
    assert run_samebits("verify", released.output_directory, "--json").get_targets() == {("SHA256SUMS", code, entry)}


def test_line_endings_of_a_checkout_do_not_make_the_checksum_list_stale(released):
    for path in (released.output_directory / name for name in ("SHA256SUMS", "manifest.json", "recipe.toml")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_samebits("verify", released.output_directory).exit_code == 0
