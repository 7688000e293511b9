model: {name: models/base, precision: float32}
lora: {}
data: {train: data/answers.jsonl}
mesh: {fsdp: -1}
