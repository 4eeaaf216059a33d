# The best provider that loads, down to the CPU. It runs anywhere: `epconfig run configs/demo.yaml`.
model: demo.onnx                    # a tiny classifier; --model runs another
providers: [cuda, cpu]

cuda:
  gpu_mem_limit: 2GiB
  cudnn_conv_algo_search: heuristic
