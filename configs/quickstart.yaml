# LoRA on SmolLM2-135M-Instruct with the bundled, model-written data: a few minutes on a laptop.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
  alpha: 32
data:
  train: bundled:quickstart_train.jsonl
  eval: bundled:quickstart_eval.jsonl
  chat: true
  seq_len: 384
train:
  epochs: 1
  batch_size: auto
optimizer:
  learning_rate: 1e-3
  warmup_steps: 2
report:
  sample_tokens: 20
