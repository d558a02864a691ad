"""anytune eval, and generation metrics during training."""

import json
import os
import unicodedata
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jiwer
import pytest
import sacrebleu
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from transformers import WhisperTokenizer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from anytune import AnytuneError, DeepSpeedAgent, build_model
from anytune.agent import normalizers
from anytune.agent.evaluation import scores
from anytune.agent.evaluation.answers import Outcome
from anytune.agent.evaluation.grounding import Grounding, partners, swap_media
from anytune.agent.evaluation.losses import LossEvaluator, RowLoss
from anytune.agent.inference.predictor import Predictor
from anytune.options.commands import Evaluating
from tests.support.files import chat, write_image, write_rows
from tests.support.reading import command
from tests.support.reference import batch_of, supervised_loss
from tests.support.runs import metrics, rows_in


def evaluate(capsys, checkpoint, *words):
    return json.loads(command(capsys, "eval", checkpoint, "--json", "--data", *words).out)


def outcome(reference, prediction):
    return Outcome(reference, prediction, "stop", [], [])


def loss_of(model, rows):
    with torch.no_grad():
        return supervised_loss(model.eval(), batch := batch_of(model, rows)).losses["lm"].item() / batch.counts["lm"]


def test_metrics_by_modality_and_by_data_set(taught, capsys):
    result = evaluate(capsys, taught.run, *taught.files)
    assert (result["rows"], result["exact_match"], result["wer"], result["unfinished"]) == (17, 1, 0, 0)
    assert (result["media_when_asked"], result["no_media_when_not_asked"]) == (1, 1)
    assert result["loss"] == pytest.approx(metrics(taught.run / "log")[-1]["val/loss"], rel=1e-3)
    assert {name: group["rows"] for name, group in result["by_modality"].items()} == {
        **{"image": 8, "audio": 2, "video": 1, "text": 3},
        **dict.fromkeys(("text->image", "text->audio", "text->video"), 1),
    }
    pictures, others = result["by_data_set"].values()
    assert pictures == result["by_modality"]["image"] and others["rows"] == 9
    assert pictures["loss"] == pytest.approx(loss_of(taught.agent.model, taught.pictures), rel=1e-3)
    assert pictures["grounding"] > 1 and not any("image" in line for line in result["warnings"])
    assert "grounding cannot be measured for video" in result["warnings"][-1]


def test_grounding_is_the_rise_in_loss_with_another_rows_media(taught, tmp_path, capsys):
    first, second = taught.pictures[:2]
    swapped = [first | {"images": second["images"]}, second | {"images": first["images"]}]
    result = evaluate(capsys, taught.run, write_rows(tmp_path / "two.jsonl", [first, second]), "--generate", "false")
    rise = loss_of(taught.agent.model, swapped) - loss_of(taught.agent.model, [first, second])
    assert result["grounding"] == pytest.approx(rise, rel=1e-3) and "wer" not in result


def test_grounding_swaps_no_more_rows_than_its_verdict_needs(taught, tmp_path, capsys, monkeypatch):
    def count(self, entries, description, *rest):
        swapped.append(len(entries) * description.startswith("swapping"))
        return measure(self, entries, description, *rest)

    swapped, measure = [], LossEvaluator.__call__
    few = evaluate(capsys, taught.run, taught.files[0], "--generate", "false")
    monkeypatch.setattr(LossEvaluator, "__call__", count)
    data = write_rows(tmp_path / "many.jsonl", taught.pictures * 12)
    many = evaluate(capsys, taught.run, data, "--generate", "false")
    assert sum(swapped) == 32 and not many["warnings"] and many["grounding"] == pytest.approx(few["grounding"], rel=0.3)


@pytest.mark.parametrize(("rise", "rows_swapped"), [(5.0, 32), (0.35, 256), (0.02, 1000), (-5.0, 512)])
def test_grounding_swaps_more_rows_while_its_verdict_is_in_doubt(rise, rows_swapped):
    def evaluator(rows, _description):
        rises = [rise + (-1) ** number for number in range(len(rows))]
        return SimpleNamespace(rows={number: RowLoss(1 + change, 1) for number, change in enumerate(rises)})

    losses = dict.fromkeys(range(1000), RowLoss(1.0, 1))
    swaps = swap_media(evaluator, [], losses, {row: row for row in losses}, "image")
    assert len(swaps) == rows_swapped and sum(swap.weight for swap in swaps) == pytest.approx(1000)
    assert Grounding.of(swaps).increase == pytest.approx(rise)


