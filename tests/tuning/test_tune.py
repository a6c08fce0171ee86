"""`tune` without a model: its arguments, its report and its refusals."""

import pydoc_data.topics
import shlex
from collections import Counter

import numpy as np
import pytest

from dynshape._config.settings import from_argument
from dynshape._errors import ConfigError, DynshapeWarning
from dynshape._tools.tune import tune
from dynshape._tools.tune.tuning import as_json
from tests.conftest import download

LENGTHS = [9, 10, 12, 12, 60, 64]
REQUESTS = {"batch": [1, 1, 1, 1, 3, 4], "length": LENGTHS}


@pytest.mark.parametrize(
    "sizes",
    [LENGTHS, np.array(LENGTHS, np.uint8), np.array(LENGTHS, np.float16), Counter(LENGTHS)],
)
def test_sizes_in_memory(sizes):
    tuning = tune(sizes, buckets=2)
    assert tuning.dims == {"size": [12, 64]}
    assert tuning.waste == pytest.approx((4 * 12 + 2 * 64) / sum(LENGTHS))


def test_a_file_and_columns_agree(saved):
    columns = {"length": iter([3, 5, 9]), "count": [1, 100, 1]}
    assert tune(saved("length,count\n3,1\n5,100\n9,1\n"), buckets=2) == tune(columns, buckets=2)


def test_spare_buckets_are_not_used():
    tuning = tune([0, 7, 7], buckets=100)
    assert (tuning.dims, tuning.waste) == ({"size": [1, 7]}, 1.0)


@pytest.mark.parametrize("maximum", ["auto:512", 512])
@pytest.mark.parametrize("sizes", [LENGTHS, {"Length": LENGTHS}])
def test_a_maximum_is_the_last_bucket_and_names_the_dim(sizes, maximum):
    assert tune(sizes, buckets=3, dims={"length": maximum}).dims == {"length": [12, 64, 512]}


def test_requests_above_the_maximum_warn():
    with pytest.warns(DynshapeWarning, match="maximum of 60 in 1 of 6 requests"):
        assert tune(LENGTHS, buckets=2, dims="length=auto:60").dims == {"length": [12, 60]}


@pytest.mark.parametrize("sizes", [REQUESTS, {"length": LENGTHS}])
def test_fixed_dims_are_kept_and_share_the_budget(sizes):
    assert tune(sizes, buckets=5, dims="batch=1,8").dims == {"length": [12, 64], "batch": [1, 8]}


def test_a_single_size_fixes_a_dim_when_another_can_be_tuned():
    assert tune(REQUESTS, buckets=2, dims={"batch": 4}).dims == {"length": [12, 64], "batch": [4]}


@pytest.mark.parametrize("setting", ["exact", "length + 1"])
def test_dims_without_buckets_pass_through(setting):
    tuning = tune(REQUESTS, buckets=2, dims={"batch": setting})
    assert tuning.dims == {"length": [12, 64], "batch": setting}


def test_multiples():
    assert tune(REQUESTS, buckets=4, multiple_of=8).dims == {"batch": [8], "length": [16, 64]}
    tuning = tune(REQUESTS, buckets=4, multiple_of={"length": 8})
    assert tuning.dims == {"batch": [1, 4], "length": [16, 64]}
    tuning = tune(LENGTHS, buckets=2, multiple_of=50, dims="length=auto:77")
    assert tuning.dims == {"length": [50, 77]}


def test_the_report_compares_with_the_usual_choices():
    tuning = tune({"length": LENGTHS}, buckets=3, dims="length=auto:100")
    assert as_json(tuning) == {
        "dims": {"length": [12, 64, 100]},
        "options": "--dim length=12,64,100",
        "requests": 6,
        "cost": "size",
        "buckets": 3,
        "waste": 176 / 167,
        "baselines": {
            "powers_of_two": {"buckets": 3, "waste": 192 / 167},
            "maximum": {"buckets": 1, "waste": 600 / 167},
        },
    }
    lines = [" ".join(line.split()) for line in str(tuning).splitlines()]
    assert lines[0] == "--dim length=12,64,100"
    assert {"tuned 3 1.05", "powers of two 3 1.15", "maximum 1 3.59"} <= set(lines)


@pytest.mark.parametrize("name", ["input_ids:1", "past + 1", "it's $HOME", "a=b"])
def test_the_options_survive_a_shell(name):
    option, value = shlex.split(as_json(tune({name: LENGTHS}, buckets=2))["options"])
    (setting,) = from_argument(value)
    assert (option, setting.key, setting.buckets.sizes) == ("--dim", name, (12, 64))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (LENGTHS, {"buckets": None}, "say what to tune for"),
        (LENGTHS, {"buckets": 0}, "buckets must be a whole number from 1"),
        (LENGTHS, {"buckets": 2.5}, "buckets must be a whole number from 1"),
        (LENGTHS, {"buckets": 10**9}, "buckets must be a whole number from 1"),
        (LENGTHS, {"max_waste": 0.2}, "write 1.2"),
        (LENGTHS, {"max_waste": float("nan")}, "at least 1"),
        (LENGTHS, {"max_waste": 1.01}, "needs more than 2 .*wastes 1.05"),
        (LENGTHS, {"max_waste": 1.1, "multiple_of": 64}, "alone waste 2.299"),
        (LENGTHS, {"multiple_of": 0}, "multiple_of must be"),
        (LENGTHS, {"measure": True}, "needs a model"),
        (LENGTHS, {"dims": {1: 512}}, "not an axis number"),
        (LENGTHS, {"dims": "height=auto:99;width=auto:99"}, "could be of height or width"),
        (REQUESTS, {"multiple_of": {"lenght": 8}}, "'lenght'.*batch, length"),
        (REQUESTS, {"dims": "batch=1,2,4"}, "already make 3"),
        (REQUESTS, {"dims": "batch=exact;length=16,64"}, "nothing to tune"),
        (REQUESTS, {"dims": "width=auto"}, "no sizes for it"),
        ([], {}, "no requests"),
        ([3, -1], {}, "item 1 is -1"),
        ([3, 1.5], {}, "item 1 is 1.5"),
        ([3, float("nan")], {}, "item 1 is nan"),
        ([2**31], {}, "no bucket can be above"),
        (["3"], {}, "whole numbers"),
        (None, {}, "whole numbers"),
        ([(1, 2)], {}, "one list for each"),
        ({"a": [1], "b": [1, 2]}, {}, "a has 1, b has 2"),
    ],
)
def test_refusals(sizes, options, message):
    with pytest.raises(ConfigError, match=message):
        tune(sizes, **{"buckets": 2, **options})


@pytest.mark.download
def test_six_buckets_beat_powers_of_two_on_text_they_have_not_seen():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    lengths = [len(tokenizer.encode(text)) for text in paragraphs if len(text.split()) >= 3]
    seen, unseen = np.array_split(np.random.default_rng(0).permutation(lengths), 2)

    tuned = np.array(tune(seen, buckets=6, dims="length=auto:512").dims["length"])
    powers = 2 ** np.arange(4, 10)
    for half in seen, unseen:
        assert tuned[tuned.searchsorted(half)].sum() < powers[powers.searchsorted(half)].sum()
