"""The server of the docs, under uvicorn with two workers."""

import json
import os
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import quote

import numpy as np
import onnxruntime as ort

from tests.conftest import download
from tests.docs import ROOT, code_blocks
from tests.libraries.conftest import library

NAME = "Xenova/all-MiniLM-L6-v2"


def replies(clients, paths):
    """All the requests are sent before any reply is read."""
    for client, path in zip(clients, paths, strict=True):
        client.request("GET", path)
    return [json.load(client.getresponse()) for client in clients]


def test_a_hundred_concurrent_requests_share_a_dozen_runs(tmp_path):
    library("fastapi"), library("uvicorn")
    tokenizer = library("tokenizers").Tokenizer.from_file(str(download(NAME, "tokenizer.json")))
    tokenizer.no_padding()
    oracle = ort.InferenceSession(download(NAME, "onnx/model.onnx"))
    (tmp_path / "server.py").write_text(code_blocks("docs/serving.md")[0].code, encoding="utf-8")
    texts = [f"This is request number {number} of many." for number in range(100)]
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        command = ["uvicorn", "server:app", "--workers", "2", "--fd", str(listener.fileno())]
        server = subprocess.Popen(
            [sys.executable, "-m", *command, "--no-access-log", "--timeout-keep-alive", "120"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            pass_fds=[listener.fileno()],
        )
        clients = [HTTPConnection(*listener.getsockname(), timeout=120) for _ in texts]
        try:
            replies(clients, ["/stats"] * len(texts))  # Each is now connected to a worker.
            vectors = replies(clients, [f"/embed?text={quote(text)}" for text in texts])
            workers = {each["worker"]: each for each in replies(clients, ["/stats"] * len(texts))}
            (refusal,) = replies(clients[:1], ["/embed?text=" + "word+" * 600])
        finally:
            for client in clients:
                client.close()
            server.terminate()
            server.wait(60)
    assert sum(each["runs"] for each in workers.values()) == 100
    assert sum(bucket["runs"] for each in workers.values() for bucket in each["buckets"]) <= 12
    assert "512" in refusal["detail"]
    for text, vector in zip(texts[::9], vectors[::9], strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        np.testing.assert_allclose(vector, oracle.run(None, feeds)[0][0].mean(axis=0), atol=1e-4)
