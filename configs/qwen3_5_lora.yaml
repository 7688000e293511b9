# LoRA on Qwen 3.5 27B in its chat template, on the bundled data until you set data.train.
# Qwen/Qwen3.5-35B-A3B, the mixture of experts, takes the same recipe.
model:
  name: Qwen/Qwen3.5-27B
lora:
  targets: all-linear # query-value would reach only one layer in four
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  chat: true