def test_an_untrained_projector_gives_the_warning(model_args, taught, tmp_path, capsys):
    args = model_args | {"total_steps": 1}
    DeepSpeedAgent(build_model(args), args).save_model(tmp_path / "fresh")
    printed = command(capsys, "eval", tmp_path / "fresh", "--data", taught.files[0], "--max_new_tokens", 3)
    assert "warning: the model seems to ignore its image input" in printed.err
    assert ["unfinished", "100.0%"] in [line.split() for line in printed.out.splitlines()]


def test_metrics_are_the_libraries_on_the_written_predictions(taught, tmp_path, capsys):
    rows = [
        chat("one two", "Three four, five six seven eight."),
        chat("one two", "three four five six"),
        *taught.pictures,
    ]
    rows[2] = rows[2] | {"images": rows[3]["images"], "id": "wrong"}
    words = (write_rows(tmp_path / "rows.jsonl", rows), "--output", output := tmp_path / "out" / "predictions.jsonl")
    for flags, first in (
        ([], "Three four, five six seven eight."),
        (["--normalize"], "three four five six seven eight"),
    ):
        result, written = evaluate(capsys, taught.run, *words, "--batch_size", 3, *flags), rows_in(output)
        references, predictions = ([row[key] for row in written] for key in ("reference", "prediction"))
        assert references[0] == first and result["exact_match"] == 0.7
        assert result["wer"] == jiwer.wer(references, predictions) > 0
        assert result["cer"] == jiwer.cer(references, predictions)
        assert result["bleu"] == sacrebleu.corpus_bleu(predictions, [references]).score > 0
        assert result["chrf"] == sacrebleu.corpus_chrf(predictions, [references]).score
        rouge = [
            RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure
            for pair in zip(references, predictions, strict=True)
        ]
        assert result["rouge_l"] == pytest.approx(sum(rouge) / len(rows))
    assert predictions == [taught.agent.predict(row | {"messages": row["messages"][:1]}).text for row in rows]
    assert [row["loss"] for row in written] == pytest.approx(
        [loss_of(taught.agent.model, [row]) for row in rows], abs=1e-4
    )
    assert (written[2]["id"], written[2]["origin"][-12:], written[2]["media"]) == (
        "wrong",
        "rows.jsonl:3",
        rows[3]["images"],
    )


def test_a_bad_row_stops_it_or_is_listed_and_data_is_never_overwritten(taught, tmp_path, capsys):
    (broken := tmp_path / "broken.png").write_text("no picture")
    data = write_rows(tmp_path / "rows.jsonl", [*taught.pictures[:3], chat("<image>", "one", images=[broken])])
    assert "rows.jsonl:4: cannot read" in command(capsys, "eval", taught.run, "--data", data, expect=2).err
    result = evaluate(capsys, taught.run, data, "--skip_bad_rows")
    assert result["rows"] == 3 and "rows.jsonl:4" in result["skipped"][0]
    assert "holds no predictions" in command(capsys, "eval", taught.run, "--data", data, "--output", data, expect=2).err
    assert len(rows_in(data)) == 4
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "holds no predictions" in command(capsys, "eval", taught.run, "--data", data, "--output", pipe, expect=2).err


def test_a_bad_validation_row_that_was_not_checked_is_skipped_when_replies_are_scored(small_agent, tmp_path):
    images = [write_image(tmp_path / f"{number}.png", number) for number in range(3)]
    val = write_rows(tmp_path / "val.jsonl", [chat("<image>", "one", "And?", "two", images=[one]) for one in images])
    agent = small_agent(save_path=tmp_path / "run", val_data=val, val_replies=3, skip_bad_rows=True, max_steps=1)
    Path(images[1]).write_text("no picture")
    agent.fit()
    assert "val/wer" in metrics(tmp_path / "run" / "log")[-1]
    assert "val.jsonl:2" in (tmp_path / "run" / "log" / "bad_rows.jsonl").read_text()


