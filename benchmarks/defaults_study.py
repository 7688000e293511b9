"""What a config with `lora: {}` and no tuning key gets. `study_tasks.py` says what FOLDER holds.

python benchmarks/defaults_study.py grid FOLDER       # held-out loss, beside other settings'; hours on a CPU
python benchmarks/defaults_study.py accuracy FOLDER   # Banking77 in transformers, for three draws of intents
python benchmarks/defaults_study.py splash FOLDER     # a few updates on the TPU's attention kernel, and XLA's
"""

import argparse
import json
import tempfile

import optax
from beside_trl import write_rows
from learn_from_rewards import greedy_answers
from study_tasks import TASKS, labels

from kithara_lite import Callback, Dataloader, SFTDataset, Trainer

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
# The task, its examples and the model; then each other setting's rate, rows of 128 tokens, and epochs.
GRID = {
    ("labels", 300, SMALL): [(1e-3, 2, 3), (4e-3, 2, 3), (2e-3, 4, 3)],
    ("tool_calls", 200, SMALL): [(1e-3, 4, 3), (1e-3, 4, 2)],
    ("instructions", 200, SMALL): [
        (1e-3, 2, 1), (4e-3, 2, 1), (5e-4, 2, 2), (1e-3, 2, 2), (2e-3, 2, 2), (2e-3, 1, 1),
    ],
    ("instructions", 200, LARGER): [(7e-4, 2, 2)],
    ("messages", 5000, SMALL): [(1e-3, 2, 1)],
}  # fmt: skip


class StopAfter(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step(self, record):
        return record["step"] >= self.steps


def write_pairs(path, pairs):
    return write_rows(path, [{"prompt": prompt, "completion": f" {answer}"} for prompt, answer in pairs])


def trainer_for(folder, model, pairs, overrides=(), callbacks=()):
    config = {"model": {"name": model}, "lora": {}, "output_dir": f"{folder}/run"}
    config["data"] = {"train": write_pairs(f"{folder}/train.jsonl", pairs)}
    return Trainer.from_config(config, overrides, callbacks=callbacks)


def held_out_loss(folder, model, pairs):
    data = SFTDataset(write_pairs(f"{folder}/test.jsonl", pairs), model.tokenizer, max_seq_len=512)
    loader = Dataloader(data.to_packed_dataset())
    return Trainer(model, optax.sgd(0.0), loader, loader).evaluate()


def grid(args):
    for (task, count, model), others in GRID.items():
        train, test = TASKS[task](args.folder, count)
        for setting in [(), *others]:
            keys = zip(("optimizer.learning_rate", "train.batch_size", "train.epochs"), setting, strict=False)
            overrides = dict(keys) | ({"data.seq_len": 128} if setting else {})
            with tempfile.TemporaryDirectory() as folder:
                trainer = trainer_for(folder, model, train, overrides)
                steps, loss = trainer.train().steps, held_out_loss(folder, trainer.model, test)
            cell = {"task": task, "examples": count, "model": model, "setting": setting or "defaults"}
            print(json.dumps(cell | {"steps": steps, "loss": loss}), flush=True)


def accuracy(args):
    for draw in args.draws:
        train, test = labels(args.folder, 300, draw)
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_for(folder, SMALL, train)
            result, loss = trainer.train(), held_out_loss(folder, trainer.model, test)
            texts, _ = greedy_answers(SMALL, result.export_dir, [prompt for prompt, _ in test], 20)
        right = sum(text.strip() == label for text, (_, label) in zip(texts, test, strict=True)) / len(test)
        print(json.dumps({"draw": draw, "steps": result.steps, "loss": loss, "accuracy": right}), flush=True)


def splash(args):
    """Off a TPU, the kernel runs in Pallas's interpret mode."""
    losses = {}
    for kernel in ("xla", "splash"):
        with tempfile.TemporaryDirectory() as folder:
            overrides = {"model.attention": kernel, "train.steps_per_dispatch": 1}
            trainer = trainer_for(folder, SMALL, labels(args.folder, 300)[0], overrides, [StopAfter(5)])
            losses[kernel] = [record["loss"] for record in trainer.train().history]
    gap = max(abs(one - other) for one, other in zip(*losses.values(), strict=True))
    print(json.dumps(losses | {"largest_difference": gap}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {one.__name__: one for one in (grid, accuracy, splash)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder")
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2], help="of intents, for accuracy")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
