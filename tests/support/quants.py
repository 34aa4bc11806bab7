"""Sources, imatrices and quants for `derives`, written by the `gguf` package and conda-forge's llama.cpp."""

import ctypes
import subprocess
from dataclasses import dataclass, field
from unittest import mock

import gguf
import numpy as np

from samebits._verify.quantization.sampling import RowSample
from samebits._verify.quantization.tensor_comparison import TensorComparator
from tests.support.cli import CommandResult, run_samebits
from tests.support.models import save_gguf
from tests.support.prerequisites import require_peer_program

WIDTH = 512
EXPERT_COUNT = 3
MATRIX_ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up_exps", "ffn_down_exps")


def run_reference_tool(program, *arguments):
    result = subprocess.run([require_peer_program(program), *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def quantize_model(source, output_path, type_name, *options):
    run_reference_tool("llama-quantize", *options, source, output_path, type_name, 2)
    return output_path


@dataclass
class DerivesResult(CommandResult):
    """The command's result, with the structured values that its messages describe."""

    stats: dict = field(default_factory=dict)
    """The ComparisonStats of each compared tensor, by name."""
    sample: RowSample | None = None

    def get_target_set(self, status="mismatch"):
        """Return the target of each check with `status`, or its code if it has no target."""
        return {check["target"] or check["code"] for check in self.get_checks(status)}

    def get_actual(self, target_or_code):
        (check,) = (check for check in self.json["checks"] if target_or_code in (check["target"], check["code"]))
        return check["actual"]

    def get_mismatch(self, name):
        """Return the cause, the mismatched and total block counts, and the first mismatched row of a tensor."""
        stats = self.stats[name]
        return stats.cause, stats.mismatch_count, stats.block_count, stats.first_mismatch_row


def run_derives(quant, source, *options, env=None):
    """Run `samebits derives --json`, and record what TensorComparator returns."""
    recorded, compare = {}, TensorComparator.compare

    def record_comparison(comparator, pairs, sample):
        stats_by_pair = compare(comparator, pairs, sample)
        recorded.update(sample=sample, stats={pair.name: stats for pair, stats in stats_by_pair.items()})
        return stats_by_pair

    with mock.patch.object(TensorComparator, "compare", record_comparison):
        result = run_samebits("derives", quant, "--from", source, "--json", *options, env=env)
    return DerivesResult(**vars(result), **recorded)


def generate_weights(*, seed=0, layers=1, rows=8):
    """Return small heavy-tailed matrices, some with experts, each with a zero row and a zero block."""
    generator = np.random.default_rng(seed)

    def generate_matrix(*shape):
        values = (0.02 * generator.standard_t(6, (*shape, WIDTH))).astype(np.float32)
        values[..., 1, :] = values[..., 2, :256] = 0
        return values

    tensors = {"token_embd.weight": generate_matrix(rows)}
    for layer in range(layers):
        tensors[f"blk.{layer}.attn_norm.weight"] = generator.uniform(0.5, 1.5, WIDTH).astype(np.float32)
        for role in MATRIX_ROLES:
            tensors[f"blk.{layer}.{role}.weight"] = generate_matrix(*[EXPERT_COUNT] * role.endswith("exps"), rows)
    return tensors | {"output.weight": generate_matrix(rows)}


def write_source(path, tensors, type_name="BF16", template="{{ messages }}", **options):
    """Write a GGUF that llama-quantize accepts as a Llama, although it cannot be run."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(sum(name.endswith("attn_v.weight") for name in tensors))
    writer.add_head_count(8)
    writer.add_expert_count(EXPERT_COUNT)
    writer.add_expert_used_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(template)
    for name, values in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[type_name if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, ggml_type), raw_dtype=ggml_type)
    save_gguf(writer)
    return path


def write_imatrix(path, tensors, *, seed=0):
    """Write an imatrix as llama-imatrix does: without token_embd, and with an expert that saw no token."""
    generator = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, values in tensors.items():
        if values.ndim > 1 and name != "token_embd.weight":
            counts = np.array([[700], [0], [836]] if values.ndim == 3 else [[1536]], np.float32)
            sums = counts * generator.lognormal(0, 1.5, (len(counts), values.shape[-1]))
            writer.add_tensor(f"{name}.in_sum2", sums.astype(np.float32))
            writer.add_tensor(f"{name}.counts", counts)
    save_gguf(writer)
    return path


def convert_to_dat(imatrix, model):
    """Convert `imatrix` to the legacy .dat format with llama-imatrix."""
    dat = imatrix.with_suffix(".dat")
    run_reference_tool("llama-imatrix", "-m", model, "--in-file", imatrix, "--output-format", "dat", "-o", dat)
    return dat


def map_tensor_rows(path, name):
    """Return a writable memory map of a tensor's bytes, by row."""
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
    return tensor.data.view(np.uint8).reshape(-1, tensor.data.view(np.uint8).shape[-1])


def requantize_model(quant, source, library):
    """Overwrite the K-quants of a file made without an imatrix with the output of `library`."""
    functions = ctypes.CDLL(str(library))
    source_tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    before = quant.read_bytes()
    for tensor in gguf.GGUFReader(quant, "r+").tensors:
        if tensor.tensor_type.name.endswith("_K"):
            values = gguf.dequantize(source_tensors[tensor.name].data, source_tensors[tensor.name].tensor_type)
            pointers = [ctypes.c_void_p(tensor.ctypes.data) for tensor in (values, tensor.data)]
            sizes = [ctypes.c_int64(values.size // WIDTH), ctypes.c_int64(WIDTH)]
            getattr(functions, f"quantize_q{tensor.tensor_type.name[1:]}")(*pointers, *sizes, None)
    assert quant.read_bytes() != before
    return quant
