model:
  name: models/granite
  precision: float32
lora:
  rank: 2
  alpha: 6
data:
  train: data/many.jsonl
train:
  steps_per_dispatch: 1
  batch_size: auto
optimizer:
  eps: 1.0e-05
report:
  samples: 0
