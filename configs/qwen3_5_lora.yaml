# LoRA on Qwen 3.5 27B in its chat template, on the bundled data until you set data.train.
# Qwen/Qwen3.5-35B-A3B, the mixture of experts, takes the same recipe.
model:
  name: Qwen/Qwen3.5-27B
lora:
  rank: 16
  alpha: 32
  targets: all-linear # query-value would reach only one layer in four
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  chat: true
  seq_len: 2048
train:
  epochs: 3
  batch_size: auto
optimizer:
  learning_rate: 1e-4
