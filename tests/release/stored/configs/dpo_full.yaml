model:
  name: models/base
  precision: float32
lora: null
data:
  seq_len: 32
  train: data/pairs.jsonl
  eval: 0.2
train:
  steps: 7
  batch_size: 8
  steps_per_dispatch: 1
  objective: dpo
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  name: sgd
report:
  samples: 0
