"""Preference pairs, prompts and rows for a teacher, in the shapes that other trainers write."""

import json

import pandas as pd
import pytest

from anytune.data.formats.canonical import to_row
from tests.support.files import chat, tone, write_image, write_rows, write_wav
from tests.support.reading import command, problems, read


def turns(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def shared(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


GOOD, BAD = turns("good", first="assistant"), turns("bad", first="assistant")
ASKED = turns("Q1", "A1", "Q2")
PAIR = {"messages": ASKED, "chosen": "good", "rejected": "bad"}
PAIRS = {
    "as messages": {"messages": ASKED, "chosen": GOOD, "rejected": BAD},
    "trl": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "trl implicit": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "ultrafeedback": {"prompt": "Q1", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
    "hh": {
        side: f"\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: {PAIR[side]}"
        for side in ("chosen", "rejected")
    },
    "alpaca": {"instruction": "Q2", "input": "", "history": [["Q1", "A1"]], "chosen": "good", "rejected": "bad"},
    "sharegpt": {
        "conversations": shared("Q1", "A1", "Q2"),
        "chosen": shared("", "good")[1],
        "rejected": shared("", "bad")[1],
    },
    "swift": {"messages": ASKED + GOOD, "rejected_response": "bad"},
    "swift messages": {"messages": ASKED + GOOD, "rejected_messages": ASKED + BAD},
    "swift query": {"query": "Q2", "history": [["Q1", "A1"]], "response": "good", "rejected_response": "bad"},
    "openai": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": GOOD,
        "non_preferred_output": BAD,
    },
}


@pytest.fixture
def folder(tmp_path):
    write_image(tmp_path / "a.png", 0)
    write_wav(tmp_path / "a.wav", tone(300, 1))
    return tmp_path


def one(folder, row, objective, **options):
    """Also checks that the sample's canonical row reads as the same sample."""
    [sample] = read(write_rows(folder / "a.jsonl", [row]), objective=objective, **options)
    assert read([to_row(sample)], objective=objective) == [sample]
    return sample


def said(sample):
    return [(turn.text, turn.trains) for turn in sample.messages if turn.role == "assistant"]


@pytest.mark.parametrize("name", PAIRS)
def test_every_format_gives_the_same_pair(folder, name):
    sample = one(folder, PAIRS[name], "dpo")
    assert sample == one(folder, PAIR, "dpo")
    assert list(map(said, sample.conversations)) == [[("A1", False), (text, True)] for text in ("good", "bad")]


@pytest.mark.parametrize("name", ["trl", "trl implicit", "sharegpt"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_hold_pairs(folder, name, suffix):
    getattr(pd.DataFrame([PAIRS[name]] * 2), f"to_{suffix}")(folder / f"a.{suffix}", index=False)
    assert read(folder / f"a.{suffix}", objective="dpo") == [one(folder, PAIR, "dpo")] * 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "image": "a.png", "chosen": "good", "rejected": "bad"},
        {
            "prompt": turns([{"type": "image"}, {"type": "text", "text": " Q"}]),
            "images": ["a.png"],
            "chosen": GOOD,
            "rejected": BAD,
        },
        chat("<image> Q", "good", images=["a.png"]) | {"rejected_response": "bad"},
    ],
)
def test_a_pair_shares_its_media(folder, row):
    sample = one(folder, row, "dpo")
    assert [[turn.text for turn in one.messages] for one in sample.conversations] == [
        ["<image> Q", text] for text in ("good", "bad")
    ]


def test_two_texts_begin_with_their_prompt_and_json_stays_text(folder):
    sample = one(folder, {"chosen": "The sky is blue.", "rejected": "The sky is black."}, "dpo")
    assert [turn.text for turn in sample.messages + sample.rejected] == ["The sky is", "blue.", "black."]
    sample = one(
        folder, {"prompt": "Q", "a": '{"value": 1}', "b": '{"role": '}, "dpo", columns={"chosen": "a", "rejected": "b"}
    )
    assert [turn.text for turn in sample.messages + sample.rejected] == ["Q", '{"value": 1}', '{"role": ']


@pytest.mark.parametrize(
    ("objective", "row", "cause"),
    [
        ("supervised", PAIR, "give --objective dpo"),
        ("supervised", PAIRS["openai"], "give --objective dpo"),
        ("dpo", chat("Q", "A"), "no rejected answer"),
        ("dpo", PAIR | {"chosen": "", "response": "old"}, "no chosen answer"),
        ("dpo", {"prompt": "Q", "rejected": "bad", "label": "maths"}, "--columns.chosen"),
        ("dpo", {"problem": "1+1?", "chosen": "It is 2.", "rejected": "It is 3."}, "--columns.prompt problem"),
        ("dpo", PAIRS["trl implicit"] | {"prompt": [{"role": "system", "content": "S"}, *ASKED]}, "would be lost"),
        ("dpo", {"chosen": turns("Q1", "good"), "rejected": turns("Q2", "bad")}, "the same prompt"),
        ("dpo", {"chosen": "a b", "rejected": "c d"}, "no prompt"),
        ("dpo", PAIR | {"chosen": ["a", "b"]}, "one text, or a list of messages"),
        (
            "dpo",
            chat("<image>", "A", images=["a.png"]) | {"rejected_response": "B", "rejected_images": ["a.wav"]},
            "not be used",
        ),
        ("grpo", chat("Q", "<image>", images=["a.png"]), "only answers in text"),
        ("distill", chat("<audio>", "A", audios=["a.wav"]), "no text to read in place of its audio"),
        ("distill", chat("<audio><audio>", audios=["a.wav"] * 2) | {"text": "one"}, "give one for each"),
    ],
)
def test_rows_that_do_not_suit_the_objective(folder, objective, row, cause):
    assert cause in problems(write_rows(folder / "a.jsonl", [row]), objective=objective)[0]


def test_the_chosen_answers_can_be_learnt_alone(folder):
    for name in ("trl", "trl implicit", "alpaca", "hh"):
        row = PAIRS[name] | ({"label": "maths"} if name == "alpaca" else {})
        assert said(one(folder, row, "supervised", ignore_columns="rejected"))[-1] == ("good", True)


def test_check_and_convert_notice_pairs(folder, capsys):
    data = write_rows(folder / "a.jsonl", [PAIRS["openai"], PAIRS["trl"]])
    printed = command(capsys, "check", "--data", data)
    assert "no bad rows" in printed.out and "needs --objective dpo" in printed.err
    assert read(list(map(json.loads, command(capsys, "convert", data).out.splitlines())), objective="dpo") == read(
        data, objective="dpo"
    )
    swift = write_rows(folder / "b.jsonl", [PAIRS["swift"]])
    assert "--objective dpo reads such rows" in command(capsys, "convert", swift).err


@pytest.mark.parametrize(
    ("row", "answer", "columns"),
    [
        ({"messages": ASKED, "Solution": [1, 2], "label": 0}, None, {"Solution": [1, 2], "label": 0}),
        ({"prompt": ASKED, "answer": None}, None, None),
        ({"prompt": ASKED, "answer": 4}, "4", None),
        ({"messages": ASKED, "answer": "4", "level": 2}, "4", {"level": 2}),
        ({"messages": ASKED + GOOD}, "good", None),
        ({"prompt": ASKED, "target": 24, "nums": [4, 6]}, "24", {"target": 24, "nums": [4, 6]}),
    ],
)
def test_a_prompt_for_rewards_may_lack_an_answer_and_keeps_its_columns(folder, row, answer, columns):
    sample = one(folder, row, "grpo")
    assert [turn.text for turn in sample.messages[:-1]] == ["Q1", "A1", "Q2"] and sample.columns == columns
    assert (sample.messages[-1].text if sample.has_answer else None) == answer


def test_built_in_rewards_compare_with_a_solution_and_name_the_unused_columns(folder, capsys):
    data = write_rows(folder / "a.jsonl", [{"prompt": "Q", "description": "algebra", "solution": "4"}])
    [sample] = read(data, objective="grpo", rewards="exact_match")
    assert said(sample) == [("4", True)]
    printed = command(capsys, "check", "--data", data, "--objective", "grpo", "--rewards", "wer")
    assert "not used: description" in printed.out
    printed = command(capsys, "check", "--data", data, "--objective", "grpo", "--rewards", "math:flor", expect=2)
    assert "has no function flor" in printed.err


@pytest.mark.parametrize(
    ("row", "options", "question", "answer"),
    [
        ({"audio": "a.wav", "text": "said"}, {}, "<audio>", None),
        ({"audio": "a.wav", "text": "said", "start": 0.1, "end": 0.5}, {}, "<audio>", None),
        ({"audio": "a.wav", "said": "said", "text": "x"}, {"columns": {"transcript": "said"}}, "<audio>", None),
        (
            {"image": "a.png", "caption": "said"},
            {"pair_prompts": {"distill": "{media} Go on."}},
            "<image> Go on.",
            None,
        ),
        ({"audio": "a.wav", "transcript": "said", "answer": "A"}, {}, "<audio>", "A"),
        ({"audio": "a.wav", "transcript": "said", "question": "Q"}, {}, "<audio> Q", None),
        (chat("Q <audio>", "A", audios=["a.wav"]) | {"transcript": "said"}, {}, "Q <audio>", "A"),
        (chat("<audio>", audios=[{"path": "a.wav", "transcript": "said"}]), {}, "<audio>", None),
    ],
)
def test_a_transcript_stands_for_its_media(folder, row, options, question, answer):
    sample = one(folder, row, "distill", **options)
    assert (sample.messages[0].text, sample.media[0].text, sample.label) == (question, "said", "said")
    assert (sample.messages[-1].text if sample.has_answer else None) == answer
