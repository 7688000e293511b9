"""Images in the files and layouts that people have, the files that are refused, and the token cache."""

import base64
import json
import os
import shutil
import socket
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from transformers.image_utils import load_image

from kithara_lite.config.data_schema import DataConfig
from kithara_lite.config.loading import load_config
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.datasets import PreferenceDataset, SFTDataset
from kithara_lite.data.example import Example, Tokens
from kithara_lite.data.from_config import datasets_as_trained
from kithara_lite.data.prompt_dataset import PromptDataset
from kithara_lite.data.prompts import read_prompts
from kithara_lite.data.readers import image_files, mixing
from kithara_lite.data.records import Notes
from kithara_lite.errors import UserError
from kithara_lite.inference.prompts import TextCodec
from tests.support.data import chat, make_tokenizer, summary, texts, trained, write_jsonl
from tests.support.images import assistant, encoded, noise, seeing_tokenizer, user
from tests.support.memory_bucket import bucket_in_memory

ONE, TWO = encoded(noise(1)), encoded(noise(2, 9, 30))
ADDRESS = "data:image/png;base64," + base64.b64encode(ONE).decode()
QUESTION = {"type": "text", "text": "Colour?"}


@pytest.fixture(scope="module")
def tokenizer():
    return seeing_tokenizer(do_image_splitting=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    (tmp_path / "data/pictures/one.png").write_bytes(ONE)
    (tmp_path / "data/pictures/two.png").write_bytes(TWO)
    return tmp_path / "data"


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, assistant("red")]}


def seen(data):
    examples = [data.store[number] for number in range(len(data.store.index))]
    return [(one.tokens.tolist(), [image.patches().tolist() for image in one.images]) for one in examples]


PATH = "pictures/one.png"
LAYOUTS = {
    "a part": said({"type": "image", "image": PATH}, QUESTION),
    "a part with a path": said({"type": "image", "path": PATH}, QUESTION),
    "a part with no type": said({"image": PATH}, QUESTION),
    "a part in base64": said({"type": "image", "base64": base64.b64encode(ONE).decode()}, QUESTION),
    "OpenAI's": said({"type": "image_url", "image_url": {"url": ADDRESS, "detail": "low"}}, QUESTION),
    "OpenAI's responses": said({"type": "input_image", "image_url": ADDRESS}, QUESTION),
    "TRL's parts": said({"type": "image", "text": None}, QUESTION) | {"images": [PATH]},
    "TRL's text": chat("Colour?", "red") | {"image": PATH},
    "TRL's prompt": {"prompt": [user(None, "Colour?")], "completion": [assistant("red")], "images": [PATH]},
    "LLaMA-Factory's": chat("<image>Colour?", "red") | {"images": [PATH]},
    "LLaMA-Factory's Alpaca": {"instruction": "<image>Colour?", "output": "red", "images": [PATH]},
    "LLaVA's": {
        "conversations": [{"from": "human", "value": "<image>\nColour?"}, {"from": "gpt", "value": "red"}],
        "image": PATH,
    },
    "columns": {"Image Path": " pictures\\one.png", "question": "Colour?", "answer": "red"},
    "text beside an answer": {"image": {"bytes": None, "path": PATH}, "text": "Colour?", "answer": "red"},
}


@pytest.fixture(scope="module")
def wanted(tokenizer):
    return seen(SFTDataset([{"messages": [user(noise(1), "Colour?"), assistant("red")]}], tokenizer))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_example(name, folder, tokenizer, wanted):
    data = SFTDataset(write_jsonl(folder / "rows.jsonl", [LAYOUTS[name]]), tokenizer, chat=True)
    assert seen(data) == wanted and "isn't" not in summary(data)
    [prompt] = data.read_prompts()
    assert (prompt.ids, prompt.expected) == data.prompts()[0] and prompt.ids.images == data.store[0].images
    assert ADDRESS[-40:] not in json.dumps(prompt.row)
    assert "Colour?" in (shown := json.dumps(prompt.prompt)) and "ufdd0" not in shown


