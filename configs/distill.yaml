# Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct on its own answers to the bundled requests.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {}
data:
  train: bundled:quickstart_train.jsonl
  eval: bundled:quickstart_eval.jsonl
  chat: true
train:
  objective: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  divergence: reverse_kl
  on_policy: true
  max_new_tokens: 32
