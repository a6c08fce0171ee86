import os
from itertools import groupby

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, default=1, help="of a test with over four cases, run every nth"
    )


def pytest_collection_modifyitems(config, items):
    kept = []
    for _, group in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        kept += cases[:: config.getoption("sample")] if len(cases) > 4 else cases
    items[:] = kept


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ORT_MIGRAPHX_", "DYNSHAPE_")):
            monkeypatch.delenv(name)


def download(repository, file):
    """A file from the Hugging Face Hub. Skips when offline, except in CI."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, file)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repository}/{file}: {error}")


@pytest.fixture(scope="session")
def minilm():
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
