# LoRA on SmolVLM-256M-Instruct: name the colour and the shape of the bundled drawings. Needs the vision extra.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: # one tile an image, in place of 17. Remove this for photos and pages
    do_image_splitting: false
    size: {longest_edge: 512}
lora: {}
data:
  train: bundled:shapes.jsonl
  eval: 0.2
  chat: true
evaluation:
  metrics: [exact_match]
