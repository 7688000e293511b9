# GRPO on SmolLM2-135M-Instruct with LoRA: answer the bundled sums with the right number and nothing else.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {}
data:
  train: bundled:sums.jsonl
  eval: 0.2
  chat: true
train:
  objective: grpo
grpo:
  rewards: [number_match, 'format:\d+\.?']
  max_new_tokens: 12
