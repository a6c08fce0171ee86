"""Programs that know nothing of dynshape give the same results under `dynshape exec`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import download
from tests.libraries.conftest import library

PROGRAMS = Path(__file__).parent / "programs"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def same_under_exec(options, program, *arguments):
    """The program's exact results, and the runs, compiles and waste of each of its sessions."""

    def run(*before):
        command = [sys.executable, *before, PROGRAMS / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1]), done.stderr

    (expected, _), (results, log) = run(), run("-m", "dynshape", "exec", "--stats", *options)
    assert results["exact"] == expected["exact"]
    np.testing.assert_allclose(results["close"], expected["close"], atol=1e-4)
    assert "dynshape: warning" not in log, log
    counts = re.findall(r"(\d+) runs?, (\d+) compiles?, .* waste ([\d.]+)", log)
    return results["exact"], [(int(runs), int(n), float(waste)) for runs, n, waste in counts]


def test_rapidocr():
    library("rapidocr")
    texts, sessions = same_under_exec([], "read_pages.py")
    assert "Static shapes" in texts and len(sessions) == 3
    runs, compiles, waste = sessions[0]  # The second page fits the detector's graph of the first.
    assert (runs, compiles) == (2, 1) and waste > 1


@pytest.mark.download
def test_the_voice_activity_detector_of_onnx_asr(tmp_path):
    library("onnx_asr")
    files = [download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    (speech,) = library("piper").PiperVoice.load(*files).synthesize("Static shapes are fast.")
    audio = speech.audio_float_array
    audio = np.interp(
        np.arange(0, len(audio), speech.sample_rate / 16_000), range(len(audio)), audio
    )
    waves = [np.pad(audio, (before, 16_000 - before)) for before in (0, 7_000, 15_000)]
    np.save(tmp_path / "waves.npy", np.float32(waves))
    folder = Path(library("silero_vad").__file__).parent / "data"
    options = ["--padding", "strict", "--dim", "input:0=4", "--dim", "input:1=600"]
    found, [(runs, compiles, waste)] = same_under_exec(
        options, "find_speech.py", folder, tmp_path / "waves.npy"
    )
    assert len(found) == 6 and all(found)
    assert runs > 100 and compiles == 2 and waste > 1  # A graph for each sample rate.


@pytest.mark.download
def test_fastembed():
    library("fastembed")
    names = ["onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer_config.json"]
    *_, last = (download("Xenova/all-MiniLM-L6-v2", name) for name in [*names, "tokenizer.json"])
    sizes, [(runs, compiles, waste)] = same_under_exec([], "embed_texts.py", Path(last).parent)
    assert sizes == [384] * 4 and (runs, compiles) == (2, 1) and waste > 1
