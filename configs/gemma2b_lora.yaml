# LoRA on Gemma 2 2B, on the bundled data until you set data.train.
model:
  name: google/gemma-2-2b
lora:
  rank: 16
  alpha: 32
  targets: all-linear
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  seq_len: 1024
train:
  epochs: 3
  batch_size: auto
optimizer:
  learning_rate: 2e-4
