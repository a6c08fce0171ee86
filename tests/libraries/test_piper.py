import numpy as np
import pytest

import dynshape
from tests.conftest import download
from tests.libraries.conftest import library

piper = library("piper")

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.mark.download
def test_a_voice_speaks_the_same_audio():
    files = [download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    original = piper.PiperVoice.load(*files)
    with pytest.warns(dynshape.DynshapeWarning, match="is split"), dynshape.patch():
        padded = piper.PiperVoice.load(*files)
    quiet = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "Static shapes are fast. Padding them exactly is the hard part."
    pairs = zip(padded.synthesize(text, quiet), original.synthesize(text, quiet), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.audio_float_array, theirs.audio_float_array, atol=2e-3)
    assert padded.session.stats().runs == 2
