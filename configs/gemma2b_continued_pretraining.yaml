# Continued pretraining of Gemma 2 2B on plain text, on a bundled sample until you set data.train.
model:
  name: google/gemma-2-2b
data:
  train: bundled:notes.txt
  seq_len: 4096
train:
  epochs: 1
  batch_size: auto
optimizer:
  learning_rate: 1e-5
  weight_decay: 0.1