def test_tables_and_folders_give_it_too(folder, tokenizer, wanted):
    (folder / "rows.csv").write_text(f"photo;label\n{PATH};red\n")
    (folder / "metadata.csv").write_text(f"file_name,label\n{PATH},red\n")
    shutil.copytree(folder, folder.parent / "splits/train")
    table = pyarrow.Table.from_pylist([{"images": [{"bytes": ONE, "path": "gone.png"}], "label": "red"}])
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    settings = {"prompt": "Colour?", "completion": "{label}", "chat": True}
    assert seen(SFTDataset(folder / "rows.csv", tokenizer, images="photo", **settings)) == wanted
    for source in (folder, folder / "metadata.csv", folder.parent / "splits", folder / "rows.parquet"):
        assert seen(SFTDataset(source, tokenizer, **settings)) == wanted
        assert seen(SFTDataset(source, tokenizer, streaming=True, **settings)) == wanted
    with pytest.raises(UserError, match=r"Set data\.images=photo"):
        SFTDataset(folder / "rows.csv", tokenizer, images="foto", **settings)
    with pytest.raises(UserError, match=r"data\.images names the column foto"):
        SFTDataset([{"label": "red"}], tokenizer, images="foto", **settings)
    with pytest.raises(UserError, match=r'(?s)an image and no answer.*completion: "\{label\}"'):
        SFTDataset(folder, tokenizer)
    with pytest.raises(UserError, match=r"Leave \{image\} out"):
        SFTDataset(folder, tokenizer, prompt="{image} Colour?", completion="{label}")


def test_rows_have_any_number_of_images_in_their_order(folder, tokenizer):
    lines = [
        "images,question,answer",
        f"\"['pictures/two.png', '{PATH}']\",a<image>b<image>,red",
        ",Hi,red",
        "[],Hi,red",
    ]
    (folder / "rows.csv").write_text("\n".join([*lines, f"{PATH},Hi,red", "pictures/two.png,Hi,red"]))
    data = SFTDataset(folder / "rows.csv", tokenizer, chat=True)
    assert [[image.file() for image in data.store[n].images] for n in range(5)] == [
        [TWO, ONE],
        [],
        [],
        [ONE],
        [TWO],
    ]
    assert data.image_tokens().ravel().tolist() == [8, 0, 0, 4, 4]
    assert len(set(data.column("key").ravel())) == 4  # another image is another prompt


@pytest.mark.parametrize(
    "saved, named", [("caf\u00e9.png", "cafe\u0301.png"), ("cafe\u0301.png", "caf\u00e9.png")]
)
def test_an_accent_in_a_name_matches_however_it_is_composed(saved, named, folder, tokenizer):
    (folder / saved).write_bytes(TWO)
    data = SFTDataset(write_jsonl(folder / "rows.jsonl", [{"image": named, "text": "red"}]), tokenizer)
    assert next(data.images()).file() == TWO


def test_rows_with_images_are_chat_unless_that_is_turned_off(tokenizer):
    rows = [{"prompt": "Colour?", "completion": "red"} | more for more in ({"image": ONE}, {"image": ""}, {})]
    usual, plain = (SFTDataset(rows, tokenizer, **given) for given in ({}, {"images_in_chat": False}))
    assert seen(usual) == seen(SFTDataset(rows, tokenizer, chat=True))[:2] + seen(plain)[2:]
    assert not plain.chat_template and (usual.prompt_format, plain.prompt_format) == ({}, {"chat": False})
    for data in (usual, plain):  # each is asked as it was trained
        codec = TextCodec(lambda: tokenizer, DataConfig(**data.prompt_format))
        asked = [ids for ids, _ in data.prompts()]
        assert codec.encode("Colour?", False, [ONE]) + codec.encode("Colour?", False) == asked[::2]
        assert [one.ids for one in read_prompts(rows, codec.encoder, codec.data, Notes())] == asked


