- id: epconfig-validate
  name: epconfig validate
  description: Check ONNX Runtime session configs, with no GPU and no onnxruntime.
  language: python
  entry: epconfig validate
  # Folders, not the changed files: a change to a base or a model can break a config that did not change.
  pass_filenames: false
  args: ["."]
  files: (?i)\.(toml|ya?ml|onnx)$
