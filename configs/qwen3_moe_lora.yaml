# LoRA on Qwen3-30B-A3B, a mixture of 128 experts, on the bundled data until you set data.train.
model:
  name: Qwen/Qwen3-30B-A3B
lora:
  rank: 8 # each expert has factors of its own
  alpha: 16
  targets: all-linear # attention and the experts; the router stays frozen
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  chat: true
