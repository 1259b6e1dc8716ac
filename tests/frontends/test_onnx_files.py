"""Files and models that are missing, damaged or malformed get an error that names the cause."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_identical, bfloat16, compiled, noise, one_node, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.cli import main

WEIGHTS = noise(4, 8, dtype="bfloat16")


def product():
    return parse("(bfloat16[2, 4] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS)


def with_external_data(folder, location="weights.bin", **fields):
    """The path of a model whose weights are said to lie at `location`."""
    model = product()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def nested_ifs(depth):
    body = "Relu(x)"
    for level in range(depth):
        then, otherwise = f"a{level}", f"b{level}"
        body = f"""If<then_branch = t () => ({then}) {{ {then} = {body} }},
                      else_branch = e () => ({otherwise}) {{ {otherwise} = Neg(x) }}>(c)"""
    return parse(f"(float[2] x, bool c) => (y) {{ y = {body} }}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (product().SerializeToString()[:-40], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
    ],
    ids=["empty", "truncated", "lfs", "html", "no graph"],
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(dp.Error, match=f"model.onnx: .*{cause}"):
        dp.from_onnx(tmp_path / "model.onnx")


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(dp.Error, match=r"absent\.onnx: there is no such file"):
        dp.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(dp.Error, match="not a file"):
        dp.from_onnx(str(tmp_path))


@pytest.mark.parametrize("source", [None, 3, b"model.onnx", onnx.GraphProto()])
def test_a_source_that_is_neither_path_nor_model(source):
    with pytest.raises(dp.Error, match="an ONNX path or ModelProto"):
        dp.from_onnx(source)


def test_external_data_is_read_from_its_offset(tmp_path):
    path = with_external_data(tmp_path, offset=6, length=WEIGHTS.nbytes)
    (tmp_path / "weights.bin").write_bytes(b"before" + WEIGHTS.tobytes() + b"after")
    assert_identical(compiled(path)({"x": np.eye(2, 4, dtype=bfloat16)}), [WEIGHTS[:2]])


def test_external_data_in_a_hugging_face_cache(tmp_path):
    blob = with_external_data(tmp_path / "blobs")
    (tmp_path / "blobs/3fa1").write_bytes(WEIGHTS.tobytes())
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "weights.bin").symlink_to(tmp_path / "blobs/3fa1")
    run = compiled(snapshot / "model.onnx")
    assert_identical(run({"x": np.eye(2, 4, dtype=bfloat16)}), [WEIGHTS[:2]])


def test_missing_external_data(tmp_path):
    with pytest.raises(dp.Error, match=r"'w', 'weights\.bin', is missing"):
        dp.from_onnx(with_external_data(tmp_path))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "too short"),
        ({"length": 2**50}, "too short"),
        ({"offset": -1}, "too short"),
        ({"length": 10}, r"does not make bfloat16\[4, 8\]"),
        ({"offset": "start"}, "does not make"),
    ],
)
def test_short_external_data(tmp_path, fields, cause):
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes()[:-2])
    with pytest.raises(dp.Error, match=cause):
        dp.from_onnx(with_external_data(tmp_path, **fields))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, way):
    outside = tmp_path / "weights.bin"
    outside.write_bytes(WEIGHTS.tobytes())
    location = {"relative": "../weights.bin", "absolute": outside, "link": "link.bin"}[way]
    path = with_external_data(tmp_path / "model", location)
    (tmp_path / "model/link.bin").symlink_to(outside)
    with pytest.raises(dp.Error, match="outside the model's folder"):
        dp.from_onnx(path)


def test_external_data_of_a_model_without_a_path(tmp_path):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    with pytest.raises(dp.Error, match="pass the model's path"):
        dp.from_onnx(model)


@pytest.mark.parametrize("shape", [(2**20, 2**20), (2**62, 2**62), (4, -8)])
@pytest.mark.parametrize(
    "data",
    [
        {"data_type": TensorProto.BFLOAT16, "raw_data": bytes(64)},
        {"data_type": TensorProto.BFLOAT16, "int32_data": [0] * 32},
        {"data_type": TensorProto.INT4, "raw_data": bytes(16)},
        {"data_type": TensorProto.FLOAT},
    ],
    ids=["raw", "listed", "packed", "none"],
)
def test_a_header_that_claims_more_data_than_there_is(shape, data):
    model = product()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w", dims=shape, **data))
    with pytest.raises(dp.Error, match="the tensor 'w'"):
        dp.from_onnx(model)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (y) { a = Add(x, y) y = Relu(a) }", "cycle: 'a' -> 'y' -> 'a'"),
        ("(float[2] x) => (y) { y = Add(x, y) }", "cycle"),
        ("(float[2] x) => (y) { y = Add(x, z) }", "nothing defines the tensor 'z'"),
        ("(float[2] x) => (y) { a = Relu(x) }", "nothing defines the tensor 'y'"),
        ("(float[2] x) => (y) { y = Relu(x) y = Neg(x) }", "two nodes compute the tensor 'y'"),
        ("(float[2] x) => (y) { y = Rellu(x) }", r"'y' \(Rellu of float32\).*no such op"),
        ("(float[2] x) => (y) { y = com.acme.Relu(x) }", "the domain 'com.acme'"),
        ("(float[2] x) => (y) { y = Relu<slope = 1>(x) }", "the attribute 'slope' is unknown"),
        ("(float[2] x) => (y) { y = Cast(x) }", "the attribute 'to' is missing"),
        ("(float[2] x) => (y) { y = Softmax<axis = 3>(x) }", "has no axes"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", "do not broadcast"),
        ("(float[2] x, double[2] z) => (y) { y = Add(x, z) }", "'x'.*float32.*'z'.*float64"),
        ("(float[2] x) => (double[2] y) { y = Relu(x) }", "declared as float64"),
        ("(float[] x) => (y) { y = Relu(x) }", "give its shape with shapes="),
        ("(seq(float[2]) x) => (y) { y = SequenceLength(x) }", "'x' must be a tensor"),
        ("(float[2] x) => (y) { y = RandomUniformLike(x) }", "RandomUniformLike of float32"),
    ],
)
def test_a_malformed_graph(text, cause):
    with pytest.raises(dp.Error, match=cause):
        dp.from_onnx(parse(text))


def test_a_refusal_lists_every_unsupported_op():
    model = parse("""(float[2] x, bool c) => (y) {
            a = Rellu(x)  b = Celu(a)  d = local.noisy(b)  e = Rellu(d)
            y = If<then_branch = t () => (p) { p = com.acme.Relu(e) },
                   else_branch = e () => (q) { q = Neg(e) }>(c)
        }
        <domain: "local", opset_import: ["": 21]> noisy (a) => (b) { b = Bernoulli(a) }
        <domain: "local", opset_import: ["": 21]> uncalled (a) => (b) { b = Other(a) }""")
    with pytest.raises(dp.Error, match=r"ops are 'Rellu', 'Bernoulli', 'com\.acme\.Relu'$"):
        dp.from_onnx(model)


def test_nodes_may_stand_in_any_order():
    run = compiled(parse("(int32[2] x) => (y) { y = Neg(a) a = Abs(x) }"))
    assert_identical(run({"x": np.int32([1, -2])}), [np.int32([-1, -2])])


def test_subgraphs_may_be_nested_up_to_the_limit():
    feeds = {"x": np.float32([1, -1]), "c": np.array(True)}
    assert_identical(compiled(nested_ifs(16))(feeds), [np.float32([1, 0])])
    with pytest.raises(dp.Error, match="nested more than 16 deep"):
        dp.from_onnx(nested_ifs(17))


def test_a_function_that_calls_itself():
    model = parse("""(float[2] x) => (y) { y = local.again(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        again (a) => (b) { b = local.again(a) }""")
    with pytest.raises(dp.Error, match="nested more than 16 deep"):
        dp.from_onnx(model)


@pytest.mark.parametrize("name", ["STRING", "COMPLEX64", "FLOAT8E4M3FN", "INT4"])
def test_types_that_tvm_cannot_hold(name):
    code = getattr(TensorProto, name)
    as_input = one_node("Identity", {"x": noise(2)})
    as_input.graph.input[0].type.tensor_type.elem_type = code
    as_constant = one_node("Identity", {}, inputs=["w"])
    as_constant.graph.initializer.append(
        helper.make_tensor("w", code, [1], ["a" if name == "STRING" else 1])
    )
    for model in as_input, as_constant, one_node("Cast", {"x": noise(2)}, to=code):
        with pytest.raises(dp.Error, match="which TVM cannot hold"):
            dp.from_onnx(model)


@pytest.mark.parametrize("opset", [0, 1000])
def test_an_opset_that_is_unknown(opset):
    with pytest.raises(dp.Error, match=f"the opset is {opset}"):
        dp.from_onnx(one_node("Relu", {"x": noise(2)}, opset=opset))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": (1, 4)}, r"names 'z', but the inputs are .*'x'"),
        ({"x": (1, 5)}, r"gives \(1, 5\) for the input 'x'"),
        ({"x": (1,)}, r"gives \(1,\) for the input 'x'"),
        ({"x": (1, 4), "b": (2, 4)}, r"gives \(2, 4\) for the input 'b'"),
        ({"x": (-1, 4)}, "a list of sizes"),
        ([(1, 4)], "must be a dict"),
        ({"batch": 1}, "and their dimensions 'n'"),
        ({"n": (1, 4)}, "'n' takes one size"),
        ({"n": -1}, "'n' takes one size"),
        ({"n": 2, "x": (1, 4)}, r"gives \(1, 4\) for the input 'x'"),
    ],
)
def test_shapes_that_do_not_suit_the_model(shapes, cause):
    model = parse("(float[n, 4] x, float[n, 4] b) => (y) { y = Add(x, b) }")
    with pytest.raises(dp.Error, match=cause):
        dp.from_onnx(model, shapes)


@pytest.mark.parametrize("read", [lambda model: model, dp.from_onnx], ids=["onnx", "module"])
def test_shapes_takes_the_name_of_a_dimension(read):
    source = read(parse("(float[batch, n] x, float[batch, 1] b) => (y) { y = Add(x, b) }"))
    run = compiled(source, shapes={"batch": 2})
    x, b = noise(2, 5), noise(2, 1)
    assert_identical(run({"x": x, "b": b}), [x + b])
    with pytest.raises(dp.Error, match="takes the shape"):
        run({"x": x[:1], "b": b[:1]})


def damaged(content, random):
    content = bytearray(content)
    for _ in range(random.integers(1, 4)):
        start, noise = random.integers(len(content)), random.bytes(1)
        flipped = bytes([content[start] ^ 1 << random.integers(8)])
        replacement = [flipped, flipped, flipped, noise, b"", noise * 2][random.integers(6)]
        content[start : start + 1] = replacement
    return content


def in_the_command(path):
    status = main(["convert", str(path), "-o", f"{path}.out", "--precision", "bfloat16"])
    if status:
        raise dp.Error(f"the status is {status}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "count"),
    [
        (dp.from_onnx, 600),
        (dp.to_onnx, 150),
        (in_the_command, 60),
        pytest.param(dp.explain, 1000, marks=pytest.mark.slow),
        pytest.param(in_the_command, 3000, marks=pytest.mark.slow),
    ],
)
def test_damaged_bytes_give_a_model_or_an_error(tmp_path, call, count):
    text = """(bfloat16[n, 2, 4, 4] x, bool c) => (y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, w)
        b = MaxPool<kernel_shape = [2, 2]>(a)
        d = Pad<mode = "reflect">(b, pads)
        e = Reshape(d, shape)
        f = Transpose<perm = [0, 2, 1]>(e)
        g = Gather<axis = 1>(f, index)
        y = If<then_branch = t () => (p) { p = Softmax<axis = -1>(g) },
               else_branch = e () => (q) { q = Mul(g, g) }>(c)
    }"""
    constants = {"pads": [0, 0, 1, 0, 0, 0, 0, 1], "shape": [0, 2, -1], "index": [0, 3]}
    model = parse(text, 11, w=noise(2, 2, 3, 3, dtype="bfloat16"), **constants)
    content = model.SerializeToString()
    random, path, imported = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for _ in range(count):
        path.write_bytes(damaged(content, random))
        with contextlib.suppress(dp.Error):
            call(path)
            imported += 1
    assert 0 < imported < count
