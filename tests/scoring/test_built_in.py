import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF

from kithara_lite.evaluation.task_metrics import summarise
from kithara_lite.scoring.answer import Reply
from kithara_lite.scoring.calling import Caller
from kithara_lite.scoring.scorers import load_scorers


def one(entry, text, expected=None, tokens=0):
    [scores] = Caller().score(load_scorers([entry], "metrics"), [[Reply("", text, [1] * tokens, expected)]])
    [[value]] = scores.values.values()
    return value


def figure(entry, texts, expected):
    [scorer], answers = (
        load_scorers([entry], "metrics"),
        [Reply("", a, [], b) for a, b in zip(texts, expected, strict=True)],
    )
    return summarise(scorer, answers, Caller().score([scorer], [answers])[0].values[scorer.name])


@pytest.mark.parametrize(
    ("entry", "text", "expected", "value"),
    [
        ("exact_match", " red\n", "red", 1),
        ("exact_match", "<think>\n\n</think>\n\nred", "red", 1),
        ("accuracy", "<|channel|>analysis<|message|>blue?<|end|><|channel|>final<|message|>red", "red", 1),
        ("valid_json", "<think>a</think>{}", None, 1),
        ("number_match", "<think>17, or is it 18", "#### 18", 0),
        ("number_match", "<|channel|>analysis<|message|>17, or is it 18", "18", 0),
        ("accuracy", "red", " ", None),
        ("number_match", "#### Step 1: add\nThe answer is 18.", "18", 1),
        ("number_match", "#### **$18**\nNext: 4", "18", 1),
        ("number_match", r"\boxed{9\,500}", "9{,}500", 1),
        ("number_match", r"\boxed{-\$5}", "-5", 1),
        ("exact_match", "Red", "red", 0),
        ("exact_match", "red", None, None),
        ("accuracy", " Card  arrival.\nMessage: and so on", "card arrival", 1),
        ("accuracy", "card arrival late", "card arrival", 0),
        ("accuracy", "C", "C++", 0),
        ("accuracy", "a\nc", "a\nb", 0),
        ("accuracy", "", "a", 0),
        ("number_match", "3 + 4 = 7, so it costs $1,200.00.", "2 * 600\n#### 1200", 1),
        ("number_match", "#### 18\nNext: 4 apples", "18", 1),
        ("number_match", r"\boxed{\frac{1}{2}} of 8", "0.5", 1),
        ("number_match", "It is -$5", "-5", 1),
        ("number_match", "10-5", "-5", 0),
        ("number_match", "1,2,3", "3", 0),
        ("number_match", "50", "3480,50", 0),
        ("number_match", "It comes to 3480.5 euros", "3480,50", 1),
        ("number_match", "3.480,50 €", "3480.5", 1),
        ("number_match", "7 000", "41 000", 0),
        ("number_match", "41,000", "41 000", 1),
        ("number_match", "About <b>18 km</b> (by road) 😀", "18", 1),
        ("number_match", "答案是18个", "18", 1),
        ("number_match", r"\boxed{18", "18", 0),
        ("number_match", r"So it is \sqrt{28}.", r"2\sqrt{7}", 1),
        ("number_match", r"So it is 7\sqrt{2}.", r"2\sqrt{7}", 0),
        ("number_match", r"So it is 2\sqrt{7}.", "7", 0),
        ("number_match", r"\boxed{(1, 8)}", r"They cross at $(1, 5)$.", 0),
        ("number_match", r"At \left( 1,5 \right).", r"They cross at $(1, 5)$.", 1),
        ("number_match", r"\boxed{16}", r"\boxed{16\pi}", 0),
        ("number_match", "16π", r"\boxed{16\pi}", 1),
        ("number_match", "The answer is $(x+1)^2$.", "x^2 + 2x + 1", 1),
        ("number_match", "2 + 18", "20", 0),
        ("number_match", r"\boxed{4 \times 5}", "20", 0),
        ("number_match", "x = (25) - 5", "20", 0),
        ("number_match", "2 + 18 = 20", "20", 1),
        ("number_match", r"\boxed{2 \times 10^{-3}}", "0.002", 1),
        ("number_match", r"\boxed{\sqrt{2} + 1}", r"1 + \sqrt{2}", 1),
        ("number_match", "y = 3", "y = 2x + 3", 0),
        ("number_match", "2.5", r"2\frac{1}{2}", 1),
        ("number_match", "45", r"45^\circ", 1),
        ("valid_json", "<|channel|>final <|constrain|>json<|message|>[1]", None, 1),
        ("exact_match", "<|channel|>analysis<|message|>red<|end|><|start|>assistant<|channel|>", "red", 0),
        ("number_match", "about .5", "5e-1", 1),
        ("number_match", "12345678901234567891", "12345678901234567892", 0),
        ("number_match", "0/0", "0/0", 0),
        ("number_match", "9" * 5000, "9", 0),
        ("number_match", "none", "0", 0),
        ("number_match", "4", "four", None),
        ("valid_json", ' {"a": [1, null]}\n', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", "{'a': 1}", None, 0),
        ("valid_json", "[" * 100_000, None, 0),
        ("format:<a>.*</a>", " <a>x\ny</a>\n", None, 1),
        ("format:<a>.*</a>", "<a>x</a> more", None, 0),
        ("format:x.py:f", "x.py:f", None, 1),
        ("rougeL", "Привет, мир", "привет мир", 1),
        ("rouge1", "我爱你", "我爱他", 2 / 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_answer(entry, text, expected, value):
    assert one(entry, text, expected) == pytest.approx(value)


def test_length():
    assert [one(entry, "", tokens=6) for entry in ("length", "length:6", "length:4", "length:12")] == [
        6,
        0,
        -0.5,
        -0.5,
    ]


@pytest.mark.parametrize(
    "form",
    [
        '<tool_call>\n{"name": "NAME", "arguments": {"city": "CITY", "days": 2}}\n</tool_call>',
        '{"name": "NAME", "parameters": {"days": 2.0, "city": "CITY"}}',
        '[TOOL_CALLS] [{"name": "NAME", "arguments": {"city": "CITY", "days": 2}, "id": "call00001"}]',
        '{"tool_calls":[{"function":{"name":"NAME","arguments":"{\\"city\\":\\"CITY\\",\\"days\\":2}"}}]}',
        '[TOOL_CALLS]NAME[ARGS]{"city": "CITY", "days": 2}',
        ' to=functions.NAME<|channel|>commentary json<|message|>{"city": "CITY", "days": 2}',
        "<function=NAME>\n<parameter=city>\nCITY\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
        '<|tool_call>call:NAME{city:<|"|>CITY<|"|>,days:2}<tool_call|>',
    ],
)
def test_tool_calls_match_by_name_and_arguments(form):
    def call(name="weather", city="Oslo, a:b"):
        return form.replace("NAME", name).replace("CITY", city)

    expected = '{"name": "weather", "arguments": {"days": 2, "city": "Oslo, a:b"}}'
    assert one("tool_call_match", f"<think>{call('draft')}</think>I will look. {call()}", expected) == 1
    for wrong in (call(name="time"), call(city="Bergen"), call() + call(), call()[:25], "No."):
        assert one("tool_call_match", wrong, call()) == 0
    assert one("tool_call_match", call(), "Hello") is None


@pytest.mark.parametrize("entry", ["tool_call_match", "exact_match"])
def test_an_argument_written_without_its_type_has_the_expected_one(entry):
    def call(code, urgent):
        parts = f"<parameter=code>\n{code}\n</parameter>\n<parameter=urgent>\n{urgent}\n</parameter>"
        return f"<tool_call>\n<function=post>\n{parts}\n</function>\n</tool_call>"

    expected = '{"name": "post", "arguments": {"urgent": false, "code": "1010"}}'
    answers = [call(1010, "False"), call(1010, "false"), call(1011, "False"), call(1010, "True")]
    assert [one(entry, text, expected) for text in answers] == [1, 1, 0, 0]


def test_mathematics_is_compared_off_the_main_thread_too():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(one, "number_match", r"\sqrt{44}", r"2\sqrt{11}").result() == 1


def test_rouge_and_chrf_are_their_libraries():
    draw, words = random.Random(0), ["The", "cat's", "sat,", "on", "a_mat", "3.5", "dogs!", "\n"]
    for _ in range(30):
        text, expected = (" ".join(draw.choices(words, k=draw.randrange(9))) for _ in "ab")
        for kind, theirs in RougeScorer(["rouge1", "rouge2", "rougeL"]).score(expected, text).items():
            assert one(kind, text, expected) == theirs.fmeasure
        assert one("chrf", text, expected) == CHRF().sentence_score(text, [expected]).score / 100


def test_a_mean_leaves_out_the_rows_that_it_does_not_apply_to():
    value, error = figure("number_match", ["1", "2", "3", "4"], ["1", "2", "0", "none"])
    assert (value, error) == pytest.approx((2 / 3, np.std([1, 1, 0], ddof=1) / 3**0.5))
    assert figure("number_match", ["1"], ["1"]) == (1, None)
    assert figure("number_match", ["1"], ["none"]) == (None, None)


def test_macro_f1_is_over_the_expected_labels():
    value, _ = figure("macro_f1", ["a", "a", "junk", "a", "b", "b"], ["a", "a", "a", "b", "b", "c"])
    assert value == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


def test_the_error_of_macro_f1_is_its_spread_over_fresh_samples():
    draw = np.random.default_rng(0)

    def sample():
        wanted = draw.choice(3, 300, p=[0.7, 0.2, 0.1])
        return np.where(draw.random(300) < 0.7, wanted, draw.choice(3, 300)), wanted

    def f1(given, wanted):
        return np.mean(
            [
                2 * np.sum((given == k) & (wanted == k)) / (np.sum(given == k) + np.sum(wanted == k))
                for k in range(3)
            ]
        )

    given, wanted = sample()
    value, error = figure("macro_f1", map(str, given), map(str, wanted))
    assert value == pytest.approx(f1(given, wanted))
    assert error == pytest.approx(np.std([f1(*sample()) for _ in range(500)]), rel=0.15)
