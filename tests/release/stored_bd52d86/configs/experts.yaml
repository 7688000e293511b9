model:
  name: models/experts
  precision: float32
lora:
  rank: 2
  alpha: 6
data:
  train: data/answers.jsonl
  seq_len: 32
train:
  steps: 7
  steps_per_dispatch: 1
  batch_size: 8
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
report:
  samples: 0
