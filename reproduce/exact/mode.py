"""A torch dispatch mode in which every operator is exact or raises."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samebits._reproduce.exact import operators
from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.exact.operators import REPLACEMENTS, InexactOperationError, aten

ARITHMETIC_VERSION = "exact/1"
"""Recorded in ledgers and manifests. Any change to any bit of a result requires a new version."""
_EXACT_DTYPES = (torch.float32, torch.float64)
_Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


class ExactMode(TorchDispatchMode):  # type: ignore[misc]
    """A context in which this thread's torch operators are exact, or raise InexactOperationError."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch compiles nothing here, and its Dynamo guard doubles the cost of a small operator.
        return False

    def __torch_dispatch__(
        self, operator: Any, _types: Any, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        return _select_handler(operator)(operator, arguments, options or {})


@cache
def _select_handler(operator: Any) -> _Handler:
    if operator.overloadpacket in operators.DATA_MOVEMENT_OPERATORS or operator.namespace == "profiler":
        return lambda operator, arguments, options: operator(*arguments, **options)
    return _run_arange if operator.overloadpacket is aten.arange else _run_arithmetic


def _run_arange(operator: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Tensor:
    if any(argument != int(argument) for argument in arguments):
        raise InexactOperationError("arange with non-integer arguments")
    integers = operator(*map(int, arguments), **{**options, "dtype": torch.int64})
    return integers.to(options.get("dtype") or torch.result_type(integers, sum(arguments)))


def _run_arithmetic(operator: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    has_floats = False
    for argument in arguments:
        if isinstance(argument, Tensor):
            if argument.is_meta:
                return operator(*arguments, **options)
            if argument.dtype in _EXACT_DTYPES:
                has_floats = True
            elif argument.is_floating_point() or argument.is_complex():
                raise InexactOperationError(f"{operator} in {argument.dtype}")
    if (dtype := options.get("dtype")) and dtype.is_floating_point:
        has_floats = True
    family = operator.overloadpacket
    if family in operators.SINGLE_ROUNDING_OPERATORS or (
        family in operators.INTEGER_OPERATORS and not has_floats and float not in map(type, arguments)
    ):
        return operator(*arguments, **options)
    if operator not in REPLACEMENTS or "reduce" in options:
        raise InexactOperationError(operator)
    if not has_floats and isinstance(REPLACEMENTS[operator], FusedKernel):
        raise InexactOperationError(f"{operator} of integer tensors")
    return REPLACEMENTS[operator](*arguments, **options)
