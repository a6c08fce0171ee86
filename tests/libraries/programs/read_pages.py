"""RapidOCR on two pages of different sizes."""

import json

import cv2
import numpy as np
from rapidocr import RapidOCR

PAGES = {(150, 420): ["Static shapes", "are fast"], (130, 380): ["Padding is hard", "42"]}

reader = RapidOCR(params={"Det.limit_side_len": 128, "Global.log_level": "error"})
texts, numbers = [], []
for size, lines in PAGES.items():
    page = np.full((*size, 3), 255, np.uint8)
    for row, line in enumerate(lines, 1):
        cv2.putText(page, line, (20, 50 * row), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
    result = reader(page)
    texts += result.txts
    numbers += [*result.scores, *result.boxes.ravel().tolist()]
print(json.dumps({"exact": texts, "close": numbers}))
