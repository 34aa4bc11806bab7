"""Runs a tensor function eagerly or, on a CPU, as one JIT-compiled loop with a bit-identical result."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from samebits._reproduce.exact.jit.codegen import COLUMN_LANES, KernelGenerator, is_varying
from samebits._reproduce.exact.jit.tracer import TracedValue

# An elementwise function processes its tensors in rows of this length.
_ELEMENTWISE_ROW_LENGTH = 4096
_ELEMENTS_PER_CHUNK = 16_384
# Separate threads would compete with torch's spin-waiting OpenMP threads, so the kernels run on those.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class _CompiledKernel(NamedTuple):
    entry_point: Any
    result_types: list[tuple[torch.dtype, bool]]
    """The dtype of each result, and whether it has the arguments' shape."""
    engine: Any


class FusedKernel:
    """Wraps a function of scalars and equally shaped tensors, which may reduce their last dimension.

    In a call, `dim` selects the dimension that the function sees as last, and `out` receives its results.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any, dim: int | None = None, out: Sequence[Tensor] = ()) -> Any:
        if isinstance(first := arguments[0], TracedValue):
            return self._function(*arguments)
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            run = self._run_compiled if first.is_cpu and first.numel() else self._run_eager
            results = run(arguments, dim, out)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_eager(self, arguments: Sequence[Any], dim: int | None, out: Sequence[Tensor]) -> list[Tensor]:
        def transpose_dim(value: Any) -> Any:
            return value.transpose(dim, -1) if dim is not None and isinstance(value, Tensor) else value

        results = list(map(transpose_dim, _as_list(self._function(*map(transpose_dim, arguments)))))
        return [target.copy_(result) for target, result in zip(out, results, strict=True)] if out else results

    def _run_compiled(self, arguments: Sequence[Any], dim: int | None, out: Sequence[Tensor]) -> list[Tensor]:
        arguments = _match_layouts(arguments)
        first, size = arguments[0], arguments[0].numel()
        length = _ELEMENTWISE_ROW_LENGTH if dim is None else first.shape[dim]
        stride = 1 if dim is None or length == 1 else first.stride(dim)
        dtypes = tuple(argument.dtype if isinstance(argument, Tensor) else None for argument in arguments)
        kernel = _compile_kernel(self._function, dtypes, stride > 1)
        assert all(tensor.shape == first.shape and tensor.stride() == first.stride() for tensor in out)
        results = list(out) or [
            torch.empty_like(first, dtype=dtype) if is_full_shape else _allocate_reduced(first, dim, dtype)
            for dtype, is_full_shape in kernel.result_types
        ]
        unit_count = -(-size // (length * stride)) * -(-stride // COLUMN_LANES)
        chunk_size = -(-_ELEMENTS_PER_CHUNK * unit_count // size)
        # The first six words are the `KernelHeader`.
        words = [0, unit_count, chunk_size, size, length, stride, *map(_encode_argument, (*arguments, *results))]
        packed = (ctypes.c_int64 * len(words))(*words)
        if _gomp_parallel and unit_count > chunk_size and (threads := torch.get_num_threads()) > 1:
            _gomp_parallel(kernel.entry_point, packed, threads, 0)
        else:
            kernel.entry_point(packed)
        return results


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _encode_argument(value: Tensor | float) -> int:
    return int(value.data_ptr() if isinstance(value, Tensor) else struct.unpack("q", struct.pack("d", value))[0])


def _match_layouts(arguments: Sequence[Any]) -> Sequence[Any]:
    """Return `arguments` with dense tensors that share one dimension order, not necessarily row-major."""
    first, *others = (argument for argument in arguments if isinstance(argument, Tensor))
    assert all(tensor.shape == first.shape and tensor.is_cpu for tensor in others)
    if first.is_contiguous() and all(tensor.is_contiguous() for tensor in others):
        return arguments
    strides = torch.empty_like(first, device="meta").stride()
    return [
        torch.empty_like(first, dtype=argument.dtype).copy_(argument)
        if isinstance(argument, Tensor) and argument.stride() != strides
        else argument
        for argument in arguments
    ]


def _allocate_reduced(tensor: Tensor, dim: int | None, dtype: torch.dtype) -> Tensor:
    assert dim is not None
    shape, length = list(tensor.shape), tensor.shape[dim]
    shape[dim] = 1
    strides = [stride // length if stride > tensor.stride(dim) else stride for stride in tensor.stride()]
    return torch.empty_strided(shape, strides, dtype=dtype)


@cache
def _compile_kernel(
    function: Callable[..., Any], dtypes: tuple[torch.dtype | None, ...], columns: bool
) -> _CompiledKernel:
    arguments = [
        TracedValue("argument", (), dtype or torch.float64, index, is_scalar=dtype is None)
        for index, dtype in enumerate(dtypes)
    ]
    results = _as_list(function(*arguments))
    module = llvm.parse_assembly(KernelGenerator(len(arguments), results, columns=columns).generate_ir())
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    entry_point = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel"))
    return _CompiledKernel(entry_point, [(result.dtype, is_varying(result)) for result in results], engine)
