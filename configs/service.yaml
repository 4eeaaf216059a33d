# One service: the team's base, with an environment of its own.
extends: base.yaml

session:
  logid: embeddings

env:
  prod:
    device_id: 1
    cuda:
      gpu_mem_limit: 16GiB
