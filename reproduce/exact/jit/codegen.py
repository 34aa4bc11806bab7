"""Generates LLVM vector code for a traced function: one loop per reduction, then one loop that stores.

No elementwise instruction has a fast-math flag, so LLVM may neither fuse nor reorder them. The kernel's argument is
an array of 64-bit words: a `KernelHeader`, the function's arguments, then the result pointers.

The IR is built as text, because `llvmlite.ir` makes compilation about 10% slower.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

import torch

from samebits._reproduce.exact.jit.tracer import REDUCTIONS, TracedValue

ROW_LANES, COLUMN_LANES = 16, 32
_CACHE_LINE_BYTES = 64
_LLVM_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "i1",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_Registers = dict[TracedValue, str]
"""The LLVM register or constant of each value that has been emitted."""


class KernelHeader[Word](NamedTuple):
    """The first words of a kernel's argument. A unit is a row, or a strip of columns."""

    next_unit: Word
    """A shared counter, from which each thread claims `chunk_size` units at a time."""
    unit_count: Word
    chunk_size: Word
    element_count: Word
    length: Word
    stride: Word


class _Unit(NamedTuple):
    """The element indices of a unit and of its reduced results. From `masked_start` on, only `mask` is active."""

    start: str
    masked_start: str
    end: str
    step: str | int
    mask: str
    reduced_index: str
    reduced_mask: str


@cache
def is_varying(value: TracedValue) -> bool:
    """Return whether `value` varies along the reduced dimension."""
    if value.operation == "argument":
        return not value.is_scalar
    return value.operation not in REDUCTIONS and any(map(is_varying, value.operands))


@cache
def _find_reductions(value: TracedValue) -> tuple[TracedValue, ...]:
    """Return the reductions in `value`, each after those that it depends on."""
    inner = dict.fromkeys(reduction for operand in value.operands for reduction in _find_reductions(operand))
    return (*inner, value) if value.operation in REDUCTIONS else tuple(inner)


