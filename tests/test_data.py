"""Rows, and their order."""

import json
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anytune import AnytuneError
from anytune.data.jsonl import read_samples
from anytune.data.order import shuffled, updates
from anytune.data.rows import parse_row
from anytune.data.sample import Media
from tests.files import chat, write_rows


@pytest.fixture
def folder(tmp_path):
    for name in ("a.png", "b.png", "c.wav"):
        (tmp_path / name).touch()
    return tmp_path


def test_media_take_their_markers_places(folder):
    row = chat("<image> and <audio>, \\<video>", "x", "<image>", "y", audios=["c.wav"])
    row |= {"images": ["a.png", {"path": "b.png"}], "id": 7, "idx": 3, "source": "mine"}
    (sample,) = read_samples([write_rows(folder / "rows.jsonl", [row])])
    first = (Media("image", folder / "a.png"), " and ", Media("audio", folder / "c.wav"), ", ", "<video>")
    assert [message.parts for message in sample.messages] == [
        first,
        ("x",),
        (Media("image", folder / "b.png"),),
        ("y",),
    ]


def test_media_root_replaces_the_data_files_folder(folder):
    (folder / "rows").mkdir()
    path = write_rows(folder / "rows" / "a.jsonl", [chat("<image>", "x", images=["a.png"])])
    assert read_samples([path], folder)[0].media == [Media("image", folder / "a.png")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    rows = [chat("Köln\u2028?", "東京"), chat("a", "b")]
    text = "".join(json.dumps(row, ensure_ascii=False) + newline for row in rows)
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    samples = read_samples([tmp_path / "a.jsonl"])
    assert [[message.parts[0] for message in sample.messages] for sample in samples] == [
        ["Köln\u2028?", "東京"],
        ["a", "b"],
    ]


def test_a_number_as_an_answer_keeps_its_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(chat("a", 7, "b", "X")).replace('"X"', "1.50"))
    assert [message.parts for message in read_samples([tmp_path / "a.jsonl"])[0].messages[1::2]] == [("7",), ("1.50",)]


BAD_LINES = {
    '{"messages": [': "not valid JSON",
    '"text"': "should be an object",
    '{"messages": [], "messages": []}': "'messages' is given twice",
    '{"message": []}': "did you mean 'messages'",
    '{"text": "hello"}': '"messages" should be a list',
    '{"messages": [{"role": "bot", "content": "a"}]}': "has the role 'bot'",
    '{"messages": [{"role": "user", "content": "a", "loss": false}]}': "unknown key 'loss'",
    '{"messages": [{"role": "user", "content": "\\ud83d"}]}': "half of a surrogate pair",
    json.dumps(chat("a")): "no assistant message",
    json.dumps(chat("a", " ")): "empty answer",
    json.dumps(chat("a", float("nan"))): "should be a string",
    json.dumps(chat("a", "<image>", images=[{}])): "should have a path, a caption or an embedding",
    json.dumps(chat("<image><image>", "b", images=["a.png"])): "2 <image> markers but 'images' lists 1 file",
    json.dumps(chat("<image>", "b", images=["gone.png"])): "no such file",
    json.dumps(chat("a", "b", image=["a.png"])): "did you mean 'images'",
}


def test_all_bad_rows_are_reported_at_once_by_file_and_line(folder):
    (folder / "a.jsonl").write_text("\n".join([json.dumps(chat("a", "b")), "", *BAD_LINES]))
    with pytest.raises(AnytuneError) as caught:
        read_samples([folder / "a.jsonl"])
    for number, (line, cause) in enumerate(zip(str(caught.value).splitlines()[1:], BAD_LINES.values(), strict=True), 3):
        assert line.startswith(f"  {folder / 'a.jsonl'}:{number}: ") and cause in line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"\n", "has no rows"),
        (b"[\n{}]", "not JSON Lines"),
        (b'\n{"K\xf6ln"}', ":2: this is not UTF-8"),
    ],
)
def test_a_file_that_is_not_data(tmp_path, content, cause):
    if content:
        (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(AnytuneError, match=cause):
        read_samples([tmp_path / "a.jsonl"])


words = st.sampled_from(
    ["messages", "role", "content", "user", "assistant", "images", "path", "tools", "<image>", "\0"]
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | words, lambda inner: st.lists(inner) | st.dictionaries(words, inner)
)


@given(st.sampled_from(["messages", "images", "tools", "role", "content"]), junk)
def test_a_mangled_row_is_read_or_refused_in_our_own_words(key, value):
    row = chat("<image>", "b", images=[__file__])
    (row["messages"][0] if key in ("role", "content") else row)[key] = value
    try:
        assert len(parse_row(row, "here", Path()).messages) >= 2
    except AnytuneError as error:
        assert str(error).startswith("here: ")


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 99))
def test_each_epoch_holds_every_sample_once(size, batch_size, seed):
    stream = updates(size, batch_size, seed)
    for _ in range(2):
        epoch = list(islice(stream, -(-size // batch_size)))
        assert sorted(index for update in epoch for index in update) == list(range(size))
        assert all(len(update) == batch_size for update in epoch[:-1])


def test_order_changes_with_seed_and_epoch():
    assert len({tuple(shuffled(30, seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9
