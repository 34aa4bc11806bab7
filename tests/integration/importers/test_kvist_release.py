"""A release in Kvist's format works with the same commands as a samebits release."""

import json
import shutil

import gguf
import pytest

from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.importers.kvist.geometry import Geometry
from samebits._verify.importers.kvist.quants import QuantSpec
from samebits._verify.importers.kvist.schema import Gguf
from tests.support import kvist
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.kvist import BF16, IQ4_NL_MIX, Q5_0_MIX, Q8_0
from tests.support.models import compute_sha256, flip_bit
from tests.support.records import set_path

GGUF = "artifact_files.gguf"


@pytest.fixture(scope="module")
def original_manifest(tmp_path_factory, toolchain):
    return kvist.write_kvist_release(tmp_path_factory.mktemp("twig"), toolchain)


@pytest.fixture
def manifest(original_manifest, tmp_path):
    return shutil.copytree(original_manifest.parent, tmp_path / "twig") / original_manifest.name


def edit_manifest(manifest, dotted_path, value):
    manifest.write_text(json.dumps(set_path(json.loads(manifest.read_text()), dotted_path, value)))


def test_verifies_all_files(manifest):
    outcome = run_samebits("verify", manifest, "--json")
    assert outcome.exit_code == 0
    expected = [(code, None) for code in (FileCode.SHA256, FileCode.SIZE, FileCode.BLOCK_ORDER)]
    expected += [(FileCode.TYPE_COUNT, "F32"), (FileCode.TYPE_SHARE, "F32")]
    expected += [(FileCode.KEY, f"muse-glimmer.{key}") for key in ("block_count", "attention.key_length")]
    for name in (BF16, Q8_0, Q5_0_MIX, IQ4_NL_MIX):
        assert {(name, code, target) for code, target in expected} <= outcome.get_targets("ok")
    assert {("model-00000.safetensors", FileCode.SHA256), ("gate E5", GateCode.VERDICT)} <= outcome.get_codes("ok")


def test_deep_derives_quants(manifest):
    outcome = run_samebits("verify", manifest, "--deep", "--json")
    derived = {
        check["subject"]
        for check in outcome.get_checks("ok")
        if check["depth"] == "deep" and check["target"] == "blk.0.ffn_down.weight"
    }
    assert (outcome.exit_code, derived) == (3, {Q8_0, Q5_0_MIX, IQ4_NL_MIX})
    # The record has no evidence from which a gate could be measured again.
    assert {code for _, code in outcome.get_codes("unchecked")} == {GateCode.REMEASUREMENT}


def test_deep_detects_modified_tensor_with_matching_digest(manifest):
    path = manifest.with_name(Q5_0_MIX)
    tensor = next(candidate for candidate in gguf.GGUFReader(path).tensors if candidate.name == "blk.3.ffn_up.weight")
    flip_bit(path, tensor.data_offset + 10)
    edit_manifest(manifest, f"{GGUF}.{Q5_0_MIX}.sha256", compute_sha256(path))
    assert run_samebits("verify", manifest).exit_code == 0
    mismatches = run_samebits("verify", manifest, "--deep", "--json").get_targets()
    assert {(subject, target) for subject, _, target in mismatches} == {(Q5_0_MIX, tensor.name)}


def test_verifies_files_on_hub(manifest, tmp_path):
    manifest_copy = shutil.copy(manifest, tmp_path)
    with serve_loopback_hub(tmp_path / "hf") as hub:
        assert (
            run_samebits("verify", manifest_copy, "--files", hub.publish("acme/twig", manifest.parent)).exit_code == 0
        )


def test_missing_files_are_unchecked(manifest, tmp_path):
    outcome = run_samebits("verify", shutil.copy(manifest, tmp_path), "--json")
    absent = {subject for subject, _ in outcome.get_codes("unchecked")}
    assert (outcome.exit_code, absent) == (3, {BF16, Q8_0, Q5_0_MIX, IQ4_NL_MIX, "model-00000.safetensors"})


