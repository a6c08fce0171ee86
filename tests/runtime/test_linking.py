"""QNN's buckets in one binary. Its emulator writes such a binary, and cannot load it."""

import pytest

import dynshape
from dynshape._runtime import factory
from dynshape._runtime.cache import list_cache
from tests.runtime.kit import CPU, QNN, Rig, finish, mlp, need, start

SIZES = (4, 8, 16)


def test_a_linked_binary_holds_the_weights_once_and_serves_each_bucket(tmp_path, monkeypatch):
    model = mlp(width=256)
    with (
        dynshape.InferenceSession(
            model.SerializeToString(), None, [need(QNN)], dims={"n": SIZES}, cache_dir=tmp_path
        ) as session,
        pytest.warns(dynshape.DynshapeWarning, match="does not load on this machine"),
    ):
        session.warmup(link=True, run=False)
    sizes = {
        (each.form, each.key): each.bytes for each in list_cache(tmp_path, verify=True).entries
    }
    (linked,) = (size for (form, _), size in sizes.items() if form == "linked")
    assert len(sizes) == 4 and linked < 0.5 * (sum(sizes.values()) - linked)

    def load(path, options, *arguments, **keywords):  # An NPU would not refuse.
        keys = ("ep.share_ep_contexts", "ep.stop_share_ep_contexts")
        opened.append([*map(options.get_session_config_entry, keys)])
        return real(model.SerializeToString(), None, [CPU])

    opened, real = [], factory.InferenceSession
    session = dynshape.InferenceSession(
        model.SerializeToString(), None, [QNN], dims={"n": SIZES}, cache_dir=tmp_path
    )
    monkeypatch.setattr(factory, "InferenceSession", load)
    monkeypatch.setattr(factory.Factory, "_check_started", lambda *arguments: None)
    session.warmup(link=True)
    assert opened == [["1", "0"], ["1", "0"], ["1", "1"]]
    assert (session.stats().compiles, session.stats().cache_hits) == (0, 3)


def test_neither_a_failed_link_nor_the_users_entry_leaves_a_group_open(tmp_path):
    """The process would abort at its exit."""
    code = """
        from dynshape import ProviderError
        model = parse("g (float[n] x) => (float[n] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
        rig = Rig(model, QNN, cache_dir=sys.argv[1])
        with pytest.raises(ProviderError, match="could not be linked"):
            rig.backend.link([rig.job(size) for size in (3, 2, 1)])
        assert not bytes_in(sys.argv[1])
        rig = Rig(None, QNN, options({"ep.share_ep_contexts": "1"}), cache_dir=sys.argv[1])
        loaded = [rig.serve(size) for size in (4, 8)]
    """
    need(QNN)
    finish(start(code, tmp_path))


def test_linking_needs_a_cache_and_a_provider_that_can(tmp_path):
    with pytest.raises(dynshape.ConfigError, match=f"{CPU} cannot link"):
        Rig(cache_dir=tmp_path).backend.link([])
    with pytest.raises(dynshape.ConfigError, match="cache_dir"):
        Rig(provider=need(QNN)).backend.link([])
