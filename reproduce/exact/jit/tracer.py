"""A symbolic tensor, which records the operations that a function applies to it.

It implements only the torch methods that round identically on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

REDUCTIONS = ("sum", "amax")


def _make_binary_operator(operation: str, *, reflected: bool = False) -> Callable[[TracedValue, Any], TracedValue]:
    def record_operation(self: TracedValue, other: Any) -> TracedValue:
        first, second = _promote_operands(other, self) if reflected else _promote_operands(self, other)
        dtype = torch.bool if operation in ("lt", "gt", "eq") else first.dtype
        return TracedValue(operation, (first, second), dtype, is_scalar=first.is_scalar and second.is_scalar)

    return record_operation


@dataclass(frozen=True, eq=False)
class TracedValue:
    """A node of the expression graph. Its methods have the names and meanings of `torch.Tensor`'s."""

    operation: str
    operands: tuple[TracedValue, ...]
    dtype: torch.dtype
    payload: Any = None
    """The value of a constant, or the index of an argument."""
    is_scalar: bool = False
    """Whether torch would see a Python scalar, which takes the dtype of the other operand."""

    __add__ = __radd__ = _make_binary_operator("add")
    __mul__ = __rmul__ = _make_binary_operator("mul")
    __sub__, __rsub__ = _make_binary_operator("sub"), _make_binary_operator("sub", reflected=True)
    __lt__, __gt__, eq = map(_make_binary_operator, ("lt", "gt", "eq"))
    __and__, __lshift__, __rshift__ = map(_make_binary_operator, ("and", "shl", "ashr"))

    def __truediv__(self, other: TracedValue) -> TracedValue:
        assert not other.is_scalar, "CUDA would multiply by the reciprocal"
        return _make_binary_operator("div")(self, other)

    def __neg__(self) -> TracedValue:
        return TracedValue("neg", (self,), self.dtype)

    def reciprocal(self) -> TracedValue:
        return _make_binary_operator("div", reflected=True)(self, 1.0)

    def abs(self) -> TracedValue:
        return TracedValue("fabs", (self,), self.dtype)

    def sqrt(self) -> TracedValue:
        return TracedValue("sqrt", (self,), self.dtype)

    def where(self, condition: TracedValue, other: Any) -> TracedValue:
        return TracedValue("select", (condition, *_promote_operands(self, other)), self.dtype)

    def clamp(self, low: float, high: float) -> TracedValue:
        lower_clamped = TracedValue("select", (self < low, *_promote_operands(low, self)), self.dtype)
        return TracedValue("select", (lower_clamped > high, *_promote_operands(high, lower_clamped)), self.dtype)

    def to(self, dtype: torch.dtype) -> TracedValue:
        return self if dtype == self.dtype else TracedValue("convert", (self,), dtype)

    def view(self, dtype: torch.dtype) -> TracedValue:
        return TracedValue("bitcast", (self,), dtype)

    def sum(self, dim: int, keepdim: bool) -> TracedValue:
        """Sum in an unspecified order, so only for values whose partial sums are exact."""
        return TracedValue("sum", (self,), self.dtype)

    def amax(self, dim: int, keepdim: bool) -> TracedValue:
        return TracedValue("amax", (self,), self.dtype)


def _promote_operands(first: Any, second: Any) -> tuple[TracedValue, TracedValue]:
    traced = [operand for operand in (first, second) if isinstance(operand, TracedValue)]
    (dtype,) = {operand.dtype for operand in traced if not operand.is_scalar} or {torch.float64}

    def cast_operand(value: Any) -> TracedValue:
        if isinstance(value, TracedValue):
            return value.to(dtype)
        return TracedValue("constant", (), dtype, value, is_scalar=True)

    return cast_operand(first), cast_operand(second)