def test_a_generation_metric_chooses_best(taught, small_agent):
    validated = [line for line in metrics(taught.run / "log") if "val/cer" in line]
    assert [line["step"] for line in validated] == [60, 120] and validated[-1]["val/exact_match"] == 1
    assert (taught.run / "best").resolve().name == f"step-{min(validated, key=lambda line: line['val/cer'])['step']}"
    with pytest.raises(AnytuneError, match="wer needs val_replies"):
        small_agent(best_metric="-wer", val_replies=0).fit()


@pytest.mark.parametrize(
    ("reference", "prediction", "loops"),
    [
        ("a cat", "a cat and a cat and a cat and a cat and a", True),
        ("猫", "猫と犬と猫と犬と猫と犬と猫と犬と猫と犬と", True),
        ("a cat", "no, no, no", False),
        ("a rule", "a rule " + "-" * 60, False),
        ("la la la la la la la la", "la la la la la la la la la", False),
    ],
)
def test_what_counts_as_a_loop(reference, prediction, loops):
    assert scores.is_looping(outcome(reference, prediction)) == loops


@pytest.mark.parametrize("text", ["Привет, мир", "東京に行く", "नमस्ते दुनिया"])
def test_rouge_reads_other_scripts(text):
    assert scores.score([outcome(text, text)])["rouge_l"] == 1 > scores.score([outcome(text, text[:3])])["rouge_l"]


@given(st.text(st.characters(max_codepoint=127)), st.text(st.characters(max_codepoint=127)))
def test_ascii_is_normalized_as_by_whisper_and_split_as_by_rouge(reference, prediction):
    assert normalizers.normalize(reference) == BasicTextNormalizer()(reference).strip()
    reference = f"one {reference}"
    expected = RougeScorer(["rougeL"]).score(reference, prediction)["rougeL"].fmeasure
    plain = [text.translate(dict.fromkeys([*range(32), 127], " ")) for text in (reference, prediction)]
    assert scores.score([outcome(*plain)])["rouge_l"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ça va, Zoë? [noise]", "ça va zoë"),
        ("今天 天气 很 好", "今天天气很好"),
        ("我们、去公园、用 GPS。", "我们去公园用gps"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("ไม่ ใช่", "ไม่ใช่"),
        ("مَرْحَبًا!", "مَرْحَبًا"),
        ("\u26a0\ufe0f Stop", "stop"),
    ],
)
def test_normalizing_keeps_combining_marks_and_adds_no_spaces_to_unspaced_scripts(text, expected):
    assert normalizers.normalize(text) == expected


