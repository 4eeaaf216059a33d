# What all of a team's services share. service.yaml extends it.
onnxruntime: ">=1.19"
providers: [cuda, cpu]
require: [cuda]

cuda:
  gpu_mem_limit: 4GiB

env:
  # Laptops and CI: --env dev, or EPCONFIG_ENV=dev.
  dev:
    providers: [cpu]
    require: []
