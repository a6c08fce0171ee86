"""The size cap, and `dynshape cache`."""

import argparse
import json
import os
import time
from datetime import timedelta

import pytest

from dynshape._cli import cache as command
from dynshape._errors import ConfigError, DynshapeWarning
from dynshape._runtime.cache import list_cache, prune_cache
from dynshape._runtime.cache.cache import Cache
from dynshape._runtime.cache.entry import LAYOUT, record_of
from dynshape._runtime.cache.upkeep import Inventory
from tests.runtime.kit import Rig, bytes_in, files_in, mlp, posix_only


def buckets(folder):
    return [entry.bucket for entry in list_cache(folder).entries]


@pytest.fixture
def filled(tmp_path):
    """Three models, whose buckets n=1, n=2 and n=3 were last used that many days ago."""
    for days in (1, 2, 3):
        Rig(mlp(seed=days), cache_dir=tmp_path).serve(days)
        then = time.time() - days * 86400
        os.utime(record_of(tmp_path / LAYOUT, list_cache(tmp_path).entries[0].key), (then, then))
    return tmp_path


def test_the_listing_counts_every_byte_once(filled):
    Rig(mlp(seed=1), cache_dir=filled).serve(9)
    contents = list_cache(filled)
    assert [entry.bucket for entry in contents.entries] == ["n=9", "n=1", "n=2", "n=3"]
    assert contents.bytes == bytes_in(filled)
    assert contents.bytes < sum(entry.bytes + entry.shared_bytes for entry in contents.entries)


def test_the_cap_drops_the_least_recently_used(filled):
    cap = bytes_in(filled) + 1000
    assert Rig(mlp(seed=3), cache_dir=filled).serve(3).cached
    Rig(mlp(seed=4), cache_dir=filled, cache_max_bytes=cap).serve(4)
    assert sorted(buckets(filled)) == ["n=1", "n=3", "n=4"]
    assert bytes_in(filled) <= cap


def test_a_cap_below_one_session_warns_and_holds(tmp_path):
    rig = Rig(cache_dir=tmp_path, cache_max_bytes=1000)
    with pytest.warns(DynshapeWarning, match="cache_max_bytes") as caught:
        rig.serve(4)
        rig.serve(8)
    assert (len(caught), bytes_in(tmp_path)) == (1, 0)


def test_weights_stay_while_any_entry_uses_them(filled):
    Rig(mlp(seed=3), cache_dir=filled).serve(9)
    before = bytes_in(filled)
    removed = prune_cache(filled, unused_for=timedelta(hours=36))
    assert [entry.bucket for entry in removed.entries] == ["n=2", "n=3"]
    assert removed.bytes == before - bytes_in(filled)
    assert Rig(mlp(seed=3), cache_dir=filled).serve(9).cached


@posix_only
def test_pruning_touches_only_our_own_files(filled):
    root = filled / LAYOUT
    foreign = [
        filled / "notes.txt",
        filled / "dynshape-v2" / f"{'a' * 40}.json",
        filled / "kept" / "file",
        root / "README.json",
        root / "weights" / "mine.bin",
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (root / f"{'b' * 40}.{'c' * 16}").symlink_to(filled / "kept")
    prune_cache(filled, max_bytes=0)
    assert files_in(filled) == sorted(foreign)


def test_pruning_spares_a_compile_in_progress(tmp_path):
    cache, key = Cache(tmp_path, 1 << 30), "a" * 40
    weights = cache.store.folder / ("b" * 40)

    def compile_slowly():
        with cache.new_folder(key) as folder:
            weights.parent.mkdir()
            weights.touch()
            prune_cache(tmp_path, max_bytes=0)
            assert folder.exists() and weights.exists()
        return folder

    folder = cache.locked(key, compile_slowly)
    prune_cache(tmp_path)
    assert not folder.exists() and not files_in(tmp_path)


@pytest.fixture
def cli(capsys):
    parser = argparse.ArgumentParser()
    for add in command.cache_verb.arguments:
        add(parser)

    def call(*arguments):
        status = command.cache_verb.run(parser.parse_args(list(map(str, arguments))))
        return status, capsys.readouterr().out

    return call


def test_the_command_lists_and_prunes(filled, cli, monkeypatch):
    status, text = cli("list", "--cache-dir", filled)
    assert status == 0 and "n=2" in text and "3 entries, 1.2 MB" in text
    monkeypatch.setenv("DYNSHAPE_CACHE_DIR", str(filled))
    assert json.loads(cli("list", "--json")[1])["entries"][0]["bucket"] == "n=1"
    assert cli("prune") == (0, "Removed 0 entries, 0 B\n")
    cli("prune", "--unused-for", "2.5d")
    assert buckets(filled) == ["n=1", "n=2"]
    cli("prune", "--max-size", "500 kB")
    assert buckets(filled) == ["n=1"]
    assert "Removed 1 entry" in cli("prune", "--all")[1]
    assert cli("list") == (0, "0 entries, 0 B\n")


def test_the_command_finds_damage(filled, cli):
    next(filled.glob("*/weights/*")).write_bytes(b"other")
    assert cli("list", "--cache-dir", filled)[0] == 0
    status, text = cli("list", "--cache-dir", filled, "--verify")
    assert (status, text.count("DAMAGED")) == (1, 1)
    cli("prune", "--cache-dir", filled, "--verify")
    assert len(buckets(filled)) == 2


def test_the_command_refuses_bad_input(tmp_path, cli):
    with pytest.raises(ConfigError, match="--cache-dir"):
        cli("list")
    with pytest.raises(ConfigError, match="not a folder"):
        cli("prune", "--cache-dir", tmp_path / "absent")
    for arguments in (["--max-size", "big"], ["--max-size=-1"], ["--unused-for", "30"]):
        with pytest.raises(SystemExit, match="2"):
            cli("prune", "--cache-dir", tmp_path, *arguments)


@pytest.mark.parametrize("cap", [None, 40_000])
def test_a_write_surveys_a_few_entries_however_many_there_are(tmp_path, monkeypatch, cap):
    surveyed, survey = [], Inventory.__init__

    def count(self, *arguments, **keywords):
        survey(self, *arguments, **keywords)
        surveyed.append(len(self.entries))

    monkeypatch.setattr(Inventory, "__init__", count)
    cache = Cache(tmp_path, cap or 1 << 30)

    def add():
        with cache.new_folder(key) as folder:
            (folder / "code").write_bytes(bytes(200))
            cache.commit(folder, "static", [], {}, model="m", bucket="b", provider="p")

    for number in range(150):
        key = f"{number:040x}"
        cache.locked(key, add)
        cache.trim(key)
        assert number % 25 or bytes_in(tmp_path) <= cache.max_bytes
    assert sum(surveyed) < 150 * 12
