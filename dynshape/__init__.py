"""Run variable-shape ONNX models on back ends that want static shapes."""
