# LoRA on Llama 3.1 8B Instruct in its chat template, on the bundled data until you set data.train.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
lora:
  rank: 16
  alpha: 32
  targets: all-linear
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  chat: true
  seq_len: 2048
train:
  epochs: 3
  batch_size: auto
optimizer:
  learning_rate: 2e-4