@pytest.mark.parametrize("setting", [None, False])
def test_a_config_leaves_the_chat_template_to_the_images(setting, folder, tokenizer):
    rows = write_jsonl(folder / "rows.jsonl", [{"image": PATH, "text": "red"}])
    config = load_config({"model": {"name": "any"}, "data": {"train": str(rows), "chat": setting}})
    applied, data, _ = datasets_as_trained(config, tokenizer, "sft", {})
    assert applied.data.chat is setting and bool(data.chat_template) == (setting is None)


def test_a_caption_is_the_answer_to_its_image(folder, tokenizer):
    write_jsonl(folder / "metadata.jsonl", [{"file_name": PATH, "text": "A red fox"}])
    data = SFTDataset(folder, tokenizer, chat=True)
    assert trained(data) == [["A red fox<|im_end|>"]] and "prompt is their image alone" in summary(data)
    assert data.read_prompts()[0].ids == data.prompts()[0][0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user(None, "Colour?")], "chosen": [assistant("red")], "rejected": [assistant("hen")]},
        {"chosen": chat("Colour?", "red")["messages"], "rejected": chat("Colour?", "hen")["messages"]},
        {"question": "Colour?", "chosen": "red", "rejected": "hen"},
        {
            "conversations": [{"from": "human", "value": "<image>Colour?"}],
            "chosen": {"from": "gpt", "value": "red"},
            "rejected": {"from": "gpt", "value": "hen"},
        },
    ],
)
def test_both_sides_of_a_pair_have_the_image(row, tokenizer, wanted):
    data = PreferenceDataset([row | {"images": [ONE]}], tokenizer, chat=True)
    chosen, rejected = seen(data)
    assert [chosen] == wanted and rejected[1] == chosen[1] and trained(data)[1] == ["hen<|im_end|>"]
    assert data.read_prompts()[0].ids.images == data.store[0].images


def test_an_example_is_never_cut_inside_an_image(tokenizer):
    rows = [{"messages": [user(ONE, "A"), assistant("red"), user(TWO, "B"), assistant("hen")]}]
    whole = SFTDataset(rows, tokenizer).store[0]
    for length in range(whole.trained_spans()[0][0] + 1, len(whole), 2):
        cut = SFTDataset(rows, tokenizer, max_seq_len=length).store[0]
        assert (cut.tokens == whole.images[0].token_id).sum() == sum(image.tokens for image in cut.images)
        assert cut.images == whole.images[: len(cut.trained_spans())] and len(cut) <= length
        assert cut.loss_mask.sum() == whole.loss_mask[:length].sum()
    with pytest.raises(UserError, match=r"the images and the prompt fill data\.seq_len"):
        SFTDataset(rows, tokenizer, max_seq_len=8)


def turned(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(noise(0, 40, 16), kind, exif=exif)


def see_through(mode):
    picture = noise(0).convert("RGBA")
    picture.putalpha(noise(1).convert("L"))
    return encoded(picture.convert(mode))


FILES = {
    **{f"turned {n}.jpg": lambda n=n: turned("JPEG", n) for n in (3, 5, 6, 8)},
    **{f"turned.{kind}": lambda kind=kind: turned(kind, 6) for kind in ("PNG", "TIFF", "WEBP")},
    "cmyk.jpg": lambda: encoded(noise(0).convert("CMYK"), "JPEG"),
    "grey.png": lambda: encoded(noise(0).convert("L")),
    "bits.bmp": lambda: encoded(noise(0).convert("1"), "BMP"),
    "palette.gif": lambda: encoded(noise(0).convert("P"), "GIF", transparency=3),
    "alpha.png": lambda: see_through("RGBA"),
    "grey alpha.png": lambda: see_through("LA"),
    "deep.png": lambda: encoded(PIL.Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16))),
}


