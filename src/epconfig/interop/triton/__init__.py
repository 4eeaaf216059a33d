"""The config.pbtxt of a model on Triton's onnxruntime backend."""
