"""Image classifiers in ONNX format, each described by a preset."""
