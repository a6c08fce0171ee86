"""Loading a model, and giving it back to onnxruntime unchanged in meaning."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from dynshape._errors import ConfigError
from dynshape._model import load_model
from dynshape._model import model as model_module
from dynshape._model.external import is_external, point
from dynshape._runtime.compiling import reference
from tests.runtime.kit import CPU, mlp, parse, posix_only

LARGE = {"width": 1100, "layers": 1}  # Its file is mapped instead of read.


def save(model, path, external=False):
    copy = model_module.copy_of(model)
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}.weights")
    return path


def assert_runs_like(model, original, x):
    (expected,) = ort.InferenceSession(original.SerializeToString(), providers=[CPU]).run(
        ["y"], {"x": x}
    )
    (result,) = reference(model, model.proto)(["y"], {"x": x}, None)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("size", [{"width": 32}, LARGE])
def test_every_kind_of_source_gives_the_same_model(tmp_path, size):
    original = mlp(**size)
    sources = [
        original,
        original.SerializeToString(),
        str(save(original, tmp_path / "inside.onnx")),
        save(original, tmp_path / "outside.onnx", external=True),
    ]
    models = [load_model(source) for source in sources]
    assert len({model.fingerprint for model in models}) == 1
    for model in models:
        assert model.proto.ByteSize() < 1000
        weight = numpy_helper.to_array(original.graph.initializer[0])
        np.testing.assert_array_equal(model.array("w0"), weight)
        assert_runs_like(model, original, np.ones((2, size["width"]), np.float32))
    assert original == mlp(**size)


def test_the_fingerprint_follows_each_weight_and_the_graph():
    models = [mlp(**LARGE) for _ in range(4)]
    for model, position in zip(models, (0, -1), strict=False):
        data = bytearray(model.graph.initializer[0].raw_data)
        data[position] ^= 1
        model.graph.initializer[0].raw_data = bytes(data)
    models[2].graph.node[1].op_type = "Relu"
    assert len({load_model(model).fingerprint for model in models}) == 4


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "INT64", "BOOL", "INT4", "STRING"])
def test_weights_of_any_type_read_back(kind):
    values = [b"word"] * 4001 if kind == "STRING" else [1, 0] * 2000 + [1]
    tensor = helper.make_tensor("w", getattr(TensorProto, kind), [4001], values)
    model = parse("g (float[n] x) => (int64[1] y) { y = Shape(w) }", '"": 21')
    model.graph.initializer.append(tensor)
    np.testing.assert_array_equal(load_model(model).array("w"), numpy_helper.to_array(tensor))


def test_constants_become_initializers_and_nodes_are_sorted():
    original = parse(
        """g (float[n] x) => (float[n] y) {
            y = Mul(h, two)
            h = Add(x, one)
            one = Constant<value_float=1.0>()
            two = Constant<value=float[1] {2}>()
        }"""
    )
    model = load_model(original)
    assert [node.op_type for node in model.proto.graph.node] == ["Add", "Mul"]
    assert_runs_like(model, original, np.arange(3, dtype=np.float32))


def test_nested_functions_are_inlined_with_their_defaults():
    original = parse(
        """g (float[n] x) => (float[n] y) { y = local.Outer(x) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer (a) => (b) { h = local.Inner(a) b = local.Inner<slope=0.25>(h) }
        <domain: "local", opset_import: ["": 17]>
        Inner <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        '"": 17, "local": 1',
    )
    model = load_model(original)
    assert [node.op_type for node in model.proto.graph.node] == ["LeakyRelu"] * 2
    (result,) = reference(model, model.proto)(["y"], {"x": np.array([-8], np.float32)}, None)
    assert result == [-1]


def test_saving_is_self_contained_where_it_fits(tmp_path, monkeypatch):
    original = mlp(width=32)
    model = load_model(save(original, tmp_path / "source.onnx", external=True))
    model.save(model.proto, tmp_path / "one.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(model_module, "_PROTOBUF_LIMIT", 1000)
        model.save(model.proto, tmp_path / "two.onnx")
    for name, external in (("one.onnx", False), ("two.onnx", True)):
        stored = onnx.load(tmp_path / name, load_external_data=False)
        assert is_external(stored.graph.initializer[0]) == external
        assert_runs_like(load_model(tmp_path / name), original, np.ones((2, 32), np.float32))


@posix_only
@pytest.mark.parametrize("external", [False, True])
def test_files_that_are_replaced_after_loading_do_not_matter(tmp_path, external):
    (tmp_path / "new").mkdir()
    model = load_model(save(mlp(**LARGE), tmp_path / "model.onnx", external))
    save(mlp(**LARGE, seed=1), tmp_path / "new" / "model.onnx", external)
    for path in (tmp_path / "new").iterdir():
        path.replace(tmp_path / path.name)
    assert_runs_like(model, mlp(**LARGE), np.ones((2, LARGE["width"]), np.float32))


def test_a_file_that_is_rewritten_after_loading_is_refused(tmp_path):
    path = save(mlp(**LARGE), tmp_path / "model.onnx")
    os.utime(path, (0, 0))
    model = load_model(path)
    save(mlp(**LARGE, seed=1), path)
    with pytest.raises(ConfigError, match="rewritten"):
        model.serialize(model.proto)


@posix_only
def test_a_hugging_face_snapshot_of_links_loads(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    save(mlp(**LARGE), tmp_path / "blobs" / "model.onnx", external=True)
    for index, path in enumerate(list((tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / path.name).symlink_to(path.rename(path.with_name(str(index))))
    model = load_model(tmp_path / "snapshot" / "model.onnx")
    assert_runs_like(model, mlp(**LARGE), np.ones((2, LARGE["width"]), np.float32))


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ({"location": "absent"}, "no such file"),
        ({"location": "../outside"}, "outside the model's folder"),
        ({"location": "data", "offset": 1}, "download the file again"),
        ({"location": "data", "length": 8}, "needs 4096 bytes"),
        ({"location": "data", "offset": "x"}, "'w0'"),
    ],
)
def test_bad_external_data_is_explained(tmp_path, reference, words):
    (tmp_path / "model").mkdir()
    for path in (tmp_path / "outside", tmp_path / "model" / "data"):
        path.write_bytes(bytes(4096))
    model = mlp(width=32, layers=1)
    point(model.graph.initializer[0], **reference)
    (tmp_path / "model" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ConfigError, match=words):
        load_model(tmp_path / "model" / "model.onnx")
    with pytest.raises(ConfigError, match="Pass the model's path"):
        load_model(model)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("absent.onnx", "cannot be read"),
        (".", "cannot be read"),
        (None, "must be a path"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x14\0\0\0ORTM", "onnxruntime's own format"),
        (parse("g (float x) => (float y) { a = Neg(y) y = Neg(a) }"), "cycle"),
    ],
)
def test_what_is_not_a_model_is_explained(source, words):
    with pytest.raises(ConfigError, match=words):
        load_model(source)


@given(st.integers(0, 400), st.integers(0, 255), st.integers(0, 2000))
def test_a_damaged_model_loads_or_raises_a_config_error(position, value, length):
    data = bytearray(mlp(width=17, layers=1).SerializeToString())
    data[position - 150] = value
    for damaged in (data, data[:length]):
        try:
            assert load_model(damaged).fingerprint
        except ConfigError as error:
            assert "model" in str(error).lower() or "tensor" in str(error)