def test_files_of_any_kind_give_what_transformers_gives(tmp_path):
    """Its loader reads a path. A PIL image, as `datasets` makes of bytes, goes straight to its processor."""
    tokenizer, paths = seeing_tokenizer("qwen3_5"), [tmp_path / name for name in FILES]
    for path in paths:
        path.write_bytes(FILES[path.name]())
    upright = [PIL.ImageOps.exif_transpose(PIL.Image.open(path)) for path in paths]
    for cells, pictures in (
        (paths, [load_image(str(path)) for path in paths]),
        ([path.read_bytes() for path in paths], upright),
        ([PIL.Image.open(path) for path in paths], upright),
    ):
        data = SFTDataset([{"image": cell, "text": "red"} for cell in cells], tokenizer)
        for name, image, picture in zip(FILES, data.images(), pictures, strict=True):
            processed = data.processor.library(picture)
            assert [2 * side for side in image.grid] == list(processed["image_grid_thw"][0][1:]), name
            np.testing.assert_array_equal(image.patches().ravel(), processed["pixel_values"].ravel(), name)
        if cells is paths:
            assert "transparency is dropped" in summary(data)


@pytest.mark.parametrize(
    ("values", "kind"),
    [(np.uint16([0, 256]), "PNG"), (np.int32([-9, 9]), "TIFF"), (np.float32([0, 1]), "TIFF")],
)
def test_an_image_that_8_bits_would_lose_is_refused_by_its_row(values, kind, tmp_path, tokenizer):
    picture = PIL.Image.fromarray(np.tile(values, (8, 4)))
    (path := tmp_path / "deep").write_bytes(encoded(picture, kind))
    for cell in (path, path.read_bytes(), picture):
        with pytest.raises(UserError, match=r"row 2: .* which conversion to 8 bits would lose\. Scale"):
            SFTDataset([{"image": one, "text": "red"} for one in (ONE, cell)], tokenizer)


