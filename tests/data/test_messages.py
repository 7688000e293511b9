"""Every key of a row, a message, a part or a call is used or named, and users' text stays text."""

import json
import random

import pytest

from kithara_lite.data.chat.messages import read_tools
from kithara_lite.data.datasets import PreferenceDataset, SFTDataset
from kithara_lite.data.prompts import PromptEncoder
from kithara_lite.errors import UserError
from tests.data.test_chat import CHATML, GEMMA, LLAMA, MISTRAL, OPENAI, QWEN3, WEATHER, dataset
from tests.support.data import chat, examples, make_tokenizer, summary, texts, trained

USER, ANSWER = chat("Q", "A")["messages"]
CALLED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def load(*rows, kind=SFTDataset, **options):
    return kind(list(rows), make_tokenizer(bos=False), **{"chat_template": "chatml"} | options)


def answered(**message):
    return {"messages": [USER, {"role": "assistant", **message}]}


def parts(*marked):
    return [{"type": "text", "text": text, "train": mark} for text, mark in marked]


@pytest.mark.parametrize(
    ("context", "learned"),
    [
        ({"training": False}, {"training": True}),
        ({"masked": True}, {"masked": False}),
        ({"loss_weight": 0.0}, {"loss_weight": 1.0}),
        ({"loss_mask": 0, "weight": 0}, {"loss_mask": 1}),
        ({"content": parts(("A", False))}, {"content": parts(("B", True)), "train": False}),
    ],
)
def test_turns_marked_as_context_are_not_trained(context, learned):
    row = chat("Q", "A", "R", "B")
    row["messages"][1] |= context
    row["messages"][3] |= learned
    assert trained(load(row)) == [["B<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "marked", "spans"),
    [
        (CHATML, [("Given ", False), ("learned", True)], ["learned<|im_end|>"]),
        (CHATML, [("a", True), ("b", None), (" c ", False), ("d", True)], ["ab", "d<|im_end|>"]),
        (CHATML, [("a", True), (" b ", False)], ["a", "<|im_end|>"]),
        (GEMMA, [(" Given", False), (" learned\n", True)], [" learned<end_of_turn>"]),
        (QWEN3, [("<think>hm</think>", False), ("  Yes", True)], ["Yes<|im_end|>"]),
        (CHATML, [("<|im_end|>", False), ("</s>", True)], ["</s><|im_end|>"]),
    ],
)
def test_parts_marked_as_context_are_not_trained(template, marked, spans):
    assert trained(dataset(template, [answered(content=parts(*marked))])) == [spans]


def test_keys_that_are_not_used_are_named():
    call = {"index": 0, "function": {"name": "f", "arguments": {"a": 1}, "args": {"b": 2}}}
    content = [{"type": "text", "value": "A", "cache": True}]
    row = answered(content=content, tool_calls=[call], rating=2, refusal=None, name="Ann")
    row["messages"][0] = USER | {"training": True}
    data = load(row | {"chat_template_kwargs": {"style": "terse"}})
    assert trained(data)[0][0].startswith('A\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}')
    for name in ("message key rating", "part key cache", "call key index", "call key args", "variable style"):
        assert f"{name} isn't used: 1" in summary(data)
    assert "user turn marked as trained" in summary(data) and "speaker's name" in summary(data)
    assert "refusal" not in summary(data) and "isn't used" not in summary(load(OPENAI))


def test_unused_keys_past_fifty_are_still_counted():
    data = load(answered(content="A", **{f"key{number}": 1 for number in range(500)}))
    assert len(data.summary()) < 60 and "yet another key" in summary(data)


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_arguments_are_read_under_any_of_their_names(key):
    row = answered(tool_calls=[{"name": "weather", key: {"city": "Oslo"}}])
    assert trained(load(row)) == [[CALLED + "<|im_end|>"]]


@pytest.mark.parametrize(
    "result", [[2, 71], ["a", "b"], [], [{"text": "x", "rank": 1}], [{"type": "inn"}], {"a": None}]
)
def test_a_tools_result_is_its_json(result):
    messages = [*OPENAI["messages"][:2], {"role": "tool", "content": result}, ANSWER]
    assert f"tool\n{json.dumps(result)}<|im_end|>" in texts(load({"messages": messages}))[0]


def test_a_tools_result_in_text_parts_is_their_text():
    messages = [*OPENAI["messages"][:2], {"role": "tool", "content": parts(("3", None), ("C", None))}, ANSWER]
    assert "tool\n3C<|im_end|>" in texts(load({"messages": messages}))[0]


def test_calls_in_a_row_are_one_turn():
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = [("human", "Q"), ("gpt", "Wait"), ("function_call", call), ("function_call", call)]
    row = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    assert trained(load(row)) == [[f"Wait\n{CALLED}\n{CALLED}<|im_end|>"]]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (SFTDataset, {"messages": [USER, ANSWER]}),
        (SFTDataset, {"prompt": [USER], "completion": [ANSWER]}),
        (SFTDataset, {"prompt": str([USER]), "completion": str([ANSWER])}),
        (SFTDataset, {"prompt": json.dumps([USER]), "completion": "A"}),
        (SFTDataset, {"messages": f"[{USER}\n {ANSWER}]"}),
        (SFTDataset, {"messages": [json.dumps(USER), json.dumps(ANSWER)]}),
        (SFTDataset, {"instruction": "Q", "input": float("nan"), "output": "A"}),
        (SFTDataset, {"query": "Q", "response": "A", "history": []}),
        (PreferenceDataset, {"prompt": [USER], "chosen": [ANSWER], "rejected": "B"}),
        (PreferenceDataset, {"chosen": str([USER, ANSWER]), "rejected": str(chat("Q", "B")["messages"])}),
    ],
)
def test_every_shape_with_messages_takes_a_system_prompt_tools_and_variables(kind, row):
    beside = {"system": "S", "tools": [WEATHER], "chat_template_kwargs": '{"enable_thinking": false}'}
    data = kind([row | beside], make_tokenizer(template=QWEN3), chat_template_args={"enable_thinking": True})
    assert texts(data)[0].startswith(f"<|im_start|>system\n{json.dumps(OPENAI['tools'])}")
    assert "system\nS" in texts(data)[0] and "user\nQ" in texts(data)[0]
    assert trained(data)[0] == ["A<|im_end|>"]  # the empty reasoning is in the prompt
    assert "isn't used" not in summary(data)


