"""The families' own chat templates, as TRL's package holds them.

TRL has a twin of each with `{% generation %}` tags put in by hand, which says what should be trained.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kithara_lite.data.datasets import SFTDataset
from kithara_lite.data.prompts import PromptEncoder
from kithara_lite.data.tokenizer import decode
from kithara_lite.errors import UserError
from tests.support.conversations import RESULTS, TOOLS, said, tokenizer_for
from tests.support.data import summary, texts, trained

if not (TRL := find_spec("trl")):
    pytest.skip("needs TRL", allow_module_level=True)

Q, P = ({"role": "user", "content": text} for text in ("Cold?", "Sure?"))
PLAIN = {
    "one turn": [{"role": "system", "content": "Be brief."}, Q, said("Yes.")],
    "two turns": [Q, said("Yes."), P, said("No.")],
}
CALLS = {
    "a call": [Q, said("", 0)],
    "an unanswered result": [Q, said("", 0), RESULTS[0]],
    "a result": [Q, said("", 0), RESULTS[0], said("Yes.")],
    "text beside a call": [Q, said("Wait.", 0), RESULTS[0], said("Yes.")],
    "two calls": [Q, said("", 0, 1), *RESULTS, said("Yes.")],
    "a later question": [Q, said("", 0), RESULTS[0], said("Yes."), P, said("No.")],
}
THOUGHTS = {
    "a thought": [Q, said("Yes.", thought="Hmm.")],
    "a thought and a call": [Q, said("", 0, thought="Ask.")],
    "a chain": [
        Q, said("", 0, thought="Ask."), RESULTS[0], said("", 1, thought="Again."), RESULTS[1],
        said("Yes.", thought="So."),
    ],
}  # fmt: skip
ALL, UNTHINKING = PLAIN | CALLS | THOUGHTS, PLAIN | CALLS


def without(conversations, *names):
    return {name: one for name, one in conversations.items() if name not in names}


# Qwen's twins also print a thought in every earlier turn, which the stock templates don't.
EARLIER_TURNS = ("two turns", "a later question")
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
GEMMA, GLM, QWEN = ["<turn|>", "<|tool_response>"], ["<|user|>", "<|observation|>"], ["<|im_end|>"]
CASES = [
    ("gptoss", {}, without(ALL, "two calls"), ["<|return|>", "<|call|>"]),
    ("gemma4", ON, without(ALL, "text beside a call"), GEMMA),
    ("gemma4_v5", ON, ALL, GEMMA),
    ("gemma4_v5", {}, UNTHINKING, GEMMA),
    ("gemma4_v10", ON, ALL, GEMMA),
    ("gemma4_v10", {}, UNTHINKING, GEMMA),
    ("glm4moe", {}, ALL, GLM),
    ("glm4moe", OFF, UNTHINKING, GLM),
    ("glm5", {}, ALL, GLM),
    ("glm5_3", {}, ALL, GLM),
    ("qwen3", {}, without(PLAIN | THOUGHTS, *EARLIER_TURNS), QWEN),
    ("qwen3_instruct_2507", {}, UNTHINKING, QWEN),
    ("qwen3_5_nothink", {}, without(UNTHINKING, *EARLIER_TURNS), QWEN),
    ("qwen3_5_think", {}, THOUGHTS, QWEN),
    ("qwen3_6", {}, THOUGHTS, QWEN),
    ("qwen3_6", OFF, without(UNTHINKING, *EARLIER_TURNS), QWEN),
    ("mistral", {}, PLAIN, ["</s>"]),
    ("mistral_medium_3_5", {}, ALL, ["</s>"]),
]


@cache
def template(name):
    return (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tools_of(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def dataset(name, conversations, variables=None):
    rows = [{"messages": messages, "tools": tools_of(messages)} for messages in conversations]
    return SFTDataset(
        rows, tokenizer_for(template(name)), max_seq_len=8192, chat_template_args=variables or {}
    )


def twins_view(name, messages, variables):
    """The text, and its trained spans, without the line break that some put after a turn's end."""
    dated = template(f"{name}_training").replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')
    [text], [ranges] = render_jinja_template(
        [messages], tools_of(messages), None, dated, True, bos_token="<s>", eos_token="</s>", **variables
    )
    inside = {position for start, end in ranges for position in range(start, end)}
    kept = "".join(letter if position in inside else "\0" for position, letter in enumerate(text))
    return text, [span.rstrip("\n") for span in kept.split("\0") if span]


@pytest.mark.parametrize(
    ("name", "variables", "conversations", "stops"), CASES, ids=[case[0] for case in CASES]
)
def test_the_text_and_its_trained_spans_are_the_twins(name, variables, conversations, stops):
    data = dataset(name, conversations.values(), variables)
    for (title, messages), text, spans in zip(conversations.items(), texts(data), trained(data), strict=True):
        their_text, their_spans = twins_view(name, messages, variables)
        assert (text.rstrip("\n"), spans) == (their_text.rstrip("\n"), their_spans), title
    assert data.tokenizer.convert_ids_to_tokens(data.stop_token_ids) == stops


@pytest.mark.parametrize(("name", "variables"), [case[:2] for case in CASES], ids=[case[0] for case in CASES])
def test_an_answer_is_trained_after_the_stock_generation_prompt(name, variables):
    # GLM-5 opens a thought in the prompt, and prints that only for a turn that has one.
    data = dataset(name, [[Q, said("Yes.", thought="Hmm." if name == "glm5" else None)]], variables)
    [(ids, _)], tokenizer = data.prompts(), data.tokenizer
    stock = tokenizer.apply_chat_template([Q], add_generation_prompt=True, tokenize=False, **variables)
    assert decode(tokenizer, ids)[-40:] == stock[-40:]
    assert ids == PromptEncoder(tokenizer, template(name), variables).encode_given([Q])


def test_qwen_s_earlier_turns_are_trained_without_their_thoughts():
    data = dataset("qwen3_6", [[Q, said("Yes.", thought="Hmm."), P, said("No.", thought="So.")]])
    assert trained(data) == [["Yes.<|im_end|>", "So.\n</think>\n\nNo.<|im_end|>"]]
    assert "drops reasoning text" in summary(data)


def test_gpt_oss_takes_one_call_a_turn():
    with pytest.raises(UserError, match="leaves out all but 1 of the calls in message 2"):
        dataset("gptoss", [CALLS["two calls"]])


@pytest.mark.parametrize(("name", "variables"), [case[:2] for case in CASES], ids=[case[0] for case in CASES])
def test_a_prompt_s_last_assistant_turn_is_continued(name, variables):
    tokenizer = dataset(name, [[Q, said("Yes.")]], variables).tokenizer
    for start in ("I think", '{"answer": '):
        messages = [Q, said("Yes."), P, said(start)]
        stock = tokenizer.apply_chat_template(
            messages, continue_final_message=True, tokenize=False, **variables
        )
        ids = PromptEncoder(tokenizer, template(name), variables).encode_given(messages)
        # The larger Gemma 4s are trained and asked with an empty thought, which transformers leaves out.
        assert decode(tokenizer, ids).replace("<|channel>thought\n<channel|>", "")[-60:] == stock[-60:]
