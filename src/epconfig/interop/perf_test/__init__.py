"""The command line of onnxruntime_perf_test."""
