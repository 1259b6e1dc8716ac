"""Writes TIR statement by statement, in the dialect of whichever TVM is installed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tvm

from .... import dtypes
from ....graph import dims
from ....graph.dims import Dim, Shape
from ....tvm_ir.version import IR, KNOWS_RESULT_SIZES, tir
from ....tvm_ir.writing import size_in_tir

Expr: TypeAlias = tvm.runtime.Object  # the base of expressions has a name for each release
Stmt: TypeAlias = tir.Stmt
Scope: TypeAlias = contextlib.AbstractContextManager[None]
Arrays: TypeAlias = Sequence[tuple[str, Shape]]  # the dtype and the shape of each
Routines: TypeAlias = dict[Hashable, tuple[str, Any]]  # functions that kernels share, with names

BFLOAT16_BITS = "uint16"  # kernels have no other use for this dtype
_CACHE_LINE = 64  # bytes
_ROUTINE_NUMBERS = itertools.count()
_MOST_ON_STACK = 4096  # elements


def integer(number: int | Expr) -> Expr:
    return tir.IntImm("int64", number) if isinstance(number, int) else number


def ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return tir.truncdiv(a + b - 1, b)


def type_of(expr: Expr) -> str:
    return str(expr.dtype if IR == "relay" else expr.ty.dtype).replace("uint1x", "boolx")


def element_type(expr: Expr) -> str:
    return type_of(expr).partition("x")[0]


def lanes_of(expr: Expr) -> int:
    return int(type_of(expr).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(scalar: Expr, lanes: int) -> Expr:
    return scalar if lanes_of(scalar) == lanes else tir.Broadcast(scalar, lanes)


def convert(expr: Expr, dtype: str) -> Expr:
    wanted = vector_type(dtype, lanes_of(expr))
    if type_of(expr).startswith(BFLOAT16_BITS) and dtype == "float32":
        return reinterpret(convert(expr, "uint32") << literal(16, "uint32", lanes_of(expr)), dtype)
    return expr if type_of(expr) == wanted else tir.Cast(wanted, expr)


def reinterpret(expr: Expr, dtype: str) -> Expr:
    return tir.reinterpret(vector_type(dtype, lanes_of(expr)), expr)


def intrinsic(name: str, result: str, *operands: Expr, overloads: int = 0) -> Expr:
    """Call an intrinsic of LLVM. Relay's TVM must be told how many types overload its name."""
    counts = [tir.const(overloads, "uint32")] if IR == "relay" else []
    return tir.call_llvm_pure_intrin(result, name, *counts, *operands)


def any_lane(mask: Expr) -> Expr:
    if lanes_of(mask) == 1:
        return mask
    found = intrinsic("llvm.vector.reduce.or", "int8", convert(mask, "int8"), overloads=1)
    return tir.NE(found, literal(0, "int8"))


def literal(number: float, dtype: str, lanes: int = 1) -> Expr:
    if dtypes.is_float(dtype):
        return splat(tir.FloatImm("float32", float(np.float32(number))), lanes)
    return splat(tir.const(number, dtype), lanes)


def _text(string: str) -> Expr:
    return (getattr(tir, "StringImm", None) or tvm.ir.StringImm)(string)


def _ramp(start: Expr, step: int | Expr, lanes: int) -> list[Expr]:
    return [integer(start) if lanes == 1 else tir.Ramp(integer(start), integer(step), lanes)]


def item_size(array: Any) -> int:
    return np.dtype(str(array.dtype)).itemsize


def load(array: Any, start: Expr, lanes: int = 1, step: int | Expr = 1) -> Expr:
    return tir.BufferLoad(array, _ramp(start, step, lanes))


def size_vectors(own: Shape, result: Shape) -> list[Shape]:
    """The sizes that a kernel takes as int64 vectors. Relay's VM needs to be told the result's."""
    told = () if KNOWS_RESULT_SIZES or dims.is_static(result) else result
    return [sizes for sizes in (own, told) if sizes]


class Variable(NamedTuple):
    """A scalar or a vector that can be assigned to. LLVM makes a register of its array."""

    code: "Code"
    array: Any
    lanes: int

    @property
    def value(self) -> Expr:
        return load(self.array, 0, self.lanes)

    def set(self, value: Expr) -> None:
        self.code.store(self.array, 0, value)

    def add(self, term: Expr) -> None:
        self.set(term + self.value)


