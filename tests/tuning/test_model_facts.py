"""How a model's dims and timings steer tuning. Both are made up here, so results are exact."""

from contextlib import nullcontext

import pytest

from dynshape._errors import ConfigError, ShapeError
from dynshape._tools import tune as api
from dynshape._tools.tune import measure, tune
from dynshape._tools.tune.scope import ModelDims
from dynshape._tools.tune.tuning import as_json

LENGTHS = [9, 10, 12, 12, 60, 64]
ENCODER = {"batch_size": "safe", "length": "repaired"}


@pytest.fixture
def model(monkeypatch):
    def model(verdicts=ENCODER, seconds=None, **facts):
        monkeypatch.setattr(api, "analyze", lambda model, dims: ModelDims(verdicts, **facts))
        monkeypatch.setattr(api, "InferenceSession", lambda model, **options: nullcontext())
        monkeypatch.setattr(measure, "_time", lambda session, sizes: seconds(**sizes))
        return b"model"

    return model


def test_a_bare_list_is_of_the_dim_that_is_not_a_batch(model):
    assert tune(LENGTHS, buckets=2, model=model()).dims == {"length": [12, 64]}
    tuning = tune([1, 1, 3], buckets=2, model=model(), dims="batch_size=auto")
    assert tuning.dims == {"batch_size": [1, 3]}


def test_the_limit_ends_auto_and_bounds_multiples(model):
    limited = model(limits={"length": 77})
    assert tune(LENGTHS, buckets=3, model=limited, dims="length=auto").dims["length"][-1] == 77
    assert tune(LENGTHS, buckets=2, model=limited, multiple_of=50).dims == {"length": [50, 77]}


@pytest.mark.parametrize(
    "facts",
    [
        {"verdicts": {"length": "safe", "other": "unpadded"}},
        {"verdicts": {"length": "safe"}, "follows": {"other": "length + 1"}},
    ],
)
def test_dims_that_take_no_buckets_spend_no_budget(model, facts):
    sizes = {"length": LENGTHS, "other": [length + 1 for length in LENGTHS]}
    assert tune(sizes, buckets=2, model=model(**facts)).dims == {"length": [12, 64]}


@pytest.mark.parametrize(
    ("facts", "dims", "message"),
    [
        ({"verdicts": {}}, None, "no dynamic dims"),
        ({"verdicts": {"length": "unpadded"}}, None, "cannot be padded along length"),
        ({"verdicts": {"height": "safe", "width": "safe"}}, None, "height or width"),
        ({}, "seq=auto:64", "no dim 'seq'; use one of batch_size, length"),
        ({"limits": {"batch_size": 4}}, "batch_size=1,8", "at most 4"),
    ],
)
def test_refusals(model, facts, dims, message):
    with pytest.raises(ConfigError, match=message):
        tune(LENGTHS, buckets=2, model=model(**facts), dims=dims)


def test_no_bucket_is_spent_where_padding_takes_no_time(model):
    sizes = {8: 100, 64: 5, 128: 5}
    flat_to_64 = model(seconds=lambda length: max(length, 64) / 1000)
    assert tune(sizes, buckets=2, model=flat_to_64).dims == {"length": [8, 128]}
    tuning = tune(sizes, buckets=2, model=flat_to_64, measure=True)
    assert tuning.dims == {"length": [64, 128]}
    assert tuning.waste == pytest.approx(1, abs=0.01)
    assert as_json(tuning)["baselines"]["maximum"]["seconds"] == pytest.approx(0.128, rel=0.01)
    assert "mean ms" in str(tuning)


@pytest.mark.parametrize(("batches", "compiles"), [([1] * 500, 12), (range(1, 501), 36)])
def test_few_sizes_are_measured_with_progress(model, capsys, batches, compiles):
    measured = []

    def seconds(batch_size, length):
        measured.append((batch_size, length))
        return batch_size * length

    sizes = {"batch_size": batches, "length": range(1, 501)}
    tuning = tune(sizes, buckets=4, model=model(seconds=seconds), measure=True, progress=True)
    assert len(measured) <= compiles
    assert tuning.waste == pytest.approx(tune(sizes, buckets=4).waste)
    printed = capsys.readouterr()
    assert "measuring" in printed.err
    assert not printed.out


def test_sizes_that_the_model_rejects_are_passed_over(model):
    def seconds(length):
        if length < 10:
            raise ShapeError("too short")
        return length

    picky = model(seconds=seconds)
    assert tune(LENGTHS, buckets=2, model=picky, measure=True).dims == {"length": [12, 64]}
    with pytest.raises(ConfigError, match="none of the sizes to measure: too short"):
        tune([3, 4], buckets=2, model=picky, measure=True)