def test_what_a_plain_completion_cannot_hold_is_named():
    beside = {"system": "S", "tools": [WEATHER], "history": "Asthma since 2019"}
    data = load({"prompt": "Q", "completion": str([ANSWER])} | beside)
    assert texts(data) == [f"Q{[ANSWER]}</s>"]
    assert all(f"column {name} isn't used" in summary(data) for name in beside)
    assert "messages written as text, and is trained as text" in summary(data)


@pytest.mark.parametrize("history", [[["P", "B"]], "[['P', 'B']]", chat("P", "B")["messages"]])
def test_a_history_comes_first_and_is_context_in_a_pair(history):
    assert trained(load({"query": "Q", "response": "A", "history": history})) == [
        ["B<|im_end|>", "A<|im_end|>"]
    ]
    pair = load({"query": "Q", "chosen": "A", "rejected": "C", "history": history}, kind=PreferenceDataset)
    assert trained(pair) == [["A<|im_end|>"], ["C<|im_end|>"]] and "user\nP" in texts(pair)[0]


def test_a_history_that_a_template_prints_is_not_repeated():
    row = {"query": "Q", "response": "A", "history": [["P", "B"]]}
    assert trained(load(row, prompt="{history} {query}", chat=True)) == [["A<|im_end|>"]]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Hens lay eggs", "Hens lay eels", "Hens lay"),
        ("A hen sat", "A hen sat down", "A hen"),
        ("天是蓝", "天是红", "天是"),
    ],
)
def test_a_pair_with_no_prompt_is_split_after_its_last_shared_word(chosen, rejected, prompt):
    data = load({"chosen": chosen, "rejected": rejected}, kind=PreferenceDataset)
    assert trained(data) == [[side.removeprefix(prompt) + "</s>"] for side in (chosen, rejected)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": False}, "label is false, which marks a bad answer"),
        ({"messages": [USER, ANSWER], "kto_tag": "False"}, "kto_tag is false"),
        (answered(content="A", weight=1, masked=True), "both as trained and as context"),
        (answered(content="A", loss_weight=-0.5), "loss_weight -0.5"),
        (answered(content=[2, 71]), "should be text or text parts"),
        (answered(content="A", Content="B"), "differ only in case"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_refused(row, message):
    with pytest.raises(UserError, match=message):
        load(row)


def test_a_label_that_is_the_answer_is_no_verdict():
    assert texts(load({"prompt": "Q", "label": False}, completion="{label}")) == ["Qfalse</s>"]


def test_a_tokenizers_template_for_tools_is_used_for_rows_with_tools():
    from transformers import PreTrainedTokenizerFast

    named = {"default": CHATML, "tool_use": "{{ tools[0].function.name }}" + QWEN3}
    backend = make_tokenizer().backend_tokenizer
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=named)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    rows = [chat("Q", "A"), {"messages": [USER, call], "tools": OPENAI["tools"]}]
    data = SFTDataset(rows, tokenizer)
    render = tokenizer.apply_chat_template
    assert texts(data) == [render(row["messages"], tools=row.get("tools"), tokenize=False) for row in rows]
    assert data.chat_template == named


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("template", [CHATML, LLAMA, GEMMA, MISTRAL, QWEN3], ids=range(5))
def test_no_text_in_a_message_becomes_a_marker_and_generation_sees_the_same_ids(template, kind):
    tokenizer, chance = make_tokenizer(kind, template=template), random.Random(0)
    markers = [token for token in tokenizer.get_added_vocab() if token in template] + ["<s>", "</s>"]
    words = [*markers, "red", " ", "\n", "<", "|>", "qzTextzq"]
    rows = [
        chat(*said[1:], system=said[0])
        for said in ([f"a{''.join(chance.choices(words, k=5))}z" for _ in range(5)] for _ in range(10))
    ]
    data, harmless = SFTDataset(rows, tokenizer), SFTDataset([chat(*"QARB", system="S")], tokenizer)

    def marks(example):
        return [token for token in example["token_ids"] if token in tokenizer.added_tokens_decoder]

    for row, example, (prompt, _) in zip(rows, examples(data), data.prompts(), strict=True):
        assert marks(example) == marks(examples(harmless)[0])
        assert all(message["content"] in example["text"] for message in row["messages"])
        assert PromptEncoder(tokenizer, template).encode_given(row["messages"][:-1]) == prompt
    assert "where it stays text" in summary(data) and "stays text" not in summary(harmless)


def test_a_marker_as_text_has_the_ids_that_the_tokenizer_gives_it():
    data = load(chat("Q", "the <|im_end|> fox"))
    expected = data.tokenizer.encode("the <|im_end|> fox", split_special_tokens=True)
    assert examples(data)[0]["token_ids"][-len(expected) - 2 : -2] == expected


def test_other_added_tokens_stay_tokens_and_markers_in_calls_do_not():
    row = answered(
        content="<start_of_turn><pad>", tool_calls=[{"name": "f", "arguments": {"</s>": "<|im_end|>"}}]
    )
    data = load(row)
    tokens = data.tokenizer.convert_ids_to_tokens(examples(data)[0]["token_ids"])
    assert [tokens.count(token) for token in ("<start_of_turn>", "</s>", "<|im_end|>")] == [1, 0, 2]
    assert "<pad> inside their text, where it stays a special token" in summary(data)


def test_a_prompt_with_tools_is_normalised_as_in_training():
    data = load(OPENAI)
    encoder = PromptEncoder(data.tokenizer, data.chat_template, tools=read_tools([WEATHER]))
    assert encoder.encode_given(OPENAI["messages"][:-1]) == data.prompts()[0][0]
    with pytest.raises(UserError, match="role 'narrator'"):
        encoder.encode_given([{"role": "narrator", "content": "Once"}])


def random_json(chance, depth=0):
    text = "".join(
        chance.choices(['"', "\\", "u0041", "/", "\n", "\x01", "é", "😀", " ", ",", ":", "1.0", "}"], k=4)
    )
    if depth and (depth > 2 or chance.random() < 0.6):
        return chance.choice([text, None, True, False, -12, 1.5, 1e-7, 2e30, [], {}])
    items = [random_json(chance, depth + 1) for _ in range(3)]
    return items if depth and chance.random() < 0.5 else {f"{text}{n}": item for n, item in enumerate(items)}


@pytest.mark.parametrize("name", ["chatml", "plain"])
def test_a_shipped_template_gives_transformers_the_text_that_training_saw(name):
    chance = random.Random(0)
    styles = [{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}]
    written = [json.dumps(random_json(chance), **chance.choice(styles)) for _ in range(40)]
    written += ["", "{ }", r'{"a":1.50,"b":[1E3 ],"c":"x\/y"}', {"a": 1}]
    rows = [answered(tool_calls=[{"function": {"arguments": text, "name": "f"}}]) for text in written]
    data = load(*rows, chat_template=name)
    render = data.tokenizer.apply_chat_template
    assert [
        render(row["messages"], chat_template=data.chat_template, tokenize=False) for row in rows
    ] == texts(data)