class Code:
    """The body of one function. Its arrays are all flat."""

    def __init__(self, routines: Routines | None = None) -> None:
        self._routines = {} if routines is None else routines
        # A step is a statement or, in Relay's TVM, a function that wraps the rest of its block.
        self._blocks: list[list[Stmt | Callable[[Stmt], Stmt]]] = [[]]
        self._parameters: list[Any] = []
        self._in_thread = False
        self._uses_threads = True
        self.symbols: dict[dims.Symbol, Expr] = {}

    def size(self, dim: Dim) -> Expr:
        return size_in_tir(dim, self.symbols.__getitem__)

    def parameters(self, arrays: Arrays, symbols: Shape = ()) -> list[Any]:
        """Add these arrays. Before the last, the result, go the size vectors that set `symbols`."""
        sources = [self._parameter(*array) for array in arrays[:-1]]
        sizes = [self._parameter("int64", (len(x),)) for x in size_vectors(symbols, arrays[-1][1])]
        self.symbols |= {s: self.let(load(sizes[0], n), str(s)) for n, s in enumerate(symbols)}
        return [*sources, self._parameter(*arrays[-1])]

    def _parameter(self, dtype: str, shape: Shape) -> Any:
        """Add an array parameter. The symbols among its dimensions take their values from it."""
        for dim in filter(dims.is_symbol, shape):
            self.symbols.setdefault(dim, tir.Var(str(dim), "int64"))
        sizes = [
            self.size(dim) if isinstance(dim, int) or dims.is_symbol(dim) else tir.Var("n", "int64")
            for dim in shape
        ]
        name, dtype = f"array{len(self._parameters)}", dtype.replace("bfloat16", BFLOAT16_BITS)
        whole = tir.decl_buffer(sizes, dtype, name)
        self._parameters.append(whole)
        count = functools.reduce(lambda a, b: a * b, sizes, integer(1))
        stored = "int8" if dtype == "bool" else dtype
        data = whole.data if IR == "relay" else tir.buffer_data(whole)
        return self._flat(data, count, stored, name)

    def call(
        self,
        write: Callable[..., None],
        fixed: Hashable,
        arrays: Sequence[tuple[Any, int | Expr]],
        numbers: Sequence[Expr],
    ) -> None:
        """Call the routine that `write(code, fixed, *arrays, *numbers)` writes, the first time.

        arrays: each with the position at which the routine's own starts.
        """
        key = write, fixed, *(str(array.dtype) for array, _ in arrays)
        if key not in self._routines:
            code = Code(self._routines)
            own = [code._pointer(str(array.dtype)) for array, _ in arrays]
            variables = [tir.Var("n", "int64") for _ in numbers]
            code._parameters += variables
            # If LLVM inlined it, TVM's notes would say that the caller's arrays are other memory.
            with code._attributed("compute_scope", write.__name__):
                write(code, fixed, *own, *variables)
            name = f"dtype_passes_{write.__name__}_{next(_ROUTINE_NUMBERS)}"
            self._routines[key] = name, code.function(tvm.ir.PrimType("int32"))
        addresses = [tir.address_of(load(array, start)) for array, start in arrays]
        name, _ = self._routines[key]
        self._add(tir.Evaluate(tir.call_extern("int32", name, *addresses, *numbers)))

    def _pointer(self, dtype: str) -> Any:
        """Add a parameter that is a bare address, which need not be aligned."""
        pointer = tir.Var("p", tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))
        self._parameters.append(pointer)
        return self._flat(pointer, integer(2**40), dtype, "array")

    def _flat(self, data: Expr, count: Expr, dtype: str, name: str) -> Any:
        if IR == "relay":
            flat = tir.decl_buffer([count], dtype, name, data)
            self._add(lambda rest: tir.DeclBuffer(flat, rest))
        else:
            flat = tir.decl_buffer([count], dtype, name)
            self._add(tir.DeclBuffer(flat, data=data))
        return flat

    def require(self, condition: Expr, problem: str) -> None:
        if IR == "relay":
            self._add(tir.AssertStmt(condition, _text(problem), tir.Evaluate(0)))
        else:
            self._add(tir.AssertStmt(condition, _text("ValueError"), [_text(problem)]))

    def allocate(self, dtype: str, count: int | Expr, name: str) -> Any:
        """Add an array: on the stack if it is small, and else in TVM's workspace."""
        array = tir.decl_buffer([integer(count)], dtype, name)
        small = isinstance(array.shape[0], tir.IntImm) and array.shape[0].value <= _MOST_ON_STACK
        notes = {"disable_lower_builtin": tir.IntImm("bool", 1)} if small else {}
        if IR == "relay":
            fields = array.data, dtype, array.shape, tir.const(True)
            self._add(lambda rest: tir.Allocate(*fields, rest, notes))
        else:
            self._add(tir.AllocBuffer(array, annotations=notes))
        return array

    def variable(self, initial: Expr, name: str) -> Variable:
        array = self.allocate(element_type(initial), lanes_of(initial), name)
        self.store(array, 0, initial)
        return Variable(self, array, lanes_of(initial))

    def let(self, expr: Expr, name: str = "v") -> Expr:
        """Compute a value here, once. A product that has a name is not fused with an addition.

        It is no `tir.Let`: over those TVM's analyzer is slow, and 0.19 writes debug information
        for them that a recent LLVM rejects.
        """
        return expr if element_type(expr) == "bool" else self.variable(expr, name).value

    def store(self, array: Any, start: Expr, value: Expr, step: int | Expr = 1) -> None:
        value = convert(value, str(array.dtype))
        self._add(tir.BufferStore(array, value, _ramp(start, step, lanes_of(value))))

    def prefetch(self, array: Any, start: Expr, count: int = 1) -> None:
        """Fetch the cache lines of `count` elements."""
        name = "tir.prefetch" if IR == "relay" else "tirx.prefetch"
        for offset in range(0, count, _CACHE_LINE // item_size(array)):
            address = tir.address_of(load(array, start + offset))
            self._add(tir.Evaluate(tir.call_intrin("void", name, address, 0, 2, 1)))  # read, to L2

    @contextlib.contextmanager
    def loop(self, start: int | Expr, stop: int | Expr, kind: str = "SERIAL") -> Iterator[Expr]:
        counter, first = tir.Var("i", "int64"), integer(start)
        count = integer(stop) - first
        loop_kind = getattr(tir.ForKind, kind)
        with self._block(lambda body: tir.For(counter, integer(0), count, loop_kind, body)):
            yield first + counter

    def while_loop(self, condition: Expr) -> Scope:
        return self._block(lambda body: tir.While(condition, body))

    def with_llvm(self, text: str) -> Scope:
        """Open a block that may call the functions that this LLVM IR defines."""
        return self._attributed("pragma_import_llvm", _text(text))

    def when(self, condition: Expr) -> Scope:
        return self._block(lambda body: tir.IfThenElse(condition, body, None))

    @contextlib.contextmanager
    def when_changed(self, last: Variable, key: Expr) -> Iterator[None]:
        """Run the block unless its last run had the same key."""
        with self.when(tir.NE(last.value, key)):
            last.set(key)
            yield

    def outlined(self, name: str) -> Scope:
        """Make the block a function of its own, which has all the registers to itself.

        Only a thread's code can have one: elsewhere TVM writes faulty debug information for it.
        """
        in_thread = self._in_thread
        return self._attributed("compute_scope", name) if in_thread else contextlib.nullcontext()

    def _attributed(self, key: str, value: Any) -> Scope:
        return self._block(lambda body: tir.AttrStmt(integer(0), key, value, body))

    def part(self, total: Expr, parts: Expr, number: Expr) -> tuple[Expr, Expr]:
        """The start and the end of one of some nearly equal parts."""
        start, stop = (self.let(tir.truncdiv(total * (number + n), parts)) for n in (0, 1))
        return start, stop

    @contextlib.contextmanager
    def share(self, tasks: Expr, worthwhile: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Run the block once in each thread, with the start and the end of its tasks."""
        if not self.may_share(worthwhile):
            with self.when(integer(0) < tasks):
                yield integer(0), tasks
            return
        threads = self.thread_count()
        with self.each_thread(threads) as thread:
            start, stop = self.part(tasks, threads, thread)
            with self.when(start < stop):
                yield start, stop

    def may_share(self, worthwhile: Expr) -> bool:
        """Whether to use threads. A condition that only a run can tell counts as true."""
        is_false = isinstance(worthwhile, tir.IntImm) and not worthwhile.value
        return self._uses_threads and not is_false

    @contextlib.contextmanager
    def unthreaded(self) -> Iterator[None]:
        self._uses_threads = False
        yield
        self._uses_threads = True

    def thread_count(self) -> Expr:
        return convert(self.let(tir.call_packed("runtime.NumThreads"), "threads"), "int64")

    @contextlib.contextmanager
    def each_thread(self, threads: Expr) -> Iterator[Expr]:
        with self.loop(0, threads, "PARALLEL") as thread:
            self._in_thread = True
            yield thread
            self._in_thread = False

    def function(self, result: Any = None) -> Any:
        body = _sequence(self._blocks.pop())
        attrs = {"tir.noalias" if IR == "relay" else "tirx.noalias": True}
        return tir.PrimFunc(self._parameters, body, result).with_attr(attrs)

    def _add(self, step: Stmt | Callable[[Stmt], Stmt]) -> None:
        self._blocks[-1].append(step)

    @contextlib.contextmanager
    def _block(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        self._blocks.append([])
        yield
        self._add(wrap(_sequence(self._blocks.pop())))


def transposed(code: Code, rows: list[Expr]) -> list[Expr]:
    """The columns of a square of vectors, by rounds that each interleave its halves."""
    count, half = len(rows), len(rows) // 2
    orders = [[at + n // 2 + n % 2 * count for n in range(count)] for at in (0, half)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:])
        rows = [code.let(tir.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return rows


def _sequence(steps: Sequence[Stmt | Callable[[Stmt], Stmt]]) -> Stmt:
    def joined(statements: list[Stmt]) -> Stmt:
        return tir.SeqStmt(statements[::-1]) if len(statements) > 1 else statements[0]

    rest: list[Stmt] = []
    for step in reversed(steps):
        rest = [*rest, step] if isinstance(step, tir.Stmt) else [step(joined(rest))]
    return joined(rest)
