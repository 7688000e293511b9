# The resolved config of this run. `kithara-lite train --config` with it repeats the run.
model:
  name: models/gemma2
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
lora:
  rank: 1
  alpha: 32.0
  targets:
  - v_proj
  dropout: 0.0
  rslora: false
  train_tokens: auto
data:
  train: data/text.jsonl
  eval: null
  prompt: null
  completion: null
  chat: false
  chat_template: null
  chat_template_args: {}
  seq_len: 32
  packing: true
  max_examples: null
  weights: null
  streaming: false
  skip_broken: false
  encoding: null
train:
  objective: sft
  beta: 0.1
  epochs: null
  steps: 1
  per_device_batch_size: 1
  batch_size: 8
  steps_per_dispatch: auto
  eval_every: null
  early_stopping: null
  time_limit_minutes: null
  max_skipped_updates: 20
  check_memory: true
  compiler_options: {}
  seed: 0
optimizer:
  name: sgd
  learning_rate: 0.0002
  schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  b1: 0.9
  b2: 0.999
  eps: 1.0e-08
  clip_norm: 1.0
  momentum_dtype: float32
  offload: false
mesh:
  data: 1
  fsdp: -1
  tensor: 1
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
  samples: 3
  sample_tokens: 48
  tensorboard: false
  wandb_project: null
  profile_steps: 0
  profile_after: 5
output_dir: families/gemma2
output_dtype: auto
cache_dir: null
