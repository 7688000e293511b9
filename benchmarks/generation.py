"""Greedy answers to GSM8K questions by kithara_lite, by transformers' batched `generate` and by vLLM.

    python benchmarks/generation.py gsm8k.jsonl [--new-tokens 64] [--vllm PYTHON]
    python benchmarks/generation.py gsm8k.jsonl --constrained --prompts 32 --new-tokens 20

All run SmolLM2-135M-Instruct in float32 on the same token ids, one after another, in a process each.
Each is timed as a whole command, with imports and loading, and also for generating alone. Both of our times
include compiling, with an empty cache, and are the mean of a run before the others and one after, as a
machine's speed drifts. transformers gets its prompts sorted by length, and the batch size that is fastest on
prompts of the middle length; that search isn't counted. Run nothing else meanwhile.

--constrained times kithara_lite alone, with and without a constraint, in turns and after compiling. No answer
can meet its constraint within the limit and free ones don't stop, so all have the same number of tokens.
Prompts are cut to their last 16 tokens, so that prefill doesn't hide the cost.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BAR = 2.2


def timed(function):
    start, cpu_start = time.perf_counter(), time.process_time()
    answers = function()
    seconds = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return seconds | {"answers": answers}


def kithara_lite(prompts, new_tokens, batch_size):
    import jax

    from kithara_lite import Model

    def count(event, seconds, **_):
        compiling.append(seconds * event.endswith(("to_mlir_module_duration", "backend_compile_duration")))

    model, compiling = Model.from_preset(MODEL, precision="float32"), []
    jax.monitoring.register_event_duration_secs_listener(count)
    options = {"max_new_tokens": new_tokens, "strip_prompt": True, "return_decoded": False}
    return timed(lambda: model.generate(prompts, **options)) | {"of_which_compiling": sum(compiling)}


def transformers(prompts, new_tokens, batch_size):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    order, stop = sorted(range(len(prompts)), key=lambda number: len(prompts[number])), tokenizer.eos_token_id

    def answer(numbers, size):
        answers = {}
        for first in range(0, len(numbers), size):
            batch = numbers[first : first + size]
            inputs = tokenizer.pad({"input_ids": [prompts[one] for one in batch]}, return_tensors="pt")
            texts = model.generate(**inputs.to(device), max_new_tokens=new_tokens, do_sample=False)
            for number, new in zip(batch, texts[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                answers[number] = new[: new.index(stop) + 1] if stop in new else new
        return [answers[number] for number in sorted(answers)]

    tried, size, start = {}, min(16, len(prompts)), time.perf_counter()
    while not batch_size:  # doubling, until that is slower
        middle = order[(len(order) - size) // 2 :][:size]
        tried[size] = round(timed(lambda: answer(middle, size))["seconds"] / size, 3)  # noqa: B023
        best, size = min(tried, key=tried.get), 2 * size
        batch_size = best if size > min(2 * best, len(prompts)) else None
    search = {"batch_size": batch_size, "seconds_a_prompt": tried, "searching": time.perf_counter() - start}
    return timed(lambda: answer(order, batch_size)) | search


def vllm(prompts, new_tokens, batch_size):
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", max_model_len=max(map(len, prompts)) + new_tokens)
    asked, greedy = (
        [{"prompt_token_ids": ids} for ids in prompts],
        SamplingParams(temperature=0, max_tokens=new_tokens),
    )
    result = timed(lambda: [list(one.outputs[0].token_ids) for one in llm.generate(asked, greedy)])
    del result["cpu_seconds"]  # its work is done in other processes
    return result


def cost_of_constraints(prompts, new_tokens):
    from kithara_lite import Model

    model, prompts = Model.from_preset(MODEL, precision="float32"), [ids[-16:] for ids in prompts]
    step = {"type": "object", "properties": {"why": {"type": "string"}, "value": {"type": "number"}}}
    kinds = {
        "free": {"stop_token_ids": []},
        "schema": {
            "schema": {"type": "array", "items": step | {"required": ["why", "value"]}, "minItems": 50}
        },
        "regex": {"regex": f"([A-Za-z0-9,.]+ ){{{new_tokens + 1}}}"},
        "choices": {"choices": [f"label {number} " * (new_tokens // 2) for number in range(77)]},
    }
    options = {"max_new_tokens": new_tokens, "strip_prompt": True, "return_decoded": False}
    seconds = {name: [] for name in kinds}
    for name in ["free", "schema", *kinds, *reversed(kinds)]:  # the first two compile
        result = timed(lambda: model.generate(prompts, **options, **kinds[name]))  # noqa: B023
        assert {len(answer) for answer in result["answers"]} == {new_tokens}
        seconds[name].append(round(result["seconds"], 2))
        print(name, seconds[name][-1], "s", flush=True)
    speeds = {name: sum(seconds["free"][-2:]) / sum(one[-2:]) for name, one in seconds.items()}
    print("Speed over free generation:", {name: round(speed, 3) for name, speed in speeds.items()})
    return 0 if min(speeds.values()) >= 0.85 else 1


def measure(name, python, job, ours=None):
    with tempfile.TemporaryDirectory() as folder:
        (exchange := Path(folder, "job.json")).write_text(json.dumps(job))
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        command, start = [python, __file__, exchange, "--as", name], time.perf_counter()
        subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
        result = json.loads(exchange.read_text())
        result["command_seconds"] = time.perf_counter() - start - result.pop("searching", 0)
    answers = result["answers"]
    figures = {"run": name, "tokens_per_second": sum(map(len, answers)) / result["seconds"]} | result
    figures |= {"answers": len(answers), "new_tokens": sum(map(len, answers))}
    if ours:
        figures["answers_equal_to_ours"] = sum(map(list.__eq__, answers, ours["answers"]))
    print(
        json.dumps({key: round(one, 1) if isinstance(one, float) else one for key, one in figures.items()}),
        flush=True,
    )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="JSON lines with a column named question")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, help="for transformers, in place of the search")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment that has vLLM")
    parser.add_argument("--constrained", action="store_true", help="what a constraint costs, and no others")
    parser.add_argument("--as", dest="runner", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.runner:
        args.file.write_text(json.dumps(globals()[args.runner](*json.loads(args.file.read_text()))))
        return 0
    from transformers import AutoTokenizer

    questions = [json.loads(line)["question"] for line in args.file.read_text().splitlines()[: args.prompts]]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True)
    if args.constrained:
        return cost_of_constraints(prompts["input_ids"], args.new_tokens)
    job = [prompts["input_ids"], args.new_tokens, args.batch_size]
    pythons = {"transformers": sys.executable, "vllm": args.vllm}
    first = measure("kithara_lite", sys.executable, job)
    others = {name: measure(name, python, job, first) for name, python in pythons.items() if python}
    last = measure("kithara_lite", sys.executable, job, first)

    def ratio(name, key):
        return others[name][key] / ((first[key] + last[key]) / 2)

    for name in others:
        whole, alone = ratio(name, "command_seconds"), ratio(name, "seconds")
        print(f"Speed over {name}: {whole:.2f}x as whole commands, and {alone:.2f}x generating alone")
    return 0 if ratio("transformers", "command_seconds") >= BAR else 1


if __name__ == "__main__":
    sys.exit(main())
