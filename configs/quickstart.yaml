# LoRA on SmolLM2-135M-Instruct with the bundled, model-written data: a few minutes on a laptop.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {}
data:
  train: bundled:quickstart_train.jsonl
  eval: bundled:quickstart_eval.jsonl
  chat: true
report:
  sample_tokens: 20
