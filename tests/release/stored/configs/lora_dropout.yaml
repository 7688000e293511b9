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
  dropout: 0.2
data:
  seq_len: 32
  train: data/answers.jsonl
  eval: 0.2
train:
  steps: 7
  batch_size: 16
  steps_per_dispatch: 1
  eval_every: 2
  seed: 3
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
report:
  samples: 0
checkpoint:
  keep_best: true
