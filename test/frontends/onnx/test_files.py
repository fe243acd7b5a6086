"""Models as exporters and users leave them."""

import mmap

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nibble
from nibble.frontends.onnx.model import ImportOptions, load, load_unfitted
from nibble.graph import reference
from support.onnx_graphs import gaussian, ints, run, written

X = {"x": gaussian(2, 3)}
NEGATE = "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"


def test_stale_annotations_are_ignored():
    model = written("g (float[2, 3] x) => (int64[9] y) <float[7, 7] t> { t = Abs(x)  y = Neg(t) }")
    np.testing.assert_array_equal(run(model, X)[0], -abs(X["x"]), strict=True)


@pytest.mark.parametrize("imports", [[], [("ai.onnx", 13)], [("com.example", 99), ("", 13), ("ai.onnx.ml", 3)]])
def test_missing_and_unused_opset_imports(imports):
    model = written("g (float[2, 3, 4] x) => (y) { y = Softmax(x) }")
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports)
    np.testing.assert_allclose(run(model, {"x": gaussian(2, 3, 4)})[0].sum(-1), 1, 1e-6)


def test_unsorted_and_unused_nodes():
    model = written("g (float[2, 3] x) => (y) { y = Neg(t)  unused = vendor.Strange(x)  t = Abs(x) }")
    np.testing.assert_array_equal(run(model, X)[0], -abs(X["x"]))


def test_outputs_that_are_inputs_constants_or_repeats():
    model = written("g (float[2, 3] x) => (x, c, y, y) <float c = {2}> { y = Mul(x, c) }")
    x, c, y, again = run(model, X)
    assert (x.tolist(), c.tolist(), y.tolist()) == (X["x"].tolist(), 2, (X["x"] * 2).tolist())
    assert y.tolist() == again.tolist() and not np.shares_memory(y, again)


def test_lengths_come_from_the_options():
    model = written("g (float[batch, seq, ?, 4] x) => (y) { y = Neg(x) }")

    def lens(**options):
        return load(model, ImportOptions(**options)).inputs["x"].lens

    assert lens() == (1, 1, 1, 4)
    assert lens(default_dim_value=2, dim_params={"seq": 7}) == (2, 7, 2, 4)
    assert lens(map_input_dims={"x": [5, 6]}) == (5, 6)


def test_a_model_that_needs_real_lengths_works_once_it_has_them():
    model = written("g (float[1, 1, W] x) => (y) { y = MaxPool <kernel_shape = [3]> (x) }")
    with pytest.raises(nibble.Error, match='open lengths of "x" were taken to be 1'):
        load(model)
    assert load_unfitted(model, ImportOptions()).resized({"x": [1, 1, 5]}).module().outputs[0].lens == (1, 1, 3)


def test_values_remember_their_node():
    model = written("g (float[2, 3] x) => (y) { t = Abs(x)  [second] y = Neg(t) }")
    module = load(model).module()
    assert [value.origin for value in module.values[1:]] == ["t", "second"]
    assert module.output_names == ("y",)


def test_a_name_that_is_not_utf8():
    data = written(NEGATE.replace(" x", " @@").replace("(x)", "(@@)").replace("@@", "QQ")).SerializeToString()
    assert list(load(data.replace(b"QQ", b"Q\xff")).inputs) == ["Q\\xff"]


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (ml_dtypes.int4, [-8, 7, -1, 0, 3]),
        (ml_dtypes.uint4, [15, 0, 9]),
        (ml_dtypes.int2, [-2, 1, 0, -1, 1]),
        (ml_dtypes.float4_e2m1fn, [[0.5, -6, 3], [1.5, 0, -1], [2, 4, 6]]),
        (ml_dtypes.float4_e2m1fn, [[0.5, -6], [1.5, 0]]),
        (ml_dtypes.bfloat16, [1.5, -256]),
        (ml_dtypes.float8_e5m2, [0.25, -2]),
        (np.float16, [0.5, 3]),
        (np.bool_, [1, 0, 1]),
    ],
)
def test_initializers_of_every_width(dtype, values, raw):
    array = np.array(values).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    model = written("g () => (y) { y = Cast <to = 1> (w) }", opset=25)
    stored = numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", code, array.shape, array.flatten())
    model.graph.initializer.append(stored)
    assert run(model, {})[0].tolist() == values


def test_a_narrow_type_survives_a_view():
    model = written("g (int32[2] x) => (y) { t = Transpose(w)  n = CastLike(x, t)  y = Cast <to = 6> (n) }", opset=21)
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((2, 3), ml_dtypes.int4), "w"))
    assert run(model, {"x": np.int32([9, 3])})[0].tolist() == [-7, 3]


def test_a_sparse_initializer():
    model = written("g () => (y) { y = Neg(w) }")
    values, places = numpy_helper.from_array(np.float32([5, 6]), "w"), numpy_helper.from_array(ints(1, 2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    assert run(model, {})[0].tolist() == [[0, -5], [-6, 0]]


def with_external_weight(folder, count=4, **entries):
    """Writes a model that returns the last of `count` floats in an external file."""
    model = written("g () => (y) <int64 last = {-1}> { y = Gather(w, last) }")
    weight = model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[count])
    weight.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "weights.bin"} | entries).items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def result_of(path, **options):
    return reference.run(load(path, ImportOptions(**options)).module(), [])[0]


def test_external_data_past_2_gib_is_mapped_and_not_read(tmp_path):
    count = (3 << 30) // 4
    with (tmp_path / "weights.bin").open("wb") as sparse:
        sparse.seek(4 * (count - 1))
        sparse.write(np.float32(2.5).tobytes())
    module = load(with_external_weight(tmp_path, count)).module()
    owner = next(value.op.data for value in module.values if value.lens == (count,))
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    assert reference.run(module, []) == [2.5]


def test_external_data_at_an_odd_offset(tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"abc" + np.float32([1, 2, 3, 4]).tobytes() + b"rest")
    assert result_of(with_external_weight(tmp_path, offset=3, length=16)) == 4


def test_external_data_for_a_model_given_as_bytes(tmp_path):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "weights.bin")
    data = with_external_weight(tmp_path).read_bytes()
    assert result_of(data, external_data_path=tmp_path) == 4
    with pytest.raises(nibble.Error, match="give external_data_path"):
        load(data)


def test_a_download_cache_may_link_the_model_and_its_data_into_one_store(tmp_path):
    stored = with_external_weight(tmp_path / "blobs")
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "blobs" / "1f3a")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(stored)
    (snapshot / "weights.bin").symlink_to(tmp_path / "blobs" / "1f3a")
    assert result_of(snapshot / "model.onnx") == 4


@pytest.mark.parametrize("location", ["../outside.bin", "sub/../../outside.bin", "{root}/outside.bin", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "outside.bin")
    path = with_external_weight(tmp_path / "model", location=location.format(root=tmp_path))
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(nibble.Error, match="leaves the model's folder"):
        load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "does not exist"),
        ({"offset": 4}, "bytes 4 to 20 lie outside 'weights.bin', which has 16"),
        ({"offset": "four"}, "must be numbers"),
        ({"length": 8}, "take 16 bytes, but the tensor holds 8"),
    ],
)
def test_broken_external_data(tmp_path, entries, message):
    np.float32([1, 2, 3, 4]).tofile(tmp_path / "weights.bin")
    with pytest.raises(nibble.Error, match=f'initializer "w": .*{message}'):
        load(with_external_weight(tmp_path, **entries))
