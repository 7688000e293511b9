import contextlib
import gzip
import random
import re

import pytest

from kithara_lite.config.loading import load_config
from kithara_lite.errors import UserError

CLEAN = """\
# Café
model:
  name: données
data:
  prompt: |
    Say “{text}”\xa0:
  completion: " {a}"
train:
  steps: 5
"""


@pytest.fixture
def load(tmp_path):
    def load_saved(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load_saved


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_and_line_endings_give_the_same_config(load, capsys, encoding, newline):
    config = load(CLEAN.replace("\n", newline).encode(encoding))
    assert (config.model.name, config.data.prompt, config.train.steps) == (
        "données",
        "Say “{text}”\xa0:\n",
        5,
    )
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("Přečtěte si zprávu a určete, čeho se týká. Zpráva: {text} Odpověď:", "cp1250"),
        ("Прочитайте сообщение и определите тему: {text}", "cp1251"),
        ("質問に答えてください: {text}", "shift_jis"),
        ("¿Qué año? {text}", "cp1252"),
        ("très {text}", "cp1252"),
        ("It’s £{text}", "cp1252"),
    ],
)
def test_a_legacy_encoding_is_read_and_named(load, capsys, prompt, encoding):
    text = f"model: {{name: google/gemma-2-2b}}\ndata:\n  train: rows.jsonl\n  prompt: '{prompt}'\n"
    assert load(text.encode(encoding)).data.prompt == prompt
    assert "is not UTF-8, so it was read as" in " ".join(capsys.readouterr().err.split())


def test_valid_utf8_is_never_taken_for_another_encoding(load):
    prompt = "~{<:Ky2;S{#,NpJ)l6HK!#~} <meta charset=koi8-r> é"
    for text in (prompt, prompt[:-1]):
        assert load(f"model: {{name: m}}\ndata: {{prompt: '{text}'}}").data.prompt == text


def test_a_file_that_is_not_text_is_refused(load):
    with pytest.raises(UserError, match="is not text"):
        load(gzip.compress(CLEAN.encode(), mtime=0))


def test_document_marks_empty_sections_and_merges_are_read(load):
    assert load(f"---\n{CLEAN}mesh:\n  # data: 2\n---\n") == load(CLEAN)
    config = load("model: {name: &n m}\noutput_dir: *n\ntrain: {<<: {steps: 1, seed: 2}, steps: 3}")
    assert (config.output_dir, config.train.steps, config.train.seed) == ("m", 3, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  steps", "\tsteps", "line 9: there is a tab"),
        ("steps: ", "steps:\t", "line 9: there is a tab"),
        ("  steps", "\xa0\xa0steps", "line 9: there is a non-breaking"),
        ("steps: ", "steps:\xa0", "line 9: there is a non-breaking"),
        ("données", "données\u200b", "line 3: there is a non-breaking or invisible"),
        ('" {a}"', "“ {a}”", "line 7: there are curly quotes"),
        ('" {a}"', "“A: {a}”", "line 7: there are curly quotes"),
        ('" {a}"', "A: {a}", "line 7: this value needs quotes"),
        ('" {a}"', "{a} or {b}", "line 7: this value needs quotes"),
        ('" {a}"', '" {a}', "line 7: this is not valid YAML"),
        ("données", "*.jsonl", "line 3: this value needs quotes"),
        ("données", '"C:\\data"', "line 3: a backslash"),
        ("données", '"\\UFFFFFFFF"', "line 3: a backslash"),
        ("données", "a\x07", "line 3: there is a control character (U+0007)"),
        ("données", "!!python/name:os.getcwd", "line 3: the tag"),
        ("steps: 5", "steps:5", "not steps:5. Under it, write each key with a colon and a space"),
        ("steps: 5", "seed: 1\n  steps = 5", "line 10: write a key, a colon, a space"),
        ("train:", "---\ntrain:", "line 9: a second YAML document"),
        ("# Café", "```yaml", "line 1: there is a Markdown code fence"),
        (CLEAN, "# nothing\n", "is empty"),
        (CLEAN, "", "is empty"),
        (CLEAN, "- a\n", "a config is a mapping"),
    ],
)
def test_what_yaml_would_misread_is_named(load, old, new, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "content",
    [
        "#" * 2**20,
        "a: " + "[" * 5000,
        "a: &a [*a]",
        "a: [" + "1," * 6000 + "]",
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
        f"a: &a {'x' * 10_000}\nb: [{'*a,' * 100}]",
    ],
    ids=["size", "depth", "cycle", "values", "aliases", "aliased text"],
)
def test_limits(load, content):
    with pytest.raises(UserError, match="the limit"):
        load(content)


def test_damaged_files_never_crash(load):
    rng = random.Random(0)
    loaded = 0
    for _ in range(400):
        content = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = [rng.choice(b"\n\r\t :-[]{}&*!?|>'\"\\#%<\0\x81\xff")]
        with contextlib.suppress(UserError):
            loaded += load(bytes(content)) is not None
    assert 0 < loaded < 400
