"""Distillation against a plain implementation, and the answers that its teacher writes."""

import json

import pytest
import torch
from torch.nn import functional as F

from anytune import AnytuneError, build_model
from anytune.models.inventory import plain_name
from anytune.models.kernels import cross_entropy, kl_divergence
from tests.support.files import chat, spoken_rows, write_rows
from tests.support.objectives import (
    LR,
    PLAIN_SGD,
    assert_same_step,
    make,
    plain_model,
    step,
    with_texts,
    without_answers,
)
from tests.support.reading import command
from tests.support.reference import batch_of, embed, native_rows, without_kernels
from tests.support.runs import metrics, parameters, rows_in, stop_at, weights

DISTILL = PLAIN_SGD | {"objective": "distill"}


def read_aloud(row):
    """The row as its teacher reads it."""
    texts = {key: [item["text"] for item in row[f"{key}s"]] for key in ("image", "audio", "video") if f"{key}s" in row}
    messages = [dict(turn) for turn in row["messages"]]
    for turn in messages:
        for key, waiting in texts.items():
            while f"<{key}>" in turn["content"]:
                turn["content"] = turn["content"].replace(f"<{key}>", waiting.pop(0), 1)
    return {"messages": messages}


@pytest.mark.parametrize(
    ("student", "teacher", "changes"),
    [
        ("llama", None, {}),
        ("gemma2_softcap", None, {}),  # its logits are capped, so the head is not fused
        ("llama", "qwen3", {}),
        ("llama", "llama", {"trainable": ["lm", "projector"]}),
    ],
    ids=str,
)
def test_the_loss_and_the_gradients_are_those_of_a_plain_loop(model_args, zoo, rows, student, teacher, changes):
    args = model_args | DISTILL | {"llm": zoo[student], "teacher": teacher and zoo[teacher], "micro_batch_size": 3}
    agent, texts = make(args | changes), with_texts(rows)
    step(agent, texts)  # so that LoRA is not zero, and the student's LM differs from its teacher

    model, plain, total, count = agent.model, plain_model(zoo[teacher or student])[0], 0, 0
    twin = build_model(args | changes).eval()
    twin.load_state_dict(model.state_dict())
    for own, read in zip(batch_of(twin, rows).examples, batch_of(twin, map(read_aloud, texts)).examples, strict=True):
        with without_kernels(twin):
            logits = twin.lm(inputs_embeds=embed(twin, own)[None]).logits[0, torch.tensor(own.targets) >= 0]
        wanted = plain(torch.tensor([read.ids])).logits[0, torch.tensor(read.targets) >= 0].detach()
        total = total + F.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="sum", log_target=True)
        count += len(logits)
    (total / count).backward()
    twins = {plain_name(name): one - LR * one.grad for name, one in twin.named_parameters() if one.requires_grad}

    before = parameters(agent)
    assert step(agent, texts)["loss"] == pytest.approx(total.item() / count, abs=1e-5)
    assert_same_step(agent, twins, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["idefics3", "qwen2_audio"])
def test_a_native_model_moves_towards_itself_reading_the_text(zoo, tmp_path, name):
    agent = make(DISTILL | {"llm": zoo[name], "trainable": ["connector"], "max_new_tokens": 3})
    rows = with_texts(without_answers(native_rows(name, tmp_path)))
    assert step(agent, rows[3:])["loss"] == pytest.approx(0, abs=1e-6)  # with no media, both read the same
    first, second = step(agent, rows)["loss"], step(agent, rows)["loss"]
    assert 0 < second < first


@pytest.mark.parametrize("teachers_width", [11, 13, 17])
def test_the_fused_divergence_holds_a_chunk_of_logits_at_a_time(monkeypatch, teachers_width):
    monkeypatch.setitem(cross_entropy.LOGITS_PER_CHUNK, "cpu", 4 * 13)
    torch.manual_seed(0)
    head, teachers_head = torch.nn.Linear(5, 13).requires_grad_(False), torch.nn.Linear(7, teachers_width)
    hidden, states, weights_of_rows, rows_seen = (
        torch.randn(9, 5).requires_grad_(),
        torch.randn(9, 7),
        torch.randn(9),
        [],
    )
    linear = kl_divergence.linear
    monkeypatch.setattr(kl_divergence, "linear", lambda x, *rest: rows_seen.append(len(x)) or linear(x, *rest))
    found = kl_divergence.linear_kl_divergence(hidden, head, kl_divergence.Predictions(states, teachers_head)).losses

    wanted = teachers_head(states)[:, :13].softmax(1).detach()
    expected = F.kl_div(head(hidden).log_softmax(1)[:, :teachers_width], wanted, reduction="none").sum(1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one @ weights_of_rows, hidden) for one in (found, expected)))
    assert max(rows_seen) == 2


