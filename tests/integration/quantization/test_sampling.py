import gguf
import numpy as np
import pytest

from benchmarks.inputs import BenchmarkInputs
from samebits._pinned.fetch import retry
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.quantization import QuantizationCode
from tests.conftest import USER_CACHE_ROOT
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.quants import generate_weights, map_tensor_rows, quantize_model, run_derives, write_source

QUERY = "blk.0.attn_q.weight"
TRANSIENT_FAULTS = {"hub_429": 2, "cdn_429": 3, "drop": 5, "expire": 1}


@pytest.fixture
def pair(tmp_path):
    """A quant and its source, with 1,201 rows."""
    source = write_source(tmp_path / "source.gguf", generate_weights(rows=100))
    return quantize_model(source, tmp_path / "quant.gguf", "Q8_0"), source


def test_sample_reports_bound_and_is_not_verified(pair):
    outcome = run_derives(*pair, "--sample", 1000)
    assert outcome.exit_code == 0
    assert outcome.get_actual(QuantizationCode.SAMPLED_ROWS) == "1,000 of 1,201 rows"
    assert "0.46%" in outcome.get_actual(QuantizationCode.SAMPLE)
    tensors = {target for _, code, target in outcome.get_targets("ok") if code == FileCode.TENSOR}
    assert tensors == {"blk.0.attn_norm.weight"}
    output = run_samebits("derives", pair[0], "--from", pair[1], "--sample", 1000).stdout
    assert "spot-checked" in output and "verified" not in output


SMALL_SHAPES = {
    "blk.0.ffn_norm.weight": (512,),
    "blk.0.attn_q.bias": (512,),
    "blk.0.ffn_up_exps.bias": (3, 512),
    "blk.0.ffn_gate_inp.weight": (2100, 512),
    "blk.0.ssm_conv1d.weight": (40, 4),
}


def write_small_tensor_pair(directory, shapes):
    """Return a Q8_0 by llama-quantize, which leaves the tensors of `shapes` in F32, and its source."""
    generator = np.random.default_rng(0)
    tensors = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors |= generate_weights() | {"token_embd.weight": generator.standard_normal((4000, 512), np.float32)}
    source = write_source(directory / "source.gguf", tensors, "F32")
    return quantize_model(source, directory / "quant.gguf", "Q8_0"), source


def test_sample_checks_every_row_of_small_tensors(tmp_path):
    quant, source = write_small_tensor_pair(tmp_path, SMALL_SHAPES)
    expected_targets = set(SMALL_SHAPES)
    assert run_derives(quant, source, "--sample", 1).get_target_set("ok") > expected_targets
    for name in SMALL_SHAPES:
        map_tensor_rows(quant, name)[-1, -2] ^= 1
    outcome = run_derives(quant, source, "--sample", 1, "--seed", 0)
    assert (outcome.exit_code, outcome.get_target_set()) == (1, expected_targets)
    assert QuantizationCode.SAMPLED_ROWS not in outcome.get_target_set("ok")


def test_verify_sample_derives_every_norm(released):
    outcome = run_samebits("verify", released.output_directory, "--sample", 1, "--json")
    derived = {(check["subject"], check["target"]) for check in outcome.get_checks("ok") if check["depth"] == "deep"}
    tensors = gguf.GGUFReader(released.output_directory / "tiny-Q8_0.gguf").tensors
    norms = {("tiny-Q8_0.gguf", tensor.name) for tensor in tensors if len(tensor.shape) == 1}
    assert norms and norms <= derived


def test_quantizing_a_norm_does_not_exempt_it_from_the_full_check(tmp_path):
    name, tensors = "blk.0.attn_norm.weight", generate_weights(rows=100)
    source = write_source(tmp_path / "source.gguf", tensors, "F32")
    quant = write_source(tmp_path / "quant.gguf", tensors | {name: -tensors[name].reshape(1, -1)}, "Q8_0")
    assert run_derives(quant, source, "--sample", 1, "--seed", 0).get_target_set() == {name}


def test_adjacent_small_tensors_share_range_requests(tmp_path):
    shapes = {f"blk.0.expert_{index}.bias": (512,) for index in range(300)}
    quant, source = write_small_tensor_pair(tmp_path, shapes)
    map_tensor_rows(quant, "blk.0.expert_299.bias")[-1, -2] ^= 1
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish("acme/model", {path.name: path for path in (quant, source)})
        outcome = run_derives(f"{address}/quant.gguf", f"{address}/source.gguf", "--sample", 1, "--seed", 0)
    assert outcome.get_target_set() == {"blk.0.expert_299.bias"}
    assert len(hub.requests) < 30
    assert outcome.json == run_derives(quant, source, "--sample", 1, "--seed", 0).json


