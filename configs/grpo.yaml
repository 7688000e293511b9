# GRPO on SmolLM2-135M-Instruct with LoRA: answer the bundled sums with the right number and nothing else.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
  alpha: 32
data:
  train: bundled:sums.jsonl
  eval: 0.2
  chat: true
  seq_len: 256
train:
  objective: grpo
  steps: 12
grpo:
  rewards: [number_match, 'format:\d+\.?']
  prompts: 4
  generations: 8
  max_new_tokens: 12
optimizer:
  learning_rate: 3e-4
