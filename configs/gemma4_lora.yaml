# LoRA on Gemma 4 E2B, on the bundled data until you set data.train.
model:
  name: google/gemma-4-E2B-it
lora:
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
data:
  train: bundled:quickstart_train.jsonl
  eval: 0.1
