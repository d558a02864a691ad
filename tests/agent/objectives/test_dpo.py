"""DPO against TRL, its reference, and the work that a pair shares."""

import json
import math

import pytest
import torch
from datasets import Dataset
from torch.nn import functional as F
from trl import DPOConfig, DPOTrainer

from anytune import AnytuneError
from tests.support.files import chat, write_rows
from tests.support.objectives import (
    PLAIN_SGD,
    as_pairs,
    assert_same_step,
    descend,
    make,
    plain_model,
    plain_twin,
    step,
)
from tests.support.reading import command
from tests.support.reference import native_inputs, native_rows
from tests.support.runs import metrics, parameters, stop_at, weights

TEXT = [chat("one two", "three four five"), chat("red", "green", "and then?", "blue"), chat("one two", "left")]
DPO = PLAIN_SGD | {"objective": "dpo"}


def plain_inputs(processor, pairs):
    """The chosen conversations and then the rejected ones, with a mask on the last answer of each."""
    rows = [
        pair | {"messages": [*pair["messages"], {"role": "assistant", "content": pair[side]}]}
        for side in ("chosen", "rejected")
        for pair in pairs
    ]
    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer is processor:
        texts = tokenizer.apply_chat_template([row["messages"] for row in rows], tokenize=False)
        inputs = dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
    else:
        inputs = dict(native_inputs(processor, rows))
        del inputs["labels"]
    inputs["completion_mask"] = torch.zeros_like(inputs["input_ids"])
    for index, row in enumerate(rows):
        ids = inputs["input_ids"][index, : inputs["attention_mask"][index].sum()]
        end = int((ids == tokenizer.eos_token_id).nonzero()[-1])
        inputs["completion_mask"][index, end - len(tokenizer.encode(row["messages"][-1]["content"])) : end + 1] = 1
    return inputs


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("llama", {}, {}),
        ("llama", {"trainable": ["lm"], "dpo_beta": 0.3}, {"beta": 0.3}),
        ("llama", {"dpo_loss": "ipo", "dpo_beta": 2}, {"loss_type": "ipo", "beta": 2}),
        (
            "llama",
            {"dpo_sft_weight": 0.2, "kernels": False},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]},
        ),
        ("idefics3", {}, {}),
        ("llava", {"trainable": ["connector", "lora"]}, {}),
        ("qwen2_vl", {}, {}),
    ],
    ids=str,
)
def test_the_loss_and_the_gradients_are_trls(zoo, tmp_path, monkeypatch, name, ours, theirs):
    pairs = as_pairs(TEXT if name == "llama" else native_rows(name, tmp_path)[:3])
    agent = make(DPO | {"llm": zoo[name], "micro_batch_size": 2} | ours)
    step(agent, pairs)  # so that the model differs from its reference

    twin, twin_parameters = plain_twin(agent, zoo[name])
    reference, processor = plain_model(zoo[name])
    monkeypatch.delenv("LOCAL_RANK")  # or accelerate sets RANK and WORLD_SIZE, which later tests would inherit
    config = DPOConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **theirs
    )
    unused = Dataset.from_list([{"prompt": "one", "chosen": "two", "rejected": "red"}])
    tokenizer = getattr(processor, "tokenizer", processor)
    trainer = DPOTrainer(twin, reference, config, train_dataset=unused, processing_class=tokenizer)
    loss = trainer.compute_loss(twin.train(), plain_inputs(processor, pairs))
    loss.backward()
    descend(twin_parameters)

    before, found = parameters(agent), step(agent, pairs)
    assert found["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for ours_name, their_name in [("chosen", "chosen"), ("rejected", "rejected"), ("margin", "margins")]:
        expected = trainer._metrics["train"][f"rewards/{their_name}"][-1]
        assert found[f"reward/{ours_name}"] == pytest.approx(expected, abs=1e-4)
    assert_same_step(agent, twin_parameters, before)


def test_simpo_with_label_smoothing_is_its_formula(zoo):
    agent = make(DPO | {"llm": zoo["llama"], "dpo_loss": "simpo", "simpo_margin": 0.7, "dpo_label_smoothing": 0.2})
    twin, twin_parameters = plain_twin(agent, zoo["llama"])
    inputs = plain_inputs(plain_model(zoo["llama"])[1], as_pairs(TEXT))
    mask = inputs.pop("completion_mask")[:, 1:]
    logprobs = twin(**inputs).logits[:, :-1].log_softmax(2).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
    chosen, rejected = ((logprobs * mask).sum(1) / mask.sum(1)).chunk(2)
    logits = 2 * (chosen - rejected) - 0.7
    loss = F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 0.8))
    loss.backward()
    descend(twin_parameters)
    before = parameters(agent)
    assert step(agent, as_pairs(TEXT))["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_step(agent, twin_parameters, before)


@pytest.fixture(scope="module")
def tuned(model_args, data, tmp_path_factory):
    """A supervised run, with trained projectors and LoRA."""
    folder = tmp_path_factory.mktemp("tuned")
    args = {"data": data, "max_steps": 3, "lr": 1e-2, "lora_dropout": 0.5, "save_path": folder, "report_samples": 0}
    make(model_args | args).fit()
    return folder


@pytest.fixture(scope="module")
def pairs(rows, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", as_pairs(rows))


@pytest.mark.gpu
def test_the_first_loss_is_ln_2_after_init_from_and_after_load_parameters(tuned, model_args, rows):
    agent = make(DPO | {"init_from": tuned})
    assert step(agent, as_pairs(rows))["loss"] == pytest.approx(math.log(2), abs=1e-6)
    second = step(agent, as_pairs(rows))
    assert second["loss"] < 0.68 and second["reward/margin"] > 0

    agent = make(model_args | DPO)
    agent.load_parameters(tuned)
    assert step(agent, as_pairs(rows))["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert step(agent, as_pairs(rows))["loss"] == pytest.approx(second["loss"], abs=1e-5)


def test_the_reference_of_a_row_that_comes_late_is_still_the_start(tuned, rows):
    early, late = make(DPO | {"init_from": tuned}), make(DPO | {"init_from": tuned})
    step(early, as_pairs(rows))
    step(late, as_pairs(rows)[:4])
    step(late, as_pairs(rows)[4:])
    assert late._objective.remembered._values == pytest.approx(early._objective.remembered._values, abs=1e-4)


def test_a_pair_computes_its_prompt_once_and_its_reference_once(model_args, rows):
    agent, passes, encoded, projected = make(model_args | DPO | {"cache_features": False}), [], [], []
    model, [pair] = agent.model, as_pairs(rows[:1])
    model.lm.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    model.encoders["image"].tower.embeddings.register_forward_hook(lambda _, __, states: encoded.append(len(states)))
    model.projectors["image"].register_forward_hook(lambda _, __, tokens: projected.append(len(tokens)))
    step(agent, [pair])
    step(agent, [pair])

    [sample] = agent._dataloader.load([pair], 1, None).samples
    chosen, rejected = model.processor.examples(sample)
    prompt = chosen.targets.count(-100)
    assert passes == [len(chosen.ids) + len(rejected.ids) - prompt] * 3
    assert encoded == [1] * 3 and projected == [chosen.media[0].tokens] * 3


@pytest.mark.parametrize("trainable", [["lora", "projector"], ["lm", "projector"]], ids=str)
def test_a_resumed_run_ends_as_the_whole_one_and_repeats_no_reference(tuned, pairs, tmp_path, trainable):
    args = {
        "init_from": tuned,
        "objective": "dpo",
        "data": pairs,
        "val_data": pairs,
        "trainable": trainable,
        "lr": 1e-3,
    }
    args |= {"batch_size": 3, "epochs": 2, "augment": 2, "logging_step": 1, "report_samples": 0, "precision": "fp32"}
    whole = make(args | {"save_path": tmp_path / "whole"})
    whole.fit()
    make(args | {"save_path": tmp_path / "cut"}).fit([stop_at(1)])
    assert (tmp_path / "cut/last/reference.safetensors").exists() == ("lm" not in trainable)

    resumed = make(args | {"save_path": tmp_path / "cut", "resume": "auto"})
    assert len(resumed._objective.remembered._values) >= 6
    resumed.fit()
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0)
    log = metrics(tmp_path / "whole/log")
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and log[-1]["val/reward/accuracy"] > 0.5
    assert bool(whole._objective.reference.weights) == ("lm" not in trainable)


def test_a_whole_lm_has_no_reference_for_rows_beyond_its_run(zoo, tmp_path):
    args = {"llm": zoo["llama"], "objective": "dpo", "trainable": ["lm"], "data": as_pairs(TEXT), "batch_size": 1}
    make(args | {"max_steps": 1, "save_path": tmp_path}).fit()
    with pytest.raises(AnytuneError, match="the reference is gone"):
        make(args | {"max_steps": 3, "save_path": tmp_path, "resume": "auto"}).fit()


def test_eval_reports_what_validation_does_and_takes_another_reference(tuned, pairs, data, tmp_path, capsys):
    run = [
        "--init_from",
        tuned,
        "--objective",
        "dpo",
        "--data",
        pairs,
        "--val_data",
        pairs,
        "--lr",
        1e-2,
        "--dpo_beta",
        0.2,
    ]
    command(capsys, "train", *run, "--batch_size", 4, "--report_samples", 2, "--save_path", tmp_path)
    validated = metrics(tmp_path / "log")[-1]

    def evaluate(*words):
        return json.loads(command(capsys, "eval", *words, "--json", "--max_new_tokens", 2, "--grounding", "false").out)

    own, start = evaluate(tmp_path, tuned, "--data", pairs)["models"].values()
    for name in ("reward/chosen", "reward/rejected", "reward/margin", "reward/accuracy", "chosen_is_likelier"):
        assert own[name] == pytest.approx(validated[f"val/{name}"], abs=1e-4)
    assert own["objective_loss"] == pytest.approx(validated["val/loss"], abs=1e-4) and own["reward/margin"] > 0
    assert "chosen_is_likelier" in start and "reward/margin" not in start and "objective_loss" not in start

    start, named = evaluate(tuned, tmp_path, "--data", pairs, "--reference", tuned)["models"].values()
    assert named["reward/margin"] == pytest.approx(own["reward/margin"], abs=1e-4)
    assert start["objective_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert "reward/margin" not in evaluate(tmp_path, "--data", data)


def test_check_names_a_pair_of_equal_answers(zoo, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "one", "chosen": "two", "rejected": "two"}])
    assert "the pair teaches nothing" in command(capsys, "check", "--data", data, "--llm", zoo["llama"]).out
