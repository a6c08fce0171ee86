"""I/O binding gives what onnxruntime's gives, at real sizes."""

import gc
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from tests.runtime.kit import CPU, WEBGPU, need, options, parse

MODEL = parse(
    """g (float[n, 2] x) => (float[n, 2] y, float[1, 2] total) <int64[1] rows = {0}> {
        y = Softmax<axis=0>(x) total = ReduceSum(x, rows) }"""
).SerializeToString()


def padded(provider=CPU):
    return dynshape.InferenceSession(MODEL, providers=[provider], dims={"n": 8})


def plain():
    return ort.InferenceSession(MODEL, options(intra_op_num_threads=1), [CPU])


def rows(count):
    return np.random.default_rng(count).standard_normal((count, 2), np.float32)


def by_arrays(session, x):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("total")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    vector = binding.get_outputs_as_ortvaluevector()
    return [*binding.copy_outputs_to_cpu(), binding.get_outputs()[1].numpy().copy(), len(vector)]


def by_pointers(session, x):
    binding, y = ort.IOBinding(session), np.zeros_like(x)  # As Optimum makes it.
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    gc.collect()
    x *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [y]


def by_values(session, x):
    binding = session.io_binding()
    given, total = map(ort.OrtValue.ortvalue_from_numpy, (x, rows(1)))
    binding.bind_output("y")
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", given)
    binding.bind_ortvalue_output("total", total)
    results = []
    for _ in range(2):
        session.run_with_iobinding(binding, ort.RunOptions())
        results += [total.numpy().copy(), *binding.copy_outputs_to_cpu()]
        given.update_inplace(x + 1)
    return results


@pytest.mark.parametrize("use", [by_arrays, by_pointers, by_values])
def test_a_binding_works_as_in_onnxruntime(use):
    ours, theirs = padded(), plain()
    for count in (7, 3, 8):
        for got, expected in zip(use(ours, rows(count)), use(theirs, rows(count)), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-6, strict=True)
    assert ours.stats().compiles == 1
    assert type(ort.IOBinding(theirs)) is ort.IOBinding


def test_importing_dynshape_leaves_onnxruntimes_binding_alone():
    program = "import dynshape, onnxruntime; assert '__new__' not in vars(onnxruntime.IOBinding)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_values_on_webgpu_go_in_and_come_out():
    session, x = padded(need(WEBGPU)), rows(5)
    given = ort.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32, "webgpu")
    given.update_inplace(x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", given)
    binding.bind_output("y", "webgpu")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "webgpu"
    np.testing.assert_allclose(binding.copy_outputs_to_cpu(), plain().run(["y"], {"x": x}), 1e-4)


def test_mistakes_are_named_and_write_nothing():
    session, total, y = padded(), np.zeros((1, 2), np.float32), np.zeros((8, 2), np.float32)
    binding = session.io_binding()
    with pytest.raises(ValueError, match="Invalid input name: z"):
        binding.bind_cpu_input("z", y)
    binding.bind_cpu_input("x", rows(3))
    with pytest.raises(dynshape.ConfigError, match="No output is bound"):
        session.run_with_iobinding(binding)
    for name, array in (("total", total), ("y", y)):
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
    with pytest.raises(dynshape.ShapeError, match=r"y is float32\[3, 2\].*float32\[8, 2\]"):
        session.run_with_iobinding(binding)
    assert not total.any() and not y.any()
    with pytest.raises(dynshape.ConfigError, match="another session's"):
        session.run_with_iobinding(plain().io_binding())
