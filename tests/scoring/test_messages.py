"""An answer as a user's function gets it. tests/reference holds real templates against TRL's parser."""

import pytest

from kithara_lite import PromptDataset, SFTDataset
from kithara_lite.evaluation.task_metrics import _as_trained
from kithara_lite.scoring.answer import Reply, ReplyForm
from tests.support.data import chat, make_tokenizer

SCHEMA = {"type": "object", "properties": {"pin": {"type": "string"}, "twice": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "open", "parameters": SCHEMA}}]
CALLS = [{"type": "function", "function": {"name": "open", "arguments": {"pin": "42", "twice": True}}}]
ARGUMENTS = '{"pin": "42", "twice": true}'
CALL = f'{{"name": "open", "arguments": {ARGUMENTS}}}'
# A plain answer either closes the reasoning that the prompt opens, as in Qwen 3.5, or has none, as in R1.
OPENING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ 'EMPTY' if m.role == 'assistant' }}{{ m.content }}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" As it is.\n", {"content": " As it is.\n"}),
        ("<think>\nHm.\n</think>\n\nYes", {"content": "Yes", "reasoning_content": "Hm."}),
        ("<think>\nHm, yes", {"content": "", "reasoning_content": "Hm, yes"}),
        ("<|channel>thought\nHm.<channel|>Yes", {"content": "Yes", "reasoning_content": "Hm."}),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            {"content": "Yes", "thinking": "Hm."},
        ),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.open <|constrain|>json<|message|>{ARGUMENTS}",
            {"content": "", "thinking": "Hm.", "tool_calls": CALLS},
        ),
        (f"Now.\n<tool_call>\n{CALL}\n</tool_call>" * 2, {"content": "Now.\nNow.", "tool_calls": CALLS * 2}),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", {"content": "", "tool_calls": CALLS * 2}),
        (CALL, {"content": "", "tool_calls": CALLS}),
        (
            '<|tool_call>call:open{pin:<|"|>42<|"|>,twice:true}<tool_call|>',
            {"content": "", "tool_calls": CALLS},
        ),
        (
            "<tool_call>\n<function=open>\n<parameter=pin>\n42\n</parameter>\n<parameter=twice>\nTrue\n"
            "</parameter>\n</function>\n</tool_call>",
            {"content": "", "tool_calls": CALLS},
        ),
        ('<tool_call>{"name": "open"', {"content": '<tool_call>{"name": "open"'}),
    ],
)
def test_content_reasoning_and_calls_are_apart(text, parts):
    form = ReplyForm(has_reasoning=True, has_calls=True, tools=TOOLS)
    assert Reply("", text, form=form).message == {"role": "assistant"} | parts


def test_tags_that_the_template_does_not_know_stay_in_the_content():
    [prompt] = PromptDataset([chat("Hi")], make_tokenizer(), chat_template="chatml").all_prompts
    for text in ("<think>Hm.</think>Yes", CALL):
        assert prompt.answered(text, [], False).message == {"role": "assistant", "content": text}


@pytest.mark.parametrize(("empty", "in_sft"), [("<think>\n\n</think>\n\n", ""), ("", "8")])
def test_a_stop_in_open_reasoning_says_nothing_unless_the_data_teaches_it(empty, in_sft):
    tokenizer, rows = make_tokenizer(template=OPENING.replace("EMPTY", empty)), [chat("Sum?", "8")]
    for kind, content in ((PromptDataset, ""), (SFTDataset, in_sft)):
        [prompt] = _as_trained(kind(rows, tokenizer))
        assert prompt.answered("8", [], False).message["content"] == content
        assert prompt.answered("8", [], True).message["content"] == ""
        closed = prompt.answered("7?\n</think>\n\n8", [], False)
        assert closed.message == {"role": "assistant", "content": "8", "reasoning_content": "7?"}


def test_reasoning_that_a_prefill_begins_goes_on_in_the_answer():
    rows = [{"prompt": chat("Sum?", "<think>Let me see")["messages"]}]
    [prompt] = PromptDataset(rows, make_tokenizer(template=OPENING.replace("EMPTY", ""))).all_prompts
    assert prompt.answered(": 7", [], False).final_text == ""
    assert prompt.answered(": 7</think>8", [], False).message["reasoning_content"] == "Let me see: 7"