def test_detects_modified_file(manifest):
    flip_bit(manifest.with_name(Q8_0), 500_000)
    assert run_samebits("verify", manifest, "--json").get_codes() == {(Q8_0, FileCode.SHA256)}


@pytest.mark.parametrize(
    ("dotted_path", "value", "code", "target"),
    [
        (f"{GGUF}.{IQ4_NL_MIX}.bytes", 1, FileCode.SIZE, None),
        (f"{GGUF}.{IQ4_NL_MIX}.types.IQ3_S", 15, FileCode.TYPE_COUNT, "IQ3_S"),
        (
            f"{GGUF}.{IQ4_NL_MIX}.share_by_type.IQ3_S",
            lambda share: round(share + 0.0002, 4),
            FileCode.TYPE_SHARE,
            "IQ3_S",
        ),
        ("pruning.widths.ffn.1", 512, FileCode.KEY, "muse-glimmer.feed_forward_length"),
        ("pruning.widths.heads.1", 4, FileCode.KEY, "muse-glimmer.attention.head_count"),
    ],
)
def test_detects_wrong_recorded_property(manifest, dotted_path, value, code, target):
    edit_manifest(manifest, dotted_path, value)
    assert (IQ4_NL_MIX, code, target) in run_samebits("verify", manifest, "--json").get_targets()


def test_detects_wrong_types_and_order_with_matching_digest(manifest, toolchain):
    kvist.run_llama_program(toolchain, manifest.parent, "llama-quantize", BF16, Q8_0, "Q4_0", 1)
    path = manifest.with_name(Q8_0)
    edit_manifest(manifest, f"{GGUF}.{Q8_0}", {"sha256": compute_sha256(path), "bytes": path.stat().st_size})
    assert run_samebits("verify", manifest, "--json").get_targets() >= {
        (Q8_0, FileCode.BLOCK_ORDER, None),
        (Q8_0, FileCode.TYPE_COUNT, "Q8_0"),
    }


def test_supports_diff_and_html_report(manifest, original_manifest, tmp_path):
    assert run_samebits("verify", manifest, "--html", tmp_path / "page.html").exit_code == 0
    assert IQ4_NL_MIX in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert run_samebits("diff", original_manifest, manifest).exit_code == 0
    edit_manifest(manifest, f"{GGUF}.{Q8_0}.sha256", "0" * 64)
    outcome = run_samebits("diff", original_manifest, manifest)
    assert (outcome.exit_code, Q8_0 in outcome.stdout) == (1, True)


def test_rejects_truncation_and_path_traversal(manifest):
    text = manifest.read_text()
    for invalid_text, expected_name in ((text[:400], "artifact_files"), (text.replace(f'"{BF16}"', '"../x"'), "../x")):
        manifest.write_text(invalid_text)
        outcome = run_samebits("verify", manifest)
        assert (outcome.exit_code, expected_name in outcome.stderr) == (2, True)


@pytest.mark.parametrize("hidden", [96, 256])
@pytest.mark.parametrize(
    "type_name", ["Q8_0", "Q6_K", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "F16"]
)
def test_predicted_types_match_llama_quantize(tmp_path, toolchain, type_name, hidden):
    kvist.write_muse(tmp_path / BF16, hidden)
    kvist.run_llama_program(toolchain, tmp_path, "llama-quantize", BF16, "out.gguf", type_name, 1)
    widths = (kvist.FFN, kvist.HEADS, kvist.KV_HEADS, kvist.LAYERS, kvist.HEAD_SIZE, kvist.VOCABULARY)
    prediction = QuantSpec.from_listing(f"Twig-{type_name}.gguf", Gguf()).predict_sizes(Geometry(hidden, *widths))
    assert (prediction.counts, prediction.sizes) == kvist.count_tensor_types(tmp_path / "out.gguf")