@pytest.mark.parametrize("text", ["tiếng Việt rất đẹp", "한국어 음성 인식", "café crème"])
def test_composed_and_decomposed_unicode_are_the_same_text(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    result = scores.score([outcome(*forms), outcome(*reversed(forms))])
    assert (result["exact_match"], result["wer"], result["cer"], result["chrf"]) == (1, 0, 0, 100)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for number, item in enumerate(first, 1):
        above, row = row, [number]
        for place, other in enumerate(second):
            row.append(min(above[place] + (item != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


SPACED = st.text("ab \n\t\r\u00a0\u3000", max_size=10)


@given(st.lists(st.tuples(SPACED, SPACED), min_size=1, max_size=4))
@example([("one two three four", "one two\nthree five")])
@example([("", ""), ("", "a b")])
@example([("", "")])
def test_error_rates_are_edit_distances_whatever_separates_the_words(pairs):
    result = scores.score([outcome(*pair) for pair in pairs])
    for name, split in (("wer", str.split), ("cer", lambda text: " ".join(text.split()))):
        errors = sum(edit_distance(split(reference), split(prediction)) for reference, prediction in pairs)
        assert result[name] == pytest.approx(errors / max(1, sum(len(split(reference)) for reference, _ in pairs)))


@pytest.mark.parametrize(
    ("reference", "prediction", "scored"),
    [
        ("four", "<think>\n2 + 2\n</think>\n\nfour", "four"),
        ("four", "2 + 2</think>four", "four"),  # the prompt opened it
        ("four", "<think>2 + 2", "<think>2 + 2"),
        ("<think>2 + 2</think>four", "<think>3 + 1</think>four", "<think>3 + 1</think>four"),
    ],
)
def test_reasoning_is_scored_only_against_reasoning(reference, prediction, scored):
    assert scores.as_scored(outcome(reference, prediction), None) == outcome(reference, scored)


def test_the_values_of_normalize():
    typed = [True, "true", "yes", False, "false", "english"]
    assert [Evaluating(normalize=value).normalize for value in typed] == [True, True, True, False, False, "english"]
    with pytest.raises(AnytuneError, match=r"^normalize should be true, false or english \(got 'french'\)"):
        Evaluating(normalize="french")


@pytest.mark.pretrained
def test_english_is_normalized_as_by_whispers_tokenizer(taught, tmp_path, capsys):
    answers = ["Mr. Grey's twenty-two colours [noise]", "Um, it won't cost $5.", "Uh.", "34,567!"]
    data = write_rows(tmp_path / "rows.jsonl", [chat("one two", answer) for answer in answers])
    result = evaluate(capsys, taught.run, data, "--normalize", "english", "--output", tmp_path / "out.jsonl")
    whisper = WhisperTokenizer.from_pretrained("openai/whisper-tiny").normalize
    references, written = [whisper(answer).strip() for answer in answers], rows_in(tmp_path / "out.jsonl")
    assert [row["reference"] for row in written] == references and references[0] == "mister gray is 22 colors"
    assert result["wer"] == jiwer.wer(references, [whisper(row["reply"]) for row in written])
    assert written[-1]["exact_match"]


def test_english_without_its_spellings_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(normalizers, "_SPELLINGS", (str(tmp_path), "normalizer.json"))
    with pytest.raises(AnytuneError, match=r"table of spellings; run `hf download"):
        normalizers.load_normalizer("english")


def test_validation_scores_as_eval_does(small_agent, tmp_path, monkeypatch, capsys):
    def generate(*arguments):
        return [replace(reply, parts=("<think>low</think> One,\ntwo!",)) for reply in drafts(*arguments)]

    drafts = Predictor.drafts
    monkeypatch.setattr(Predictor, "drafts", generate)
    val = write_rows(tmp_path / "val.jsonl", [chat("red", "ONE two."), chat("low", "one three")])
    small_agent(save_path=tmp_path / "run", val_data=val, best_metric="-wer", max_steps=1, normalize=True).fit()
    capsys.readouterr()
    validated, result = metrics(tmp_path / "run" / "log")[-1], evaluate(capsys, tmp_path / "run", val, "--normalize")
    assert (result["wer"], result["exact_match"], result["warnings"]) == (0.25, 0.5, [])
    assert all(validated[f"val/{name}"] == pytest.approx(result[name]) for name in scores.TEXT_METRICS)


def test_normalizing_warns_of_the_text_that_it_deletes(taught, tmp_path, capsys):
    rows = [chat("one two", answer) for answer in ("three (A)", "+", "Three, four.")]
    words = (write_rows(tmp_path / "rows.jsonl", rows), "--max_new_tokens", 2)
    [warning] = evaluate(capsys, taught.run, *words, "--normalize")["warnings"]
    assert "--normalize deleted text such as" in warning and "from 2 rows" in warning
    assert not evaluate(capsys, taught.run, *words)["warnings"]


@given(st.lists(st.integers(0, 4)))
def test_every_row_is_swapped_with_other_media(marks):
    pairs = list(partners(dict(enumerate(marks))))
    assert all(marks[row] != marks[other] for row, other in pairs)
    assert sorted(row for row, _ in pairs) == (list(range(len(marks))) if len(set(marks)) > 1 else [])


def test_a_long_row_neither_stops_it_nor_shortens_the_replies_beside_it(taught, tmp_path, capsys):
    limit = taught.agent.model.processor.max_length

    def tokens(row):
        return batch_of(taught.agent.model, [row]).tokens

    spare = limit - tokens(chat("one", "one"))
    nearly = chat("one" + " one" * (spare * 10 // (tokens(chat("one" + " one" * 10, "one")) - limit + spare)), "one")
    rows = [chat("one two", "three four five six seven"), nearly, chat("Say hello", "hello", "one " * limit, "two")]
    assert limit - 3 <= tokens(nearly) <= limit
    output = tmp_path / "predictions.jsonl"
    result = evaluate(capsys, taught.run, write_rows(tmp_path / "rows.jsonl", rows), "--output", output)
    short, _, beyond = rows_in(output)
    assert short["exact_match"] and "prediction" not in beyond and "1 of the rows end" in result["warnings"][0]
