"""Counting requests in bounded memory, and saving them."""

import csv
import stat
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dynshape._errors import ConfigError
from dynshape._serve.recorder import Recorder
from dynshape._tools.traffic import read_traffic
from dynshape._tools.traffic.cells import KnownDims
from tests.tuning.conftest import counts_of


def recorded(names, requests, **options):
    recorder = Recorder(names, **options)
    for sizes in requests:
        recorder.add(sizes)
    return recorder


def test_counts_each_combination():
    recorder = recorded(["batch", "length"], [(1, 12), (2, 0), (1, 12)])
    recorder.add((1, 12), 5)
    assert recorder.counts() == {(1, 12): 7, (2, 0): 1}


def test_copies_and_counts_are_independent():
    recorder = recorded(["length"], [(3,)])
    recorder.copy().add((4,))
    recorder.counts().clear()
    assert recorder.counts() == {(3,): 1}


def test_threads_lose_no_request():
    recorder = Recorder(["length"], capacity=64)

    def serve(thread):
        for size in range(2000):
            recorder.add((size + thread,))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert sum(recorder.counts().values()) == 16_000


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2**31)), min_size=1, max_size=60),
    st.integers(1, 20),
)
def test_a_full_record_rounds_up_but_keeps_its_total_and_maxima(requests, capacity):
    recorder = recorded(["batch", "length"], requests, capacity=capacity)
    counts = recorder.counts()
    assert len(counts) <= capacity
    assert recorder.exact == (len(set(requests)) <= capacity)
    if recorder.exact:
        assert counts == Counter(requests)
    real, kept = np.sort(requests, axis=0), np.sort(list(Counter(counts).elements()), axis=0)
    assert kept.shape == real.shape
    assert (kept >= real).all()
    assert (kept[-1] == real[-1]).all()


def test_rounding_is_slight_and_spares_the_dim_with_few_sizes():
    rng = np.random.default_rng(0)
    requests = np.column_stack([rng.integers(1, 4, 20_000), rng.integers(1, 480_000, 20_000)])
    counts = recorded(["batch", "samples"], map(tuple, requests.tolist()), capacity=4096).counts()
    kept = np.array(list(Counter(counts).elements()))
    assert kept[:, 0].sum() == requests[:, 0].sum()
    assert kept[:, 1].sum() < 1.01 * requests[:, 1].sum()


def test_the_saved_file_is_plain_csv(tmp_path):
    path = tmp_path / "traffic.csv"
    recorded(["batch_size", "input_ids:1"], [(2, 7), (1, 12), (1, 12)]).save(path)
    assert path.read_bytes() == b"batch_size,input_ids:1,count\n1,12,2\n2,7,1\n"


@given(st.lists(st.text(min_size=1, max_size=8), min_size=1, max_size=3, unique=True))
@example(["=1+1", "+a", "-a", "@a", "\t=a", "a;=b", 'a",=b', "a\n=b"])
@example(["count", "Count", "dynshape_format", "12", "'", "%41", "# a", "a", "A"])
@example(["nan", "NA", "None", "inf"])
@example(["sep=", "past + seq"])
@example(["batch size 2"])
def test_any_names_come_back_and_none_is_a_formula(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    requests = [(5,) * len(names), tuple(range(len(names)))]
    recorded(names, requests).save(path)

    for separator in ",;\t":
        with path.open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells)
    for known in KnownDims(), KnownDims(names, complete=True):
        traffic = read_traffic(path, known)
        assert traffic.names == tuple(names)
        assert counts_of(traffic) == Counter(requests)


def test_saving_again_replaces_the_file_and_keeps_its_mode(tmp_path):
    path = tmp_path / "traffic.csv"
    path.write_text("old")
    path.chmod(0o600)
    mode = stat.S_IMODE(path.stat().st_mode)
    recorded(["length"], [(3,)]).save(path)
    assert path.read_text() == "length,count\n3,1\n"
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["missing/traffic.csv", "folder"])
def test_a_failed_save_names_the_file_and_leaves_nothing(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError) as error:
        recorded(["length"], [(3,)]).save(tmp_path / name)
    assert error.value.filename == str(tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["folder"]


def test_a_record_without_requests_saves_but_cannot_be_tuned(tmp_path):
    Recorder(["length"]).save(tmp_path / "traffic.csv")
    with pytest.raises(ConfigError, match="found no sizes"):
        read_traffic(tmp_path / "traffic.csv", KnownDims())
