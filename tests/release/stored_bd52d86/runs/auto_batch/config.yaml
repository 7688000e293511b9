# The resolved config of this run. `kithara-lite train --config` with it repeats the run.
# train.batch_size: auto chose 1 rows, and seq_len 32.
model:
  name: models/granite
  revision: null
  adapter: null
  new_tokens: []
  precision: float32
  remat: auto
  unroll: auto
  quantize: null
  offload_activations: false
  attention: auto
  attention_block: null
  export_towers: auto
lora:
  rank: 2
  alpha: 6.0
  targets: all-linear
  dropout: 0.0
  rslora: false
  train_tokens: auto
data:
  train: data/many.jsonl
  eval: null
  prompt: null
  completion: null
  chat: false
  chat_template: null
  chat_template_args: {}
  seq_len: 2048
  packing: true
  max_examples: null
  weights: null
  streaming: false
  skip_broken: false
  encoding: null
train:
  objective: sft
  beta: 0.1
  reference: start
  margin: 0.5
  epochs: null
  steps: null
  per_device_batch_size: auto
  batch_size: auto
  router_loss: auto
  steps_per_dispatch: 1
  eval_every: null
  early_stopping: null
  time_limit_minutes: null
  max_skipped_updates: 20
  resume_on_changed_data: false
  check_memory: true
  compiler_options: {}
  seed: 0
distill:
  teacher: null
  revision: null
  adapter: null
  quantize: null
  divergence: forward_kl
  temperature: 1.0
  on_policy: false
  max_new_tokens: 256
grpo:
  rewards: []
  reward_weights: null
  reward_timeout: 120.0
  prompts: 8
  generations: 8
  max_new_tokens: 256
  temperature: 1.0
  beta: 0.0
  epsilon: 0.2
  iterations: 1
  loss: dapo
optimizer:
  name: adamw
  learning_rate: 0.0002
  schedule: cosine
  warmup_steps: 1
  weight_decay: 0.0
  b1: 0.9
  b2: 0.999
  eps: 1.0e-05
  clip_norm: 1.0
  momentum_dtype: float32
  offload: false
mesh:
  data: 1
  fsdp: -1
  tensor: 1
  context: 1
  expert: 1
evaluation:
  metrics: []
  best_by: eval_loss
  max_new_tokens: auto
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
  keep_best: false
distributed:
  coordinator: null
  processes: null
  process_id: null
  timeout_seconds: 300
report:
  samples: 0
  sample_tokens: 48
  tensorboard: false
  wandb_project: null
  profile_steps: 0
  profile_after: 5
output_dir: runs/auto_batch
output_dtype: auto
cache_dir: null