def header_of(width, height):
    """A PNG that claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


@pytest.mark.parametrize(
    "image, message",
    [
        ("pictures/three.png", r"its image .*/data/pictures/three\.png is missing"),
        ("pictures", "is missing"),
        (ONE[:-40], "is damaged"),
        (encoded(noise(0, 64, 64), "JPEG")[:-200], "is damaged"),
        (b"", "is in none of these formats"),
        (b"<html>Not found</html>", "is in none of these formats"),
        (header_of(9000, 9000), "has over 80,000,000 pixels"),
        (header_of(10_000, 10_000), "has over 80,000,000 pixels"),
        (header_of(100_000, 100_000), "has over 80,000,000 pixels"),
        ("data:image/png,plain", "should be data:image"),
        ("data:image/png;base64,AAAA", "is in none of these formats"),
        (7, "should be a path, bytes or a PIL image"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_image_is_named_by_its_row(image, message, folder, tokenizer):
    if isinstance(image, bytes):
        (folder / "bad.png").write_bytes(image)
    cells = [PATH, "bad.png" if isinstance(image, bytes) else image]
    path = write_jsonl(folder / "rows.jsonl", [{"image": cell, "text": "red"} for cell in cells])
    for kind in (SFTDataset, PromptDataset):
        with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}"):
            kind(path, tokenizer)
    assert len(SFTDataset(path, tokenizer, skip_broken=True)) == 1


@pytest.mark.parametrize(
    "row, message",
    [
        (said({"type": "image"}, QUESTION), r"0 image\(s\) beside its text, for 1 empty image part"),
        (
            said({"type": "image", "image": ONE}) | {"image": TWO},
            r"1 image\(s\) beside its text, for 0 empty",
        ),
        (
            chat("<image><image>", "red") | {"images": [ONE]},
            r"1 image\(s\) beside its text, for 2 <image> tag",
        ),
        (chat("<image>Who?", "red") | {"images": []}, r"0 image\(s\) beside its text, for 1 <image> tag"),
        ({"prompt": "<image>", "completion": "red", "image": ""}, r"0 image\(s\) beside its text, for 1 <"),
        (chat("Hi", [{"type": "image", "image": ONE}]), "is the assistant's and has an image"),
        (chat("\ufdd0", "red") | {"image": ONE}, "can't hold the character"),
    ],
)
def test_images_that_do_not_fit_their_places_are_refused(row, message, tokenizer):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        SFTDataset([row], tokenizer)


def test_no_address_is_fetched(tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/one.png"
        for row in (
            {"image": address, "text": "red"},
            {"image": {"bytes": None, "path": address}, "text": "red"},
            said({"type": "image_url", "image_url": {"url": address}}),
        ):
            with pytest.raises(UserError, match=r"row 1: .*never makes us fetch"):
                SFTDataset([row], tokenizer)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_in_a_bucket_names_images_in_that_bucket_alone(monkeypatch, tokenizer):
    bucket = bucket_in_memory(monkeypatch)
    rows = [{"image": name, "text": "red"} for name in ("../one.png", "gs://bucket/one.png")]
    bucket.pipe("gs://bucket/set/rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    for content in (ONE, TWO):
        bucket.pipe("gs://bucket/one.png", content)
        data = SFTDataset("gs://bucket/set/rows.jsonl", tokenizer)
        assert [image.file() for image in data.images()] == [content] * 2
    with pytest.raises(UserError, match="never makes us fetch"):
        SFTDataset(rows[1:], tokenizer)


def test_a_model_of_text_refuses_an_image_that_is_there(folder):
    rows = [{"image": name, "prompt": "Hi", "completion": "red"} for name in ("nginx:1.2", "gone.png", PATH)]
    assert len(SFTDataset(write_jsonl(folder / "text.jsonl", rows[:2]), make_tokenizer())) == 2
    path = write_jsonl(folder / "rows.jsonl", rows)
    with pytest.raises(
        UserError, match=r"line 3: it has an image, and this model reads only text.*images=false"
    ):
        SFTDataset(path, make_tokenizer(), skip_broken=True)
    with pytest.raises(UserError, match="row 1: it has an image, and this model reads only text"):
        SFTDataset([said({"type": "image", "image": ONE})], make_tokenizer(), chat_template="plain")
    for tokenizer in (make_tokenizer(), seeing_tokenizer()):
        data = SFTDataset(path, tokenizer, images=False)
        assert texts(data) == ["<s>Hired</s>"] * 3 and "isn't shown" not in summary(data)


@pytest.mark.parametrize("kind", [SFTDataset, PromptDataset])
@pytest.mark.parametrize("cell", [PATH, ADDRESS])
def test_a_column_of_images_with_no_usual_name_is_not_passed_over(kind, cell, folder, tokenizer):
    path = write_jsonl(folder / "rows.jsonl", [{"img": cell, "label": "red"}])
    settings = {"prompt": "Colour?", "completion": "{label}", "skip_broken": True}
    with pytest.raises(UserError, match=r"line 1: its column img has an image.*data\.images=img"):
        kind(path, tokenizer, **settings)
    assert kind(path, tokenizer, images="img", **settings).image_tokens().all()
    assert not kind(path, tokenizer, images=False, **settings).image_tokens().any()
    beside_parts = write_jsonl(folder / "parts.jsonl", [LAYOUTS["a part"] | {"original": cell}])
    assert kind(beside_parts, tokenizer).image_tokens().all()


def test_unread_images_are_found_past_the_first_row_and_beside_a_named_column(folder, tokenizer):
    path = write_jsonl(folder / "rows.jsonl", [{"img": one, "label": "red"} for one in ("", "no.png", PATH)])
    with pytest.raises(UserError, match="line 3: its column img has an image"):
        SFTDataset(path, tokenizer, prompt="Colour?", completion="{label}")
    encoder = SFTDataset([{"image": ONE, "text": "red"}], tokenizer).prompt_encoder
    as_trained = DataConfig(prompt="Colour?", images="photo")
    with pytest.raises(UserError, match="line 3: its column img has an image"):
        list(read_prompts(path, encoder, as_trained, Notes()))
    write_jsonl(folder / "metadata.jsonl", [{"file_name": PATH}])
    [prompt] = read_prompts(str(folder), encoder, as_trained, Notes())
    assert prompt.ids.images[0].file() == ONE


def test_every_row_of_a_metadata_file_names_an_image_whatever_its_suffix(folder, tokenizer):
    (folder / "metadata.csv").write_text(f"file_name,text\n0007,dog\n{PATH},cat\n")
    with pytest.raises(UserError, match=r"line 2: its image .*0007 is missing"):
        SFTDataset(str(folder), tokenizer)
    (folder / "0007").write_bytes(TWO)
    assert [one.file() for one in SFTDataset(str(folder), tokenizer).images()] == [TWO, ONE]


def test_paths_may_start_from_a_folder_of_their_own(folder, tokenizer, wanted):
    rows = [chat("<image>Colour?", "red") | {"image": "one.png"}]
    path = write_jsonl(folder / "llava.jsonl", rows)
    with pytest.raises(UserError, match=r"one\.png is missing.*data\.image_folder"):
        SFTDataset(path, tokenizer)
    for source in (path, rows):
        assert seen(SFTDataset(source, tokenizer, image_folder=folder / "pictures")) == wanted
    entry = {"path": path, "image_folder": str(folder / "pictures")}
    assert seen(SFTDataset([entry], tokenizer, image_folder=folder)) == wanted


@pytest.mark.parametrize("empty", [None, [], ""])
def test_of_two_columns_of_images_a_row_may_fill_either(empty, tokenizer):
    rows = [{"images": [ONE], "image": None, "text": "a"}, {"images": empty, "image": TWO, "text": "b"}]
    assert [one.file() for one in SFTDataset(rows, tokenizer).images()] == [ONE, TWO]


def test_a_metadata_file_of_other_things_keeps_its_column(folder, tokenizer):
    (path := folder / "metadata.csv").write_text("file_name,label\na.png,x\nb.pdf,y\nc.txt,z\n")
    assert not SFTDataset(path, tokenizer, prompt="?", completion="{label}").image_tokens().any()
    path.write_text("file_name,label\na.png,x\n")
    assert "a.png" in texts(SFTDataset(path, make_tokenizer(), prompt="{file_name}", completion="{label}"))[0]


def test_a_path_beside_the_bytes_is_no_unseen_image(tokenizer):
    row = {"image": ONE, "image_path": "gone/one.png", "text": "red"}
    assert "isn't shown" not in summary(SFTDataset([row], tokenizer))


def test_held_out_prompts_decode_their_own_images_alone(tokenizer, monkeypatch):
    rows = [{"image": encoded(noise(n)), "text": " " * (n % 7 > 0) and f"a{n}"} for n in range(40)]
    _, held_out = SFTDataset(rows, tokenizer).split(0.1)  # some rows are dropped, as they have no answer
    checked, check = [], image_files._checked
    monkeypatch.setattr(image_files, "_checked", lambda *given: checked.append(given[0]) or check(*given))
    held_out.encoder.finder = image_files.ImageFinder()
    prompts = held_out.read_prompts()
    assert [one.expected for one in prompts] == [answer.strip() for _, answer in held_out.prompts()]
    assert checked == [rows[int(one.expected[1:])]["image"] for one in prompts] and len(checked) == 3


def test_a_users_function_gets_images_as_files_that_open_from_any_folder(folder, tokenizer):
    rows = [
        {"prompt": "?", "image": PATH},
        {"prompt": "?", "image": ADDRESS},
        {"prompt": "?", "images": [PATH]},
    ]
    data = PromptDataset(write_jsonl(folder / "rows.jsonl", rows), tokenizer)
    named, held, [listed] = (list(one.answered("", [], False).row.values())[1] for one in data.read_prompts())
    assert [Path(one).read_bytes() for one in (named, held, listed)] == [ONE] * 3
    moved = shutil.move(folder, folder.with_name("moved"))
    assert PromptDataset(f"{moved}/rows.jsonl", tokenizer).fingerprint == data.fingerprint


def test_a_pair_has_room_for_each_of_its_images_once(tokenizer):
    def budget(chosen, rejected):
        sides = [
            [user(ONE, "?"), assistant("a"), user(one, "?"), assistant("b")] for one in (chosen, rejected)
        ]
        sides[1][1] = assistant("c")
        plan = Dataloader(
            PreferenceDataset([dict(zip(("chosen", "rejected"), sides, strict=True))], tokenizer)
        ).plan(1)
        assert (plan.batch(0, np.arange(1))["image_places"][..., 0] > 0).all()
        return plan.image_tokens

    assert (budget("Hm", "Hm"), budget(TWO, TWO), budget(TWO, encoded(noise(3)))) == (4, 8, 12)


def test_token_ids_never_train_without_their_images(tokenizer):
    stored = SFTDataset([{"image": ONE, "text": "red"}], tokenizer).store[0]
    with pytest.raises(UserError, match="row 1: its token ids have an image's placeholders"):
        SFTDataset([{"input_ids": stored.tokens.tolist()}], tokenizer)
    example = Example(Tokens(stored.tokens, stored.images), fields={"score": 1})
    with pytest.raises(UserError, match="an Example with images is for TrainingClient"):
        SFTDataset([example], tokenizer, fields=["score"])


@pytest.mark.parametrize(
    ("row", "rows_in_a_window"),
    [
        (LAYOUTS["OpenAI's"], 4),
        (LAYOUTS["TRL's parts"], 4),
        (chat("Colours?", "red") | {"images": [PATH, PATH]}, 2),
        (chat("Colour?", "red") | {"images": []}, 200),
    ],
)
def test_a_streams_window_is_bounded_by_its_images(row, rows_in_a_window, folder, tokenizer, monkeypatch):
    monkeypatch.setattr(mixing, "WINDOW_RECORDS", 200)
    data = SFTDataset(write_jsonl(folder / "rows.jsonl", [row] * 201), tokenizer, streaming=True)
    assert len(next(data.windows(0, Notes()))) == rows_in_a_window


def test_only_images_need_pillow(monkeypatch):
    tokenizer = seeing_tokenizer()
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert len(SFTDataset([chat("Pillow?", "No")], tokenizer)) == 1
    with pytest.raises(UserError, match=r"kithara-lite\[vision\]"):
        SFTDataset([{"image": TWO, "text": "Yes"}], tokenizer)


def test_the_cache_notices_every_change_of_an_image(folder, tokenizer, monkeypatch, tmp_path):
    rows = [{"image": cell, "text": "red"} for cell in (PATH, ADDRESS, "late.png")]
    write_jsonl(folder / "rows.jsonl", rows)

    def read(folder=folder, tokenizer=tokenizer):
        return SFTDataset(folder / "rows.jsonl", tokenizer, skip_broken=True, cache_dir=tmp_path / "cache")

    first = read()
    with monkeypatch.context() as patched:
        patched.setattr(image_files, "_opened", None)  # nothing is decoded again
        assert read().fingerprint == first.fingerprint
    shutil.rmtree(tmp_path / "cache/images")
    assert [image.file() for image in read().images()] == [ONE, ONE]
    assert read(Path(shutil.copytree(folder, tmp_path / "moved"))).fingerprint == first.fingerprint
    assert (
        read(tokenizer=seeing_tokenizer(do_image_splitting=False, resample=2)).fingerprint
        != first.fingerprint
    )

    stat, other = (folder / PATH).stat(), encoded(noise(5))
    (folder / PATH).write_bytes(other)
    os.utime(folder / PATH, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len(other) == len(ONE) and read().fingerprint != first.fingerprint
    with pytest.raises(UserError, match=r"one\.png was changed while in use"):
        first.store[0].images[0].patches()
    (folder / "late.png").write_bytes(TWO)
    assert [image.file() for image in read().images()] == [other, ONE, TWO]


def test_pil_images_are_known_by_their_pixels(tokenizer):
    first, again, other = (SFTDataset([{"image": noise(n), "text": "red"}], tokenizer) for n in (1, 1, 2))
    assert first.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SFTDataset, PromptDataset])
def test_images_are_not_held_in_memory(kind, tmp_path, tokenizer):
    def peak(count):
        contents = (base64.b64encode(encoded(noise(n, 150, 150), "BMP")).decode() for n in range(count))
        rows = [{"image": f"data:image/bmp;base64,{content}", "text": "red"} for content in contents]
        path = write_jsonl(tmp_path / f"{count}.jsonl", rows)
        tracemalloc.start()
        try:
            assert len(kind(path, tokenizer)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(40)
    assert peak(120) < few + 80 * 150 * 150 * 3 / 10
