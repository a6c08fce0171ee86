"""Runs the very example that the docs show."""

import numpy as np
import pytest

from tests.docs import code_blocks
from tests.libraries.conftest import library

ray = library("ray")


@pytest.mark.download
def test_two_workers_match_one_process_and_compile_each_bucket_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    (example,) = [block.code for block in code_blocks("docs/ray.md") if block.language == "python"]
    # More logical CPUs than actors, so that reading can go on beside them on a small machine.
    ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=2**27)
    try:
        exec(example, scope := {"__name__": "example"})
        rows = scope["rows"]

        class Counting(scope["Embedder"]):
            def __call__(self, batch):
                count = len(batch["text"])
                result, stats = super().__call__(batch), self.session.stats()
                return result | {
                    "worker": [self.name] * count,
                    "compiles": [stats.compiles] * count,
                }

            def __init__(self, cache):
                super().__init__(cache)
                self.name = ray.get_runtime_context().get_actor_id()

        counted = (
            ray.data.from_items([{"text": text} for text in scope["texts"]], override_num_blocks=16)
            .map_batches(
                Counting,
                fn_constructor_args=[str(tmp_path / "cold")],
                batch_size=8,
                compute=ray.data.ActorPoolStrategy(size=2),
            )
            .take_all()
        )
    finally:
        ray.shutdown()

    single = scope["Embedder"](str(tmp_path / "single"))
    assert sorted(row["text"] for row in rows) == sorted(scope["texts"])
    for row in rows:
        (expected,) = single({"text": np.array([row["text"]])})["embedding"]
        np.testing.assert_allclose(row["embedding"], expected, atol=1e-4)
    compiles = {}
    for row in counted:
        compiles[row["worker"]] = max(row["compiles"], compiles.get(row["worker"], 0))
    assert len(compiles) == 2
    assert sum(compiles.values()) == len(single.session.stats().buckets) == 1
