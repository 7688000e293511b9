model:
  name: models/student
  precision: float32
lora:
  rank: 2
  alpha: 6
data:
  train:
  - data/long.jsonl
  - data/answers.jsonl
  - data/answers.jsonl
  packing: false
train:
  steps_per_dispatch: 1
optimizer:
  eps: 1.0e-05
report:
  samples: 0
