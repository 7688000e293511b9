# LoRA on Gemma 2 2B, on the bundled data until you set data.train.
model:
  name: google/gemma-2-2b
lora: {}
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
