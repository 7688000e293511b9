model:
  name: models/base
  precision: float32
  adapter: exports/adapter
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
  beta: 0.3
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
report:
  samples: 0
