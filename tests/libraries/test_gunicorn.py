"""A real server that forks its workers while a warm-up is running."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.libraries.conftest import library

APP = """
import json
import numpy as np, onnx.parser, dynshape

body = " ".join(f"t{i + 1} = Softmax(t{i})" for i in range(150))
text = f'<ir_version: 8, opset_import: ["": 17]> g (float[n] t0) => (float[n] t150) {{ {body} }}'
model = onnx.parser.parse_model(text).SerializeToString()
session = dynshape.InferenceSession(model, dims={"n": [4, 8, 16, 32, 64]}, max_loaded=2)
session.warmup(background=True)

def application(environ, start_response):
    start_response("200 OK", [])
    (y,) = session.run(None, {"t0": np.arange(int(environ["QUERY_STRING"]), dtype=np.float32)})
    return [json.dumps(y.tolist()).encode()]
"""


def asked(address, size):
    with socket.create_connection(address, timeout=60) as client:
        client.sendall(f"GET /?{size} HTTP/1.0\r\n\r\n".encode())
        return json.loads(client.makefile().read().partition("\n\n")[2])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.parametrize("attempt", range(20))
def test_gunicorn_serves_after_a_preload(tmp_path, attempt):
    library("gunicorn")
    (tmp_path / "app.py").write_text(APP)
    root = str(Path(__file__).parents[2])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.fileno()
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "--preload", "-w", "2", "-b", f"fd://{port}", "app"],
            cwd=tmp_path,
            # With its telemetry on, onnxruntime 1.32 by itself keeps any forked child from exiting.
            env=os.environ
            | {"PYTHONPATH": root, "ORT_DISABLE_TELEMETRY": "1", "HOME": str(tmp_path)},
            pass_fds=[port],
        )
        try:
            for size in (50, 3, 20, 7, 12):
                assert asked(listener.getsockname(), size) == pytest.approx([1 / size] * size, 1e-4)
        finally:
            server.terminate()
            assert server.wait(20) == 0
