"""From analyses and settings to a plan, and from a plan's keys back to ONNX graphs."""
