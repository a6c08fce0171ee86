"""A thousands separator never silently turns one size into two."""

import pytest

import dynshape
from tests.rules.cases import Case

MODEL = Case("float[b,s] x", "Relu(x)").model.SerializeToString()


@pytest.mark.parametrize(
    "size", ["1,024", "64,2,048", "10,000", "1,048,576", "[4,096]", "auto:1,024", "1.024", "1 024"]
)
def test_in_dims(size):
    for dims in (f"s={size}", {"s": size}):
        with pytest.raises(dynshape.ConfigError, match="thousands separator"):
            dynshape.analyze(MODEL, dims)


def test_in_a_combination():
    with pytest.raises(dynshape.ConfigError, match="thousands separator"):
        dynshape.InferenceSession(MODEL, buckets=["b=1,s=1,024"])


@pytest.mark.parametrize(
    "variables",
    [
        {"DYNSHAPE_DIMS": "s=1,024"},
        {"ORT_MIGRAPHX_COMPILE_BATCHES": "1,024"},
        {"ORT_MIGRAPHX_MAX_DYNAMIC_BATCH": "1,024"},
        {"ORT_MIGRAPHX_STATIC_PAD_SEQ": "1", "ORT_MIGRAPHX_STATIC_PAD_SEQ_LEN": "1,024"},
        {
            "ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX": "0,1",
            "ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE": "1,024",
        },
    ],
)
def test_in_the_environment(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(dynshape.ConfigError, match="thousands separator"):
        dynshape.InferenceSession(MODEL)


@pytest.mark.parametrize(("text", "whole"), [("8,192", 8192), ("512,32,768", 32768)])
def test_a_list_that_spells_a_power_of_two_is_warned_of(text, whole):
    with pytest.warns(dynshape.DynshapeWarning, match=f"For one, write {whole}"):
        dynshape.analyze(MODEL, f"s={text}")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["1,128", "64,128,256", "8, 192", "1,1024", "08,16"])
def test_an_ordinary_list_is_read_as_one(text):
    sizes = dynshape.analyze(MODEL, f"s={text}").buckets["s"]
    assert list(sizes) == sorted(map(int, text.split(",")))