class KernelGenerator:
    """Generates one kernel, which reduces along rows or, if `columns`, along columns."""

    def __init__(self, argument_count: int, results: Sequence[TracedValue], *, columns: bool) -> None:
        self._results, self._columns = results, columns
        self._lanes = COLUMN_LANES if columns else ROW_LANES
        self._ids, self._lines, self._allocas, self._declarations = count(), list[str](), list[str](), set[str]()
        header_length = len(KernelHeader._fields)
        words = [
            self._emit(f"load i64, ptr {self._emit(f'getelementptr i64, ptr %words, i64 {index}')}")
            for index in range(header_length + argument_count + len(results))
        ]
        self._header, self._argument_words = KernelHeader(*words[:header_length]), words[header_length:]
        self._result_words = self._argument_words[argument_count:]

    def generate_ir(self) -> str:
        """Return the LLVM module, which defines the function `kernel`."""
        header = self._header
        self._lines += ["br label %claim", "claim:"]
        start = self._emit(f"atomicrmw add ptr %words, i64 {header.chunk_size} monotonic")
        end = self._emit_min(self._emit_i64("add", start, header.chunk_size), header.unit_count)
        for index in self._emit_loop(start, end, 1):
            self._emit_unit(self._locate_strip(index) if self._columns else self._locate_row(index))
        self._lines.append(f"br i1 {self._emit_i64('icmp slt', end, header.unit_count)}, label %claim, label %end")
        body = [*self._allocas, *self._lines, "end:", "ret void"]
        return "\n".join([*self._declarations, "define void @kernel(ptr %words) {", *body, "}"])

    def _locate_row(self, index: str) -> _Unit:
        emit, length = self._emit_i64, self._header.length
        start = emit("mul", index, length)
        end = self._emit_min(emit("add", start, length), self._header.element_count)
        remainder = emit("urem", emit("sub", end, start), self._lanes)
        masked_start, mask = emit("sub", end, remainder), self._emit_mask(remainder)
        return _Unit(start, masked_start, end, self._lanes, mask, index, self._emit_mask("1"))

    def _locate_strip(self, index: str) -> _Unit:
        emit, lanes, length, stride = self._emit_i64, self._lanes, self._header.length, self._header.stride
        strip_count = emit("udiv", emit("add", stride, lanes - 1), lanes)
        column = emit("mul", emit("urem", index, strip_count), lanes)
        outer_offset = emit("mul", emit("udiv", index, strip_count), stride)
        start = emit("add", emit("mul", outer_offset, length), column)
        end = emit("add", start, emit("mul", length, stride))
        remaining_columns = emit("sub", stride, column)
        is_partial, mask = emit("icmp slt", remaining_columns, lanes), self._emit_mask(remaining_columns)
        masked_start = self._emit(f"select i1 {is_partial}, i64 {start}, i64 {end}")
        return _Unit(start, masked_start, end, stride, mask, emit("add", outer_offset, column), mask)

    def _emit_loop(self, start: str, end: str, step: str | int) -> Iterator[str]:
        """Emit a loop. Yields its index once, for the caller to emit the body."""
        counter, label = self._emit_variable("i64", start), f"loop{next(self._ids)}"
        self._lines += [f"br label %{label}", f"{label}:"]
        index = self._emit(f"load i64, ptr {counter}")
        condition = self._emit_i64("icmp slt", index, end)
        self._lines += [f"br i1 {condition}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield index
        next_index = self._emit_i64("add", index, step)
        self._lines += [f"store i64 {next_index}, ptr {counter}", f"br label %{label}", f"{label}.end:"]

    def _emit_sweep(self, unit: _Unit) -> Iterator[tuple[str, str | None]]:
        """Emit the unmasked and the masked loop over `unit`. Yields the index and mask for each body."""
        for index in self._emit_loop(unit.start, unit.masked_start, unit.step):
            yield index, None
        for index in self._emit_loop(unit.masked_start, unit.end, unit.step):
            yield index, unit.mask

    def _emit_unit(self, unit: _Unit) -> None:
        reduced: _Registers = {}
        for value in dict.fromkeys(reduction for result in self._results for reduction in _find_reductions(result)):
            reduced[value] = self._emit_reduction(value, unit, reduced)
        for index, mask in self._emit_sweep(unit):
            self._emit_stores(index, mask, dict(reduced), varying=True)
        self._emit_stores(unit.reduced_index, unit.reduced_mask, reduced, varying=False)

    def _emit_stores(self, index: str, mask: str | None, registers: _Registers, *, varying: bool) -> None:
        # A result may alias an argument, so all loads precede all stores.
        stores = [
            (result, word, self._emit_value(result, index, mask, registers))
            for result, word in zip(self._results, self._result_words, strict=True)
            if is_varying(result) == varying
        ]
        for result, word, register in stores:
            operands = f"{self._format_type(result)} {register}, {self._emit_address(result, word, index)}"
            if mask:
                self._emit_call("void", "masked.store", operands, "i32 1", f"<{self._lanes} x i1> {mask}")
            else:
                self._lines.append(f"store {operands}, align 1")

    def _emit_reduction(self, value: TracedValue, unit: _Unit, reduced: _Registers) -> str:
        vector_type, scalar_type, is_sum = self._format_type(value), _LLVM_TYPES[value.dtype], value.operation == "sum"
        accumulator = self._emit_variable(vector_type, _format_constant(value.dtype, 0.0 if is_sum else -torch.inf))
        for index, mask in self._emit_sweep(unit):
            new = self._emit_value(value.operands[0], index, mask, dict(reduced))
            old = self._emit(f"load {vector_type}, ptr {accumulator}")
            if is_sum:
                new = self._emit(f"fadd {vector_type} {old}, {new}")
            else:
                new = self._emit_select(vector_type, self._emit(f"fcmp ogt {vector_type} {new}, {old}"), new, old)
            if mask:
                new = self._emit_select(vector_type, mask, new, old)
            self._lines.append(f"store {vector_type} {new}, ptr {accumulator}")
        vector = self._emit(f"load {vector_type}, ptr {accumulator}")
        if self._columns:
            return vector
        operand = f"{vector_type} {vector}"
        if is_sum:
            # Every partial sum is exact, so this instruction alone may be reassociated.
            scalar = self._emit_call(scalar_type, "vector.reduce.fadd", f"{scalar_type} 0.0", operand, flag="reassoc")
        else:
            scalar = self._emit_call(scalar_type, "vector.reduce.fmax", operand)
        return self._emit_splat(scalar_type, scalar)

    def _emit_value(self, value: TracedValue, index: str, mask: str | None, registers: _Registers) -> str:
        if value not in registers:
            operands = [self._emit_value(operand, index, mask, registers) for operand in value.operands]
            registers[value] = (
                self._emit_operation(value, operands) if operands else self._emit_leaf(value, index, mask)
            )
        return registers[value]

    def _emit_leaf(self, value: TracedValue, index: str, mask: str | None) -> str:
        if value.operation == "constant":
            return _format_constant(value.dtype, value.payload)
        word, vector_type = self._argument_words[value.payload], self._format_type(value)
        if value.is_scalar:
            return self._emit_splat("double", self._emit(f"bitcast i64 {word} to double"))
        address = self._emit_address(value, word, index)
        if self._columns:
            # Hardware prefetchers do not predict strided column access, so prefetch the next strip.
            strip_bytes = self._lanes * value.dtype.itemsize
            for offset in range(strip_bytes, 2 * strip_bytes, _CACHE_LINE_BYTES):
                cache_line = self._emit(f"getelementptr i8, {address}, i64 {offset}")
                self._emit_call("void", "prefetch", f"ptr {cache_line}, i32 0, i32 2, i32 1")
        if not mask:
            return self._emit(f"load {vector_type}, {address}, align 1")
        operands = f"{address}, i32 1, <{self._lanes} x i1> {mask}, {vector_type} zeroinitializer"
        return self._emit_call(vector_type, "masked.load", operands)

    def _emit_operation(self, value: TracedValue, operands: list[str]) -> str:
        operation, source, result_type = value.operation, value.operands[0], self._format_type(value)
        is_float, typed_operands = source.dtype.is_floating_point, f"{self._format_type(source)} {', '.join(operands)}"
        match operation:
            case "select":
                return self._emit_select(result_type, *operands)
            case "fabs" | "sqrt":
                return self._emit_call(result_type, operation, typed_operands)
            case "lt" | "gt" | "eq":
                comparison = "fcmp o" if is_float else "icmp " + "s" * (operation != "eq")
                return self._emit(f"{comparison}{operation} {typed_operands}")
            case "convert" | "bitcast":
                opcode = _select_conversion(source.dtype, value.dtype) if operation == "convert" else operation
                return self._emit(f"{opcode} {typed_operands} to {result_type}")
        return self._emit(f"{'f' * is_float}{operation} {typed_operands}")

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"{(register := f'%v{next(self._ids)}')} = {instruction}")
        return register

    def _emit_i64(self, opcode: str, left: str, right: str | int) -> str:
        return self._emit(f"{opcode} i64 {left}, {right}")

    def _emit_min(self, left: str, right: str) -> str:
        return self._emit_call("i64", "smin", f"i64 {left}, i64 {right}")

    def _emit_call(self, return_type: str, intrinsic: str, *arguments: str, flag: str = "") -> str:
        """Call an intrinsic. LLVM derives the name's suffix from the types, so it only has to be unique."""
        argument_list = ", ".join(arguments)
        types = ", ".join(argument.rpartition(" ")[0] for argument in argument_list.split(", "))
        name = f"@llvm.{intrinsic}.{''.join(filter(str.isalnum, return_type + types))}"
        self._declarations.add(f"declare {return_type} {name}({types})")
        instruction = f"call {flag} {return_type} {name}({argument_list})"
        if return_type != "void":
            return self._emit(instruction)
        self._lines.append(instruction)
        return ""

    def _emit_variable(self, llvm_type: str, initial_value: str) -> str:
        self._allocas.append(f"{(pointer := f'%v{next(self._ids)}')} = alloca {llvm_type}")
        self._lines.append(f"store {llvm_type} {initial_value}, ptr {pointer}")
        return pointer

    def _emit_address(self, value: TracedValue, word: str, index: str) -> str:
        """Return the typed operand that points to element `index` of the tensor at the address `word`."""
        base = self._emit(f"inttoptr i64 {word} to ptr")
        return "ptr " + self._emit(f"getelementptr {_LLVM_TYPES[value.dtype]}, ptr {base}, i64 {index}")

    def _emit_splat(self, scalar_type: str, scalar: str) -> str:
        vector_type, indices = f"<{self._lanes} x {scalar_type}>", f"<{self._lanes} x i32> zeroinitializer"
        vector = self._emit(f"insertelement {vector_type} poison, {scalar_type} {scalar}, i32 0")
        return self._emit(f"shufflevector {vector_type} {vector}, {vector_type} poison, {indices}")

    def _emit_mask(self, active_lane_count: str) -> str:
        lanes = ", ".join(f"i64 {lane}" for lane in range(self._lanes))
        return self._emit(f"icmp slt <{self._lanes} x i64> <{lanes}>, {self._emit_splat('i64', active_lane_count)}")

    def _emit_select(self, vector_type: str, mask: str, if_true: str, if_false: str) -> str:
        return self._emit(f"select <{self._lanes} x i1> {mask}, {vector_type} {if_true}, {vector_type} {if_false}")

    def _format_type(self, value: TracedValue) -> str:
        return f"<{self._lanes} x {_LLVM_TYPES[value.dtype]}>"


def _select_conversion(source: torch.dtype, target: torch.dtype) -> str:
    is_wider = target.itemsize > source.itemsize
    if not target.is_floating_point:
        return "sext" if is_wider else "trunc"
    return ("fpext" if is_wider else "fptrunc") if source.is_floating_point else "sitofp"


def _format_constant(dtype: torch.dtype, number: float) -> str:
    if dtype == torch.float32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    text = f"0x{struct.pack('>d', number).hex()}" if dtype.is_floating_point else number
    return f"splat ({_LLVM_TYPES[dtype]} {text})"
