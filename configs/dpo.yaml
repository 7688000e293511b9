# Preference tuning of SmolLM2-135M-Instruct with LoRA, on the bundled pairs until you set data.train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
  alpha: 32
data:
  train: bundled:preferences.jsonl
  eval: 0.2
  chat: true
  seq_len: 256
train:
  objective: dpo
  beta: 0.1
  batch_size: auto
optimizer:
  learning_rate: 1e-4