def test_seed_is_fresh_and_repeats_draw(pair):
    map_tensor_rows(pair[0], QUERY)[:, 9] ^= 0x40
    first, second = (run_derives(*pair, "--sample", 400) for _ in range(2))
    assert first.get_target_set() == {QUERY}
    assert "%" not in first.get_actual(QuantizationCode.SAMPLE)
    seeds = [outcome.sample.seed for outcome in (first, second)]
    assert f"--seed {seeds[0]} " in first.get_actual(QuantizationCode.SAMPLE)
    assert seeds[0] != seeds[1]
    assert run_derives(*pair, "--sample", 400, "--seed", seeds[0]).json == first.json


def test_explicit_seed_qualifies_bound(pair):
    fresh = run_derives(*pair, "--sample", 9)
    repeated = run_derives(*pair, "--sample", 9, "--seed", fresh.sample.seed)
    fresh_note, repeated_note = (outcome.get_actual(QuantizationCode.SAMPLE) for outcome in (fresh, repeated))
    assert repeated_note.startswith(fresh_note) and repeated_note != fresh_note


def test_sample_of_all_rows_equals_full_check(pair):
    assert run_derives(*pair, "--sample", 1201).json == run_derives(*pair).json


@pytest.fixture(scope="module")
def large_pair(tmp_path_factory):
    """A quant and its source, 130 MB with many rows, mostly in a type that is fast to quantize."""
    directory = tmp_path_factory.mktemp("large")
    tensors = generate_weights(rows=64)
    tensors["token_embd.weight"] = np.random.default_rng(0).standard_normal((100_000, 512), np.float32)
    source = write_source(directory / "source.gguf", tensors, "F16")
    return quantize_model(source, directory / "quant.gguf", "Q4_K_M", "--token-embedding-type", "q4_0"), source


def measure_transferred_fraction(files, hub_directory, rows, faults):
    with serve_loopback_hub(hub_directory) as hub:
        address = hub.publish("acme/model", dict(zip(["quant.gguf", "source.gguf"], files, strict=True)))
        vars(hub.faults).update(faults)
        outcome = run_derives(f"{address}/quant.gguf", f"{address}/source.gguf", "--sample", rows)
        assert outcome.exit_code == 0, outcome.stderr
        assert outcome.get_actual(QuantizationCode.SAMPLED_ROWS).startswith(f"{rows:,} of")
        assert not any(getattr(hub.faults, name) for name in faults)
    return hub.bytes_sent / sum(path.stat().st_size for path in files)


def test_remote_sample_transfers_under_2_percent_with_faults(large_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda seconds: None)
    assert measure_transferred_fraction(large_pair, tmp_path, 300, TRANSIENT_FAULTS) < 0.02


def test_ignored_range_response_is_aborted(large_pair, tmp_path):
    # The server fills the socket buffers, a few megabytes, before it sees the client disconnect.
    assert measure_transferred_fraction(large_pair, tmp_path, 20, {"ignore_range": 1}) < 0.15


@pytest.mark.slow
def test_benchmark_pair_sample_transfers_under_2_percent(tmp_path):
    source = BenchmarkInputs(USER_CACHE_ROOT / "benchmarks", gigabytes=2, sparse_gigabytes=0).provide_large_model()
    quant = quantize_model(source, tmp_path / "quant.gguf", "Q4_K_M")
    fraction = measure_transferred_fraction(
        (quant, source), tmp_path / "hf", 1000, TRANSIENT_FAULTS | {"ignore_range": 2}
    )
    quant.unlink()
    print(f"{fraction:.2%} of the bytes moved")
    assert fraction < 0.02


def test_result_is_independent_of_range_support(pair, tmp_path):
    map_tensor_rows(pair[0], QUERY)[:, 9] ^= 0x40
    options = ("--sample", 100, "--seed", 1)
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish("acme/model", {path.name: path for path in pair})
        remote = (f"{address}/quant.gguf", f"{address}/source.gguf")
        assert run_derives(*remote).json == run_derives(*pair).json
        hub.faults.ignore_range = 10**9
        outcome = run_derives(*remote, *options)
    assert outcome.get_target_set() == {QUERY}
    assert outcome.json == run_derives(*pair, *options).json
