"""Converting an ONNX classifier to 8 bits at its installation, where that keeps its scores."""
