# Continued pretraining of Gemma 2 2B on plain text, on a bundled sample until you set data.train.
model:
  name: google/gemma-2-2b
data:
  train: bundled:notes.txt
  seq_len: 4096
optimizer:
  weight_decay: 0.1
