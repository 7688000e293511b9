"""A reinforcement-learning loop of your own: REINFORCE, with each prompt's mean reward as the baseline."""

import argparse
import random
import re
from statistics import mean

import optax

from kithara_lite import Example, Model, TrainingClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=15)
args = parser.parse_args()

model = Model.from_preset(args.model, lora={"rank": 16})
client = TrainingClient(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-4)))
draw, history = random.Random(0), []


def reward(answer, expected):
    """1 for ending on the right number, and up to 1 more for being brief."""
    text = model.tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    is_right = re.findall(r"\d+", text)[-1:] == [str(expected)]
    return is_right + (answer.finish_reason == "stop") * (1 - len(answer.token_ids) / 20)


def policy_gradient(predictions, batch):
    """[rows, seq]. The examples' fields are in the batch, lined up with the predictions."""
    return -batch["advantage"] * predictions.log_probs()


for _ in range(args.steps):
    pairs = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(4)]
    system = {"role": "system", "content": "Be brief."}
    prompts = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    examples, rewards = [], []
    for (a, b), answers in zip(pairs, client.sample(prompts, samples=6, max_new_tokens=16), strict=True):
        scores = [reward(answer, a + b) for answer in answers]
        rewards += scores
        for answer, score in zip(answers, scores, strict=True):
            mask = [0] * len(answer.prompt_ids) + [1] * len(answer.token_ids)
            fields = {"advantage": score - mean(scores)}
            examples.append(Example(answer.prompt_ids + answer.token_ids, mask, fields))
    client.forward_backward(examples, loss=policy_gradient)
    update = client.optim_step()
    history.append(mean(rewards))
    print(f"Step {update.step}: mean reward {history[-1]:.2f}")

model.save_in_hf_format("runs/policy_gradient", only_save_adapters=True)
