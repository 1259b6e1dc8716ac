"""Products of integers, and products whose weights stay quantized."""

import numpy as np
import pytest
from cpu_programs import (
    BATCH,
    F16,
    F32,
    LENGTH,
    assert_agrees,
    build,
    check,
    code_of,
    feeds,
    program,
)
from onnx_models import assert_identical

from tvm_dtype_passes import tvm_ir
from tvm_dtype_passes.backends.cpu.fusion.decomposition import expand
from tvm_dtype_passes.backends.cpu.fusion.terms import Encoding
from tvm_dtype_passes.graph.builder import constant, op
from tvm_dtype_passes.graph.indexing import permute, reshape, slice_axis

WINDOW = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


def integers(low, high, *shape, dtype="uint8"):
    return constant(np.random.default_rng(shape).integers(low, high, shape), dtype)


def scales(*shape):
    return constant(np.random.default_rng(shape).normal(size=shape), F32)


def blocked(depth, columns, block, bits, has_zeros):
    """A matrix that is stored column by column, as MatMulNBits has it."""
    shape = columns, -(-depth // block)
    zeros = integers(0, 2**bits, *shape, 1) if has_zeros else constant(2 ** (bits - 1), "uint8")
    weights = op.dequantize(
        integers(0, 2**bits, *shape, block), scales(*shape, 1), zeros, dtype=F32
    )
    return permute(slice_axis(reshape(weights, (columns, -1)), 1, 0, depth), (1, 0))


def as_matmul_integer(x, weights):
    return op.matmul(op.cast(x, dtype="int16"), constant(weights, "int16"), dtype="int32")


def encodings(source):
    return [node.attrs["encoding"] for node in expand(source).walk() if "encoding" in node.attrs]


def stored_bytes(source):
    return sum(x.constant.nbytes for x in expand(source).values() if x.constant is not None)


@pytest.mark.parametrize(
    "shape, columns, encoding",
    [
        ((1, 576), 70, Encoding(4, 32, False)),
        ((2, 96), 33, Encoding(4, 16, True)),
        ((75,), 1, Encoding(4, 32, True)),
        ((3, 7, 200), 50, Encoding(8, 64, False)),
        ((1, 256), 9, Encoding(8, 128, True)),
        ((115, 1100), 37, Encoding(4, 128, True)),  # in blocks of rows, and slabs
    ],
)
def test_weights_in_blocks(shape, columns, encoding):
    def layer(x):
        return op.relu(
            x @ blocked(shape[-1], columns, encoding.block, encoding.bits, encoding.has_zeros)
        )

    assert encodings(program(layer, (F32, shape))) == [encoding]
    check(layer, (F32, shape))


def test_any_number_of_rows():
    sizes = [{BATCH: 1, LENGTH: n} for n in (1, 2, 7, 0)] + [{BATCH: 3, LENGTH: 45}]
    check(lambda x: x @ blocked(1088, 40, 32, 4, True), (F32, (BATCH, LENGTH, 1088)), sizes=sizes)


@pytest.mark.parametrize("dtype, low", [("int8", -128), ("uint8", 0)])
def test_a_scale_for_each_column_survives_writing(dtype, low):
    def layer(x):
        codes, zeros = (integers(low, low + 256, *s, dtype=dtype) for s in ((301, 40), (40,)))
        return x @ op.dequantize(codes, scales(40), zeros, dtype=F32)

    source = program(layer, (F32, (5, 301)))
    for form in source, tvm_ir.read(tvm_ir.write(source), with_sizes=True):
        assert encodings(form) == [Encoding(8, 128, True)]
        assert_agrees(source, build(form).run, feeds(source, {}))


def test_four_bits_take_five_with_their_scales():
    source = program(lambda x: x @ blocked(256, 64, 32, 4, False), (F32, (1, 256)))
    assert stored_bytes(source) == 256 * 64 * 5 // 8


@pytest.mark.parametrize("dtype, low, zero, size", [("int8", -128, 0, 1), ("uint8", 0, 9, 2)])
def test_a_convolution_keeps_its_integers(dtype, low, zero, size):
    def layer(x):
        codes = integers(low, low + 256, 24, 10, 3, 3, dtype=dtype)
        weights = op.dequantize(codes, scales(24, 1, 1, 1), constant(zero, dtype), dtype=F32)
        return op.conv(x, weights, groups=2, **WINDOW)

    assert stored_bytes(program(layer, (F32, (1, 20, 6, 7)))) == 24 * 90 * size + 24 * 4
    check(layer, (F32, (1, 20, 6, 7)))


def test_what_cannot_stay_quantized_is_still_right():
    def layers(x):
        codes, zero = integers(0, 16, 32, 20), constant(8, "uint8")
        by_row = op.dequantize(codes, scales(32, 1), zero, dtype=F32)
        infinite = op.dequantize(codes, constant([np.inf] + [1] * 19, F32), zero, dtype=F32)
        rounded = op.cast(op.dequantize(codes, scales(20), zero, dtype=F32), dtype=F16)
        return x @ by_row, x @ infinite, x @ op.cast(rounded, dtype=F32)

    assert not encodings(program(layers, (F32, (3, 32))))
    check(layers, (F32, (3, 32)))


@pytest.mark.parametrize("rows, depth", [(1, 70), (13, 64), (13, 33), (110, 1102), (LENGTH, 6)])
def test_products_of_integers(rows, depth):
    def products(x, y):
        fixed = integers(-128, 128, depth, 37, dtype="int16")
        return [op.matmul(x, other, dtype="int32") for other in (fixed, y)]

    sizes = [{LENGTH: n} for n in ((1, 8) if rows is LENGTH else (1,))]
    check(products, ("int16", (rows, depth)), ("int16", (depth, 21)), sizes=sizes)


@pytest.mark.parametrize("rows, depth", [(1, 68), (13, 66), (110, 1100), (LENGTH, 8)])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_bytes_with_a_zero_point(rows, depth, dtype):
    def product(x, zero):
        centered = op.cast(x, dtype="int16") - op.cast(zero, dtype="int16")
        return op.matmul(centered, integers(-64, 65, depth, 37, dtype="int16"), dtype="int32")

    inputs = (dtype, (rows, depth)), (dtype, ())
    assert stored_bytes(program(product, *inputs)) == depth * 37 + 37 * 4
    check(product, *inputs, sizes=[{LENGTH: n} for n in ((1, 9) if rows is LENGTH else (1,))])


@pytest.mark.parametrize("largest", [64, 65, 127])
def test_bytes_do_not_saturate(largest):
    x, weights = np.full((3, 8), 255, "uint8"), np.tile(np.int8([largest, -largest]), (8, 9))
    source = program(lambda x: as_matmul_integer(x, weights), ("uint8", x.shape))
    assert_identical(build(source).run([x]), [x.astype("int32") @ weights])


def test_a_convolution_of_integers():
    def layer(x):
        return op.conv(x, integers(0, 256, 20, 18, 3, 3), dtype="int32", **WINDOW)

    check(layer, ("uint8", (2, 18, 5, 6)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_the_largest_integers_do_not_saturate(dtype):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x, weights = np.repeat(ends[:, None], 8, 1), np.tile(ends, (8, 9))
    source = program(lambda x: op.matmul(x, constant(weights), dtype="int32"), (dtype, x.shape))
    for target in None, "llvm":
        assert_identical(build(source, target).run([x]), [x.astype("int32") @ weights])


@pytest.mark.parametrize(
    "name, instruction",
    [("haswell", "vpmaddubsw"), ("skylake-avx512", "vpmaddubsw"), ("cascadelake", "vpdpbusd")],
)
def test_the_instructions_of_other_cpus(name, instruction):
    def layer(x):
        return as_matmul_integer(x, integers(-64, 65, 64, 64, dtype="int8").constant)

    target = {"kind": "llvm", "mcpu": name, "mtriple": "x86_64-linux-gnu"}
    assert instruction in code_of(build(program(layer, ("uint8", (12, 64))), target), "asm")
