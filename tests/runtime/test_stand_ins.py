"""What is handed to providers that need their own hardware. The CPU provider stands in for them."""

from pathlib import Path

import pytest

from dynshape._errors import DynshapeWarning, ProviderError
from dynshape._runtime.providers import choice
from dynshape._runtime.providers.catalog import PLUGINS
from tests.runtime.kit import CANN, MIGRAPHX, OWN_CACHES, Rig, mlp, parse


def test_graph_names_follow_the_weights_and_the_bucket(handed):
    for seed, size in ((0, 4), (0, 8), (1, 4), (0, 4)):
        Rig(mlp(seed=seed), CANN).serve(size)
    names = [each.name for each in handed]
    assert len(set(names)) == 3 and names[0] == names[3]


@pytest.mark.parametrize(("value", "spelled"), [(True, "1"), ("False", "0"), (1, "1"), ("0", "0")])
def test_canns_options_pass_through(handed, value, spelled):
    Rig(provider=(CANN, {"dump_om_model": value, "device_id": 1, "precision_mode": "x"})).serve(4)
    assert handed[0].settings == {"dump_om_model": spelled, "device_id": "1", "precision_mode": "x"}


def test_cann_keeps_its_files_only_if_files_were_asked_for(tmp_path, handed):
    for keywords in ({}, {"cache_dir": tmp_path}, {"dump_dir": tmp_path}):
        Rig(provider=CANN, **keywords).serve(4)
    assert [each.settings for each in handed] == [{"dump_om_model": "0"}, {}, {}]


@pytest.mark.parametrize("provider", OWN_CACHES)
def test_a_providers_own_cache_lies_in_the_entry_and_is_checked(tmp_path, handed, provider):
    def restart():
        rig = Rig(provider=provider, cache_dir=tmp_path)
        return [(rig.serve(size).cached, handed[-1].had_engine) for size in (4, 8)], rig.builds

    assert restart() == ([(False, False)] * 2, 2)
    assert restart() == ([(True, True)] * 2, 0)
    Path(handed[0].settings[OWN_CACHES[provider]], "engine").write_text("c0mpiled")
    assert restart() == ([(False, False), (True, True)], 1)


@pytest.mark.parametrize("provider", OWN_CACHES)
def test_the_users_own_cache_folder_is_split_by_bucket_and_weights(tmp_path, handed, provider):
    settings = {OWN_CACHES[provider]: tmp_path}
    if provider.startswith("Tensorrt"):
        settings["trt_engine_cache_enable"] = True
    for seed, size in ((0, 4), (0, 8), (1, 4), (0, 4)):
        Rig(mlp(seed=seed), (provider, settings)).serve(size)
    assert [each.had_engine for each in handed] == [False, False, False, True]


def test_the_migraphx_plugin_spells_its_cache_option_differently(tmp_path, handed, monkeypatch):
    monkeypatch.setattr(choice, "spec_of", PLUGINS.get)
    Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4)
    assert list(handed[0].settings) == ["cache_dir"]


def test_migraphx_variables_are_in_the_key(tmp_path, handed, monkeypatch):
    Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4)
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    assert not Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4).cached
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", str(tmp_path))
    with pytest.warns(DynshapeWarning, match="ORT_MIGRAPHX_CACHE_DIR"):
        Rig(provider=MIGRAPHX, cache_dir=tmp_path)


def test_migraphx_is_not_given_its_padding_options(handed):
    Rig(provider=(MIGRAPHX, {"max_dynamic_batch": 8, "device_id": 0})).serve(3)
    assert handed[0].settings == {"device_id": "0"}


SEQUENCE = {"STATIC_PAD_SEQ": "on", "STATIC_PAD_SEQ_LEN": "16", "STATIC_PAD_INPUTS": "x:1"}


@pytest.mark.parametrize(
    ("variables", "kept", "padded_again"),
    [
        ({"MAX_DYNAMIC_BATCH": "5"}, (8, 2), (6, 2)),
        ({"COMPILE_BATCHES": "1,6"}, (6, 2), (4, 2)),
        (SEQUENCE, (1, 16), (1, 8)),
    ],
)
def test_migraphx_never_pads_a_second_time(
    tmp_path, handed, monkeypatch, variables, kept, padded_again
):
    model = parse("g (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }")
    monkeypatch.setattr(choice, "spec_of", PLUGINS.get)
    Rig(model, MIGRAPHX, cache_dir=tmp_path).serve(*padded_again)
    for name, value in variables.items():
        monkeypatch.setenv(f"ORT_MIGRAPHX_{name}", value)
    for cache in (None, tmp_path):
        rig = Rig(model, MIGRAPHX, cache_dir=cache)
        rig.serve(*kept)
        with pytest.raises(ProviderError, match=f"second time.*{next(iter(variables))}"):
            rig.serve(*padded_again)
