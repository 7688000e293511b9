# Preference tuning of SmolLM2-135M-Instruct with LoRA, on the bundled pairs until you set data.train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {}
data:
  train: bundled:preferences.jsonl
  eval: 0.2
  chat: true
train:
  objective: dpo
