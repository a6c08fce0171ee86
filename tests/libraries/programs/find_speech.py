"""onnx-asr's voice activity detector: python find_speech.py MODEL_FOLDER WAVES.npy"""

import json
import sys

import numpy as np
import onnx_asr

detector, waves = onnx_asr.load_vad("silero", sys.argv[1]), np.load(sys.argv[2])
found = []
for rate, audio in (16_000, waves), (8_000, waves[:, ::2]):
    lengths = np.full(len(audio), audio.shape[1])
    found += map(list, detector.segment_batch(audio, lengths, rate))
print(json.dumps({"exact": found, "close": []}))
