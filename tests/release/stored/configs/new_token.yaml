model:
  name: models/base
  precision: float32
  new_tokens:
  - <tide>
lora:
  rank: 2
  alpha: 6
  targets:
  - q_proj
  - v_proj
  - down_proj
data:
  seq_len: 48
  train: data/chats.jsonl
  eval: 0.2
  chat_template: chatml
train:
  steps: 7
  batch_size: 8
  steps_per_dispatch: 1
optimizer:
  learning_rate: 0.01
  warmup_steps: 2
  eps: 1.0e-05
report:
  samples: 1
  sample_tokens: 3
