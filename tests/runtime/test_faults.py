"""Damaged entries, bad disks, other processes and sudden deaths."""

import errno
import json
import random
import shutil
import subprocess
from dataclasses import replace

import pytest

from dynshape._errors import DynshapeWarning, ProviderError
from dynshape._runtime.cache import cache, list_cache, prune_cache
from dynshape._runtime.cache.entry import LAYOUT, Entry, record_of
from tests.runtime.kit import (
    CPU,
    OPENVINO,
    QNN,
    Rig,
    bytes_in,
    files_in,
    finish,
    mlp,
    need_restorable,
    parse,
    posix_only,
    start,
)


def flip(path, choose):
    data = bytearray(path.read_bytes())
    data[choose.randrange(len(data))] ^= 1 << choose.randrange(8)
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path, choose: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path, choose: path.write_bytes(b""),
    "deleted": lambda path, choose: path.unlink(),
}


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_detected_and_mended(tmp_path, provider, damage):
    def is_hit():
        return Rig(provider=provider, cache_dir=tmp_path).serve(4).cached

    def files():
        return [
            path for path in files_in(tmp_path) if path.stat().st_size and path.suffix != ".note"
        ]

    need_restorable(provider)
    is_hit()
    choose, count = random.Random(0), len(files())
    for index in range(count):
        DAMAGE[damage](files()[index], choose)
        assert not is_hit()
        assert len(files()) == count
    assert is_hit()


def test_every_byte_of_a_record_counts(tmp_path):
    Rig(cache_dir=tmp_path).serve(4)
    (path,) = tmp_path.glob("*/*.json")
    good = path.read_bytes()
    for index in range(len(good)):
        path.write_bytes(good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :])
        assert Entry.read(path.parent, path.stem) is None


@pytest.mark.parametrize("text", ["[]", "null", '{"entry": 3}', '{"entry": {}}', "[" * 10**5])
def test_a_record_of_another_kind_is_replaced(tmp_path, text):
    Rig(cache_dir=tmp_path).serve(4)
    (path,) = tmp_path.glob("*/*.json")
    path.write_text(text)
    assert [Rig(cache_dir=tmp_path).serve(4).cached for _ in range(2)] == [False, True]


def test_the_entry_of_another_model_is_not_taken_for_ours(tmp_path):
    Rig(mlp(seed=0), cache_dir=tmp_path).serve(4)
    (ours,) = tmp_path.glob("*/*.json")
    Rig(mlp(seed=1), cache_dir=tmp_path).serve(4)
    (theirs,) = set(tmp_path.glob("*/*.json")) - {ours}
    shutil.copy(theirs, ours)
    assert not Rig(mlp(seed=0), cache_dir=tmp_path).serve(4).cached


@pytest.mark.parametrize(
    "change", [{"folder": ".."}, {"files": {"../x": ""}}, {"weights": ["../x"]}, {"form": "new"}]
)
def test_a_record_that_makes_no_sense_is_not_followed(tmp_path, change):
    Rig(cache_dir=tmp_path).serve(4)
    root, key = tmp_path / LAYOUT, list_cache(tmp_path).entries[0].key
    record_of(root, key).write_bytes(replace(Entry.read(root, key), **change).record())
    assert not Rig(cache_dir=tmp_path).serve(4).cached


def test_a_cache_that_vanishes_is_made_again(tmp_path):
    rig = Rig(cache_dir=tmp_path / "cache")
    first = rig.serve(4)
    shutil.rmtree(tmp_path / "cache")
    rig.serve(8)
    rig.check(first, 4)
    assert Rig(cache_dir=tmp_path / "cache").serve(8).cached


def test_a_folder_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    rig = Rig(cache_dir=tmp_path / "file" / "cache")
    with pytest.warns(DynshapeWarning, match="could not be kept in the cache") as caught:
        rig.serve(4)
        rig.serve(8)
    assert len(caught) == 1


def test_a_read_only_cache_serves_what_it_has(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):  # Permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    Rig(cache_dir=tmp_path).serve(4)
    monkeypatch.setattr(cache, "while_locked", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    rig = Rig(cache_dir=tmp_path)
    assert rig.serve(4).cached
    with pytest.warns(DynshapeWarning, match="Read-only"):
        assert not rig.serve(8).cached


@posix_only
@pytest.mark.parametrize("provider", [CPU, QNN])
def test_a_full_disk_warns_and_leaves_no_entry(tmp_path, provider):
    code = """
        import resource, warnings
        for limit in (0, 300, 50_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            with warnings.catch_warnings(record=True) as caught:
                Rig(provider=sys.argv[2], cache_dir=sys.argv[1]).serve(4)
            assert ["could not be kept" in str(each.message) for each in caught] == [True], limit
    """
    finish(start(code, tmp_path, need_restorable(provider), stderr=subprocess.DEVNULL))
    assert bytes_in(tmp_path) == 0


def test_a_graph_that_fails_is_not_blamed_on_the_cache(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
    with pytest.raises(ProviderError, match="n=2"):
        Rig(model, cache_dir=tmp_path).serve(2)
    assert bytes_in(tmp_path) == 0


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_four_processes_compile_each_bucket_once(tmp_path, provider):
    code = """
        rig = Rig(provider=sys.argv[2], cache_dir=sys.argv[1])
        print("ready", flush=True)
        input()
        print([size for size in range(1, 7) if not rig.serve(size).cached])
    """
    processes = [start(code, tmp_path, need_restorable(provider)) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    compiled = [json.loads(finish(process).splitlines()[-1]) for process in processes]
    assert sorted(size for each in compiled for size in each) == [1, 2, 3, 4, 5, 6]


@posix_only
@pytest.mark.parametrize(("provider", "deaths"), [(CPU, 40), (QNN, 6)])
def test_a_killed_writer_never_leaves_an_entry_that_loads_wrongly(tmp_path, provider, deaths):
    # Each child dies before a random one of its file operations, or from a timer, in native code.
    code = """
        import random, signal, time
        folder, provider, deaths = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
        for attempt in range(deaths):
            if os.fork() == 0:
                rig = Rig(provider=provider, cache_dir=folder / str(attempt))
                choose = random.Random(attempt)
                steps = iter(range(choose.randrange(45), -99, -1))
                def count(event, arguments):
                    if str(folder) in str(arguments) and next(steps, 1) == 0:
                        os.kill(os.getpid(), signal.SIGKILL)
                if attempt % 4:
                    sys.addaudithook(count)
                else:
                    signal.setitimer(signal.ITIMER_REAL, choose.uniform(0.001, 0.05))
                rig.backend.compile(rig.job(4))
                os._exit(0)
            print(os.wait()[1])
    """
    statuses = finish(start(code, tmp_path, need_restorable(provider), deaths)).split()
    assert statuses.count("9") >= deaths // 4
    for attempt in range(deaths):
        folder = tmp_path / str(attempt)
        assert not any(entry.damaged for entry in list_cache(folder, verify=True).entries)
        rig = Rig(provider=provider, cache_dir=folder)
        rig.serve(4)
        assert rig.serve(4).cached
        prune_cache(folder, max_bytes=0)
        assert not files_in(folder)
