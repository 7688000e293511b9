model:
  name: models/base
  precision: float32
  quantize: int8
lora:
  rank: 2
  alpha: 6
  targets:
  - q_proj
  - v_proj
  - down_proj
data:
  seq_len: 32
  train: data/table.csv
  prompt: '{animal} has'
  completion: ' {letters}'
train:
  steps: 7
  batch_size: 8
  steps_per_dispatch: 1
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  name: adafactor
report:
  samples: 0
