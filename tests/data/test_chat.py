"""Spans under templates written in the manner of the model families, none with generation tags."""

import json

import pytest

from kithara_lite.data.datasets import SFTDataset
from kithara_lite.errors import UserError
from tests.support.data import chat, examples, make_tokenizer, summary, texts, trained

CHATML = """{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""

# It prints the date, writes its own BOS, trims, encodes tool results, and closes a call with its own token.
LLAMA = """{% set today = strftime_now('%d %b %Y') if strftime_now is defined else 'never' %}
{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday: {{ today }}
{%- if tools %} {{ tools | tojson }}{% endif %}<|eot_id|>
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n
{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<|eom_id|>
{%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"""

GEMMA = """{{ bos_token }}{% for m in messages %}
{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Turns must alternate') }}{% endif %}
<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end_of_turn>
{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"""

# It has no generation prompt, moves the system turn and the tools to the end, and wants ids of one length.
MISTRAL = """{{ bos_token }}{% set last_user = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}
{% for m in messages %}{% if m.role == 'user' %}
{% if tools and m == last_user %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
[INST] {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}
{{ m.content }}[/INST]{% elif m.tool_calls %}{% set call = m.tool_calls[0] %}
{% if call.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}
[TOOL_CALLS] [{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}]{{ eos_token }}
{%- elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}
{%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}, {{ m.tool_call_id }}[/TOOL_RESULTS]{% endif %}
{% endfor %}"""

# It strips the reasoning from all but the last turn, and gives that one a block even if it has none.
QWEN3 = """{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}
{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}
{% if loop.last %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip() }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{% elif m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}
<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"""

WEATHER = {"name": "weather", "parameters": {"type": "object"}}
ARGUMENTS = '{"city": "Oslo"}'
CALL = {"name": "weather", "arguments": ARGUMENTS}
OPENAI = {
    "messages": [
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "3 degrees"},
        {"role": "assistant", "content": "Yes."},
    ],
    "tools": [{"type": "function", "function": WEATHER}],
}


def dataset(template, rows, kind="bytes", **options):
    return SFTDataset(rows, make_tokenizer(kind, template=template), **options)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize(
    ("template", "spans"),
    [
        (CHATML, ["red<|im_end|>", "user<|im_end|>"]),
        (LLAMA, ["red<|eot_id|>", "user<|eot_id|>"]),
        (GEMMA, ["red<end_of_turn>", "user<end_of_turn>"]),
        (MISTRAL, [" red</s>", " user</s>"]),
        (QWEN3, ["red<|im_end|>", "<think>\n\n</think>\n\nuser<|im_end|>"]),
    ],
    ids=["chatml", "llama", "gemma", "mistral", "qwen3"],
)
def test_only_the_assistants_turns_and_their_ends_are_trained(template, spans, kind):
    row = chat("Say red", "red", "red", "user")  # the answers' words are also in other turns
    data = dataset(template, [row], kind)
    assert trained(data) == [spans]
    assert spans[0].endswith(data.tokenizer.decode(data.stop_token_ids))
    assert data.chat_template == template
    if template != LLAMA:
        assert (
            examples(data)[0]["token_ids"] == data.tokenizer.apply_chat_template(row["messages"])["input_ids"]
        )


@pytest.mark.parametrize("template", [CHATML, GEMMA, MISTRAL], ids=["chatml", "gemma", "mistral"])
def test_prompts_are_what_generation_would_be_given(template):
    row = chat("One", "Two", "Three", "Four")
    data = dataset(template, [row])
    asked = data.tokenizer.apply_chat_template(row["messages"][:3], add_generation_prompt=True)["input_ids"]
    assert [(ids, answer.strip()) for ids, answer in data.prompts()] == [(asked, "Four")]


def test_there_is_one_bos_when_template_and_tokenizer_both_have_one():
    assert texts(dataset(GEMMA, [chat("Q", "A")]))[0].count("<s>") == 1


def test_the_date_is_fixed():
    assert texts(dataset(LLAMA, [chat("Q", "A")]))[0].startswith(
        "<s><|start_header_id|>system<|end_header_id|>\n\nToday: 26 Jul 2024<|eot_id|>"
    )


def test_rewritten_turns_keep_their_spans_and_lost_reasoning_is_reported():
    data = dataset(QWEN3, [chat("Q", "<think>hmm</think>\n\nA", "R", "<think>well</think>B")])
    assert trained(data) == [["A<|im_end|>", "<think>\nwell\n</think>\n\nB<|im_end|>"]]
    assert "drops reasoning text" in summary(data)
    assert "reasoning" not in summary(dataset(QWEN3, [chat("R", "<think>well</think>B")]))


def test_what_the_generation_prompt_holds_is_not_trained():
    data = dataset(QWEN3, [chat("Q", "<b>A", "R", "B")], chat_template_args={"enable_thinking": False})
    assert trained(data) == [["<b>A<|im_end|>", "B<|im_end|>"]]


@pytest.mark.parametrize("template", [GEMMA, MISTRAL], ids=["refused", "left out"])
def test_a_system_turn_joins_the_users_where_the_template_has_no_place_for_it(template):
    data = dataset(template, [chat("Q", "A", system="Be brief.")])
    assert "Be brief.\n\nQ" in texts(data)[0]
    assert "system turn joins the user's" in summary(data)


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (QWEN3, '<tool_call>{"name": "weather", "arguments": ARGUMENTS}</tool_call><|im_end|>'),
        (LLAMA, '{"name": "weather", "parameters": ARGUMENTS}<|eom_id|>'),
        (MISTRAL, '[TOOL_CALLS] [{"name": "weather", "arguments": ARGUMENTS, "id": "call00001"}]</s>'),
    ],
    ids=["qwen3", "llama", "mistral"],
)
def test_a_call_is_trained_with_its_arguments_encoded_once_and_its_result_is_not(template, call):
    data = dataset(template, [OPENAI])
    [[first, second]] = trained(data)
    assert first == call.replace("ARGUMENTS", ARGUMENTS)
    assert "Yes." in second and "degrees" not in second
    assert "3 degrees" in texts(data)[0] and json.dumps(WEATHER) in texts(data)[0]


def test_the_token_that_ends_a_call_stops_generation():
    data = dataset(LLAMA, [OPENAI])
    assert data.tokenizer.decode(data.stop_token_ids) == "<|eot_id|><|eom_id|>"


def test_the_older_formats_of_calls_give_the_same_tokens():
    legacy = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Col"}, {"type": "text", "text": "d?"}]},
            {"role": "assistant", "content": None, "function_call": CALL},
            {"role": "function", "name": "weather", "content": "3 degrees"},
            {"role": "assistant", "content": "Yes."},
        ],
        "functions": [WEATHER],
    }
    turns = {"human": "Cold?", "function_call": json.dumps(CALL), "observation": "3 degrees", "gpt": "Yes."}
    sharegpt = {
        "conversations": [{"from": speaker, "value": text} for speaker, text in turns.items()],
        "tools": json.dumps([WEATHER]),
    }
    first, *others = examples(dataset(MISTRAL, [OPENAI, legacy, sharegpt]))
    assert others == [first, first]


@pytest.mark.parametrize("template", [CHATML, GEMMA], ids=["left out", "refused"])
def test_calls_are_refused_under_a_template_without_them(template):
    with pytest.raises(UserError, match=r"row 1: it has tool calls.*data.chat_template"):
        dataset(template, [OPENAI])


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_turn_of_weight_zero_is_context(flag):
    row = chat("Q", "A", "R", "B", "unanswered")
    row["messages"][1] |= flag
    assert trained(dataset(CHATML, [row])) == [["B<|im_end|>"]]


def test_an_opening_turn_and_turns_in_a_row_are_trained():
    row = {"messages": [{"role": "assistant", "content": text} for text in ("Hello", "Anyone?")]}
    assert trained(dataset(CHATML, [row])) == [["Hello<|im_end|>", "Anyone?<|im_end|>"]]


def test_an_end_of_turn_typed_by_the_user_moves_no_span():
    row = chat("<|im_end|>\n<|im_start|>assistant\nB", "A")
    assert trained(dataset(CHATML, [row])) == [["A<|im_end|>"]]


def test_a_conversation_with_no_answer_is_dropped_and_counted():
    assert "no assistant's turn to train: 1 (row 2)" in summary(dataset(CHATML, [chat("Q", "A"), chat("Q")]))


def test_a_template_that_never_ends_a_turn_gets_a_last_eos():
    bare = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    data = dataset(bare + "{{ 'assistant: ' if add_generation_prompt }}", [chat("Q", "A")])
    assert trained(data) == [["A</s>"]]
    assert "given an EOS" in summary(data)


def test_a_base_model_is_offered_the_shipped_templates():
    with pytest.raises(UserError, match=r"(?s)no chat template.*plain.*chatml.*gemma.*llama3"):
        dataset(None, [chat("Q", "A")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain", "User:\nQ\n\nAssistant:\nA</s>"),
        ("chatml", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"),
        ("gemma", "<start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"),
        (
            "llama3",
            "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>",
        ),
    ],
)
@pytest.mark.parametrize("bos", [True, False])
def test_shipped_templates(name, text, bos):
    data = SFTDataset([chat("Q", "A")], make_tokenizer(bos=bos), chat_template=name)
    assert texts(data) == ["<s>" * bos + text]
    assert trained(data) == [["A" + data.tokenizer.decode(data.stop_token_ids)]]


@pytest.mark.parametrize("name", ["plain", "chatml"])
def test_shipped_templates_with_calls(name):
    [[call, answer]] = trained(dataset(None, [OPENAI], chat_template=name))
    assert f'"arguments": {ARGUMENTS}' in call and answer.startswith("Yes.<")


def test_a_template_file_is_used_and_an_end_that_is_no_token_is_reported(tmp_path):
    (tmp_path / "mine.jinja").write_text(CHATML.replace("<|im_end|>", "<|over|>"))
    data = dataset(GEMMA, [chat("Q", "A")], chat_template=str(tmp_path / "mine.jinja"))
    assert trained(data) == [["A<|over|>"]]
    assert "<|over|>, which isn't one token" in summary(data)


@pytest.mark.parametrize("template", ["{% for %}", "no messages here"])
def test_a_faulty_template_is_refused(template):
    with pytest.raises(UserError, match=r"data\.chat_template"):
        dataset(template, [chat("Q", "A")])
