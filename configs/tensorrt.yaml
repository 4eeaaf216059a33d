# A BERT-style encoder, such as all-MiniLM-L6-v2, on TensorRT. It may do without TensorRT, but not without the GPU.
providers: [tensorrt, cuda, cpu]
require: [cuda]
device_id: 0
cache_dir: .cache                           # engines, built again when the weights change

tensorrt:
  trt_fp16_enable: true
  trt_layer_norm_fp32_fallback: true        # layer normalization can overflow in float16
  trt_max_workspace_size: 2GiB

# Without these, the engine is built again whenever an input outgrows it.
shapes:
  input_ids: &tokens {min: [1, 1], opt: [8, 128], max: [32, 512]}
  attention_mask: *tokens
  token_type_ids: *tokens
