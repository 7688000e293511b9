"""What `init` and then `train` give on Banking77 with no edit, beside a bag of words on the same rows.

python benchmarks/from_a_file.py FOLDER 12 --draw 0   # 300 rows of 12 intents, and those intents' test rows
python benchmarks/from_a_file.py FOLDER 77 --trl      # 1,600 rows, and all 3,080 test rows

`study_tasks.py` says what FOLDER holds. The bag of words needs scikit-learn, and --trl needs TRL and PEFT.
Each result is a line of JSON, printed as soon as it is known.
"""

import argparse
import csv
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from beside_trl import measure, trl
from study_tasks import banking

TRAINING_ROWS = {12: 300, 77: 1600}


def draw_rows(folder, intents, draw):
    """The same training rows as `study_tasks.labels` draws, for 12 intents."""
    train, test = banking(folder, "train.csv"), banking(folder, "test.csv")
    kept = random.Random(draw).sample(sorted({row["category"] for row in train}), intents)
    train, test = ([row for row in rows if row["category"] in kept] for rows in (train, test))
    return random.Random(draw).sample(train, TRAINING_ROWS[intents]), test


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def command(*words):
    """The command's JSON. What it says to a user goes to standard error."""
    line = [sys.executable, "-m", "kithara_lite", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def ours(folder, train, test, model, overrides):
    config, named = folder / "intents.yaml", ["--model", model] if model else []
    forecast = command("init", write_csv(folder / "train.csv", train), "--to", config, *named)
    run = ["--config", config, f"output_dir={folder / 'run'}", *overrides]
    command("train", *run)
    records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    last = [record for record in records if "loss" in record][-1]
    scores = command("evaluate", *run, f"data.eval={write_csv(folder / 'test.csv', test)}")
    return {
        "model": forecast["settings"]["model.name"],
        **{name: value for name, value in scores.items() if "accuracy" in name},
        **{name: last[name] for name in ("step", "tokens", "seconds")},
        "forecast_seconds": forecast["seconds"],
    }


def bag_of_words(train, test):
    """Logistic regression on TF-IDF of words and of characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LogisticRegression(C=10, max_iter=1000))
    model.fit([row["text"] for row in train], [row["category"] for row in train])
    right = model.score([row["text"] for row in test], [row["category"] for row in test])
    return {"accuracy": right, "accuracy_stderr": math.sqrt(right * (1 - right) / (len(test) - 1))}


def as_pairs(rows):
    """In the form that `init` gives these columns."""
    return [
        {"prompt": f"Text: {row['text']}\nCategory:", "completion": f" {row['category']}"} for row in rows
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["words", "ours"]
    parser.add_argument("folder")
    parser.add_argument("intents", type=int, choices=TRAINING_ROWS)
    parser.add_argument("--draw", type=int, default=0, help="seeds the choice of intents and rows")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--trl", action="store_true", help="also TRL's SFTTrainer with LoRA, at its defaults")
    parser.add_argument("--model", help="in place of the one that init suggests")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="to try an edit after all")
    parser.add_argument("--keep", metavar="DIR", help="a new folder for the config and the run")
    args = parser.parse_args()
    train, test = draw_rows(args.folder, args.intents, args.draw)
    about = {"intents": args.intents, "draw": args.draw, "test_rows": len(test)}
    if "words" in args.parts:
        print(json.dumps({"run": "bag of words"} | about | bag_of_words(train, test)), flush=True)
    if "ours" in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(args.keep or scratch)
            folder.mkdir(parents=True, exist_ok=True)
            figures = ours(folder, train, test, args.model, args.set)
        print(json.dumps({"run": "kithara_lite", "edits": args.set} | about | figures), flush=True)
    if args.trl:
        measure("TRL", trl, as_pairs(train), True, {}, as_pairs(test))


if __name__ == "__main__":
    main()
