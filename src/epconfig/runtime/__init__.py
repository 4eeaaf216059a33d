"""From a checked setup to a live onnxruntime session."""
