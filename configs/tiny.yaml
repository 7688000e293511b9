# A tiny random model on the bundled data: checks an installation in seconds, with no network.
model:
  name: builtin:tiny
data:
  train: bundled:quickstart_train.jsonl
  eval: bundled:quickstart_eval.jsonl
  seq_len: 256
train:
  steps: 30
  batch_size: 8
optimizer:
  learning_rate: 5e-3
report:
  samples: 0
