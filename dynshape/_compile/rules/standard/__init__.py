"""The operators that ONNX defines."""
