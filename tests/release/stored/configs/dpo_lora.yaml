model:
  name: models/base
  precision: float32
lora:
  rank: 2
  alpha: 6
  targets:
  - q_proj
  - v_proj
  - down_proj
data:
  seq_len: 32
  train: data/pairs.jsonl
train:
  steps: 7
  batch_size: 8
  steps_per_dispatch: 1
  objective: dpo
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
report:
  samples: 0
