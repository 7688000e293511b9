# LoRA on Llama 3.1 8B Instruct in its chat template, on the bundled data until you set data.train.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
lora: {}
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
  chat: true
