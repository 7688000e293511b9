model:
  name: models/base
  precision: float32
lora: null
data:
  seq_len: 32
  train: data/answers.jsonl
  packing: false
train:
  steps: 7
  batch_size: 8
  steps_per_dispatch: 1
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
  weight_decay: 0.1
report:
  samples: 0