@pytest.fixture(scope="module")
def speech_args(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    pairs = [{"audio": row["audios"][0], "text": row["messages"][1]["content"]} for row in spoken_rows(folder, 12)]
    args = {"llm": zoo["qwen3"], "encoders": {"audio": zoo["whisper"]}, "whisper_window": "clip", "lora_r": 3}
    args |= {"data": str(write_rows(folder / "train.jsonl", pairs[:9])), "objective": "distill", "max_new_tokens": 4}
    args |= {"val_data": str(write_rows(folder / "val.jsonl", pairs[9:])), "batch_size": 3, "epochs": 2, "lr": 1e-2}
    return args | {"logging_step": 1, "precision": "fp32", "report_samples": 2, "val_replies": 3}


@pytest.fixture(scope="module")
def distilled(speech_args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    make(speech_args | {"save_path": folder}).fit()
    return folder


def test_the_teacher_answers_plain_pairs_as_the_published_lm_answers_their_text(distilled, speech_args):
    lm, tokenizer = plain_model(speech_args["llm"])
    written = rows_in(distilled / "log/replies.jsonl")
    transcripts = {row["text"] for name in ("data", "val_data") for row in rows_in(speech_args[name])}
    assert sorted(row["prompt"] for row in written) == sorted(transcripts)
    for row in written:
        turns = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = lm.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert row["reply"] == tokenizer.decode(ids, skip_special_tokens=True)
    log = metrics(distilled / "log")
    assert log[-1]["loss"] < log[0]["loss"] and "val/chrf" in log[-1]


def test_a_resumed_run_ends_as_the_whole_one_and_writes_no_answer_again(distilled, speech_args, tmp_path):
    make(speech_args | {"save_path": tmp_path}).fit([stop_at(2)])
    make(speech_args | {"save_path": tmp_path, "resume": "auto"}).fit()
    torch.testing.assert_close(weights(tmp_path), weights(distilled), atol=0, rtol=0)
    assert rows_in(tmp_path / "log/replies.jsonl") == rows_in(distilled / "log/replies.jsonl")


def test_eval_scores_every_model_against_the_teachers_answers(distilled, speech_args, tmp_path, capsys):
    supervised = {name: speech_args[name] for name in ("llm", "encoders", "whisper_window", "data")}
    make(supervised | {"max_steps": 1}).save_model(tmp_path / "start")
    words = [distilled, tmp_path / "start", "--data", speech_args["val_data"], "--output", tmp_path / "out.jsonl"]
    own, start = json.loads(command(capsys, "eval", *words, "--json").out)["models"].values()
    assert own["objective_loss"] == pytest.approx(metrics(distilled / "log")[-1]["val/loss"], abs=1e-5)
    assert own["objective_loss"] < start["objective_loss"]

    answers = {row["prompt"]: row["reply"] for row in rows_in(distilled / "log/replies.jsonl")}
    expected = [answers[row["text"]] for row in rows_in(speech_args["val_data"])]
    assert [row["reference"] for row in rows_in(tmp_path / "out.jsonl")] == expected * 2
    command(capsys, "report", distilled, "--report_samples", 2)


def test_max_length_leaves_both_the_same_labels(model_args, rows):
    long = with_texts([chat("<image>", "one two three " * 30, images=rows[0]["images"])])
    agent = make(model_args | DISTILL | {"max_length": 48})
    [example] = agent._dataloader.load(long, 1, None).processed.examples
    labels = [[target for target in one.targets if target >= 0] for one in (example, example.payload)]
    assert labels[0] == labels[1] != [] and len(example.ids) != len(example.payload.ids)


def test_teachers_that_cannot_work_are_refused(zoo, tmp_path):
    with pytest.raises(AnytuneError, match="cannot be its own teacher"):
        make(DISTILL | {"llm": zoo["llama"], "trainable": ["lm"]})
    lm, tokenizer = plain_model(zoo["llama"])
    lm.save_pretrained(tmp_path)
    tokenizer.train_new_from_iterator(["quite other words"] * 9, 300).save_pretrained(tmp_path)
    with pytest.raises(AnytuneError, match="needs the model's vocabulary"):
        make(DISTILL | {"llm": zoo["llama"], "teacher": tmp_path})


def test_eval_asks_every_model_the_question_of_distillation(speech_args, zoo, tmp_path, capsys):
    common = {name: speech_args[name] for name in ("llm", "encoders", "whisper_window", "data")} | {"max_steps": 1}
    asking = {"objective": "distill", "max_new_tokens": 2, "pair_prompts": {"distill": "Why? {media}"}}
    make(common | asking).save_model(tmp_path / "asked")
    make(common).save_model(tmp_path / "plain")
    data = ["--data", speech_args["val_data"]]
    command(capsys, "eval", tmp_path / "asked", tmp_path / "plain", *data, "--output", tmp_path / "out.jsonl")
    assert [row["prompt"] for row in rows_in(tmp_path / "out.jsonl")] == ["Why? <audio>"] * 6
    refusal = command(capsys, "eval", tmp_path / "asked", zoo["whisper"], *data, expect=2).err
    assert "cannot answer as a teacher does" in refusal
