"""fastembed on batches of different sizes: python embed_texts.py MODEL_FOLDER"""

import json
import sys

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["Padding is harder than it looks.", "Short.", "Static shapes are fast.", "One more."]

TextEmbedding.add_custom_model(
    NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), dim=384, model_file="onnx/model.onnx"
)
model = TextEmbedding(NAME, specific_model_path=sys.argv[1], threads=1)
vectors = [each.tolist() for each in model.embed(TEXTS, batch_size=3)]
print(json.dumps({"exact": [len(each) for each in vectors], "close": vectors}))
