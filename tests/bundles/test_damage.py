"""A bundle is untrusted data: damage is a clear error, and no name leads outside its folder."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

import dynshape
from dynshape import ConfigError, ProviderError
from dynshape._cli import main
from tests.bundles.kit import opened, rewrite
from tests.runtime.kit import mlp, posix_only

FEEDS = {"x": np.ones((1, 160), np.float32)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "b"
    dynshape.build(mlp().SerializeToString(), folder, dims={0: 2})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "b")


def graph_in(folder):
    return next(
        path for path in folder.glob("*.onnx") if not path.name.startswith(("pad", "slice"))
    )


FILES = {
    "manifest": lambda folder: folder / "bundle.json",
    "plan": lambda folder: folder / "plan.json",
    "graph": graph_in,
    "weights": lambda folder: next((folder / "weights").iterdir()),
}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("harm", ["flipped", "cut short", "empty", "missing"])
def test_a_damaged_file_is_named(folder, file, harm):
    data = bytearray((path := FILES[file](folder)).read_bytes())
    if harm == "flipped":
        data[data.index(b"160") if file == "manifest" else len(data) // 2] ^= 2
    path.write_bytes({"flipped": data, "cut short": data[:-20]}.get(harm, b""))
    if harm == "missing":
        path.unlink()
    with pytest.raises(ConfigError, match=path.name):
        opened(folder).run(None, FEEDS)
    assert main(["explain", str(folder)]) == 2


def test_a_bundle_that_is_replaced_is_not_mixed_with_the_new_one(folder):
    session = opened(folder)
    session.run(None, FEEDS)
    weights = FILES["weights"](folder)
    (other := folder / "other").write_bytes(bytes(weights.stat().st_size))
    other.replace(weights)
    with pytest.raises(ConfigError, match="wrong checksum"):
        session._source.folder.graph(graph_in(folder).name)


def test_a_newer_bundle_asks_for_an_upgrade(folder):
    rewrite(folder, lambda manifest: manifest.update(dynshape="9.0", novelty=1))
    with pytest.raises(ConfigError, match=r"built by dynshape 9\.0.* Upgrade"):
        opened(folder)
    (folder / "bundle.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match=r"has format 2, .* Upgrade"):
        opened(folder)


@pytest.mark.parametrize("value", [None, 1, [], {}, {"providers": [{}]}, {"providers": []}])
def test_a_manifest_of_another_shape_is_an_error(folder, value):
    rewrite(folder, lambda manifest: manifest.update(built_for=value))
    with pytest.raises(ConfigError, match="damaged"):
        opened(folder)


@pytest.mark.parametrize("name", ["../outside", "weights/../../outside", "ABSOLUTE", "a\\b", ""])
def test_no_name_in_the_manifest_leads_outside(folder, name):
    shutil.copy(graph_in(folder), outside := folder.parent / "outside")
    name = name.replace("ABSOLUTE", str(outside))

    def redirect(manifest):
        saved = manifest["graphs"][0]["saved"]
        manifest["files"][name] = manifest["files"][saved["graph"]]
        saved["graph"] = name

    rewrite(folder, redirect)
    with pytest.raises(ConfigError, match="leads outside"):
        opened(folder).run(None, FEEDS)


@posix_only
def test_no_link_leads_outside(folder):
    (folder / "weights").symlink_to((folder / "weights").rename(folder.parent / "outside"))
    with pytest.raises(ConfigError, match="behind a link"):
        opened(folder)


def _as_weights(graph, name):
    tensor = next(each for each in graph.initializer if each.external_data)
    next(entry for entry in tensor.external_data if entry.key == "location").value = name


def _in_a_subgraph(graph, name):
    body = onnx.GraphProto(initializer=graph.initializer)
    _as_weights(body, name)
    graph.node.append(helper.make_node("Loop", [], ["unused"], body=body))


def _as_compiled_code(graph, name):
    graph.node.append(helper.make_node("EPContext", [], ["z"], embed_mode=0, ep_cache_context=name))


@pytest.mark.parametrize("refer", [_as_weights, _in_a_subgraph, _as_compiled_code])
def test_no_name_inside_a_graph_leads_outside(folder, refer):
    proto = onnx.load(path := graph_in(folder), load_external_data=False)
    refer(proto.graph, "../outside")
    path.write_bytes(proto.SerializeToString())
    rewrite(folder)
    with pytest.raises(ConfigError, match=r"refers to '\.\./outside'"):
        opened(folder).run(None, FEEDS)


def test_a_bundle_cannot_give_its_provider_a_path(folder):
    settings = {"backend_path": str(folder.parent / "library.so")}
    rewrite(folder, lambda x: x["built_for"]["providers"][0].update(settings=settings))
    with pytest.raises(ProviderError, match=r"backend_path: .*, now not set"):
        opened(folder)
