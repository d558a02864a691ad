"""GRPO against TRL, its rollouts and its rewards."""

import jiwer
import numpy as np
import pytest
import sacrebleu
import torch
from datasets import Dataset
from scipy.stats import chisquare
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from anytune import AnytuneError, TrainOptions, build_model
from anytune.agent.objectives.replies import ReplySource
from anytune.agent.objectives.rewards import Rewards
from anytune.data.formats.reader import RowReader
from anytune.models.lm.draws import Draws
from anytune.models.rollouts import roll_out
from tests.support.files import chat, write_rows
from tests.support.objectives import (
    PLAIN_SGD,
    assert_same_step,
    descend,
    letters,
    make,
    plain_model,
    plain_twin,
    step,
    without_answers,
)
from tests.support.reading import command
from tests.support.reference import native_inputs, native_rows, prompts_of, wake_lora
from tests.support.runs import curve, metrics, parameters, rows_in, stop_at, weights

LETTERS = "tests.support.objectives:letters"
GRPO = {"objective": "grpo", "rewards": LETTERS, "grpo_group_size": 3, "max_new_tokens": 5}
TEXT = [chat("one two"), chat("red"), chat("Say hello to the world!")]


def letters_but_for_red(reply, row):
    return 1 if row["messages"][0]["content"] in ("red", "<image> What do you see?") else letters(reply, row)


@pytest.fixture
def rollouts(monkeypatch):
    """The groups of the latest step."""
    groups, replies = [], ReplySource.replies

    def record(*args):
        groups[:] = replies(*args)
        return list(groups)

    monkeypatch.setattr(ReplySource, "replies", record)
    return groups


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("llama", {}, {}),
        ("llama", {"grpo_kl_weight": 0.5, "grpo_temperature": 0.7}, {"beta": 0.5, "temperature": 0.7}),
        ("llama", {"grpo_iterations": 2, "grpo_clip": [0.002, 0.004]}, {"epsilon": 0.002, "epsilon_high": 0.004}),
        ("idefics3", {"grpo_kl_weight": 0.5}, {"beta": 0.5}),
    ],
    ids=str,
)
def test_the_loss_and_the_gradients_are_trls_on_the_same_rollouts(
    zoo, rollouts, tmp_path, monkeypatch, name, ours, theirs
):
    rows = TEXT if name == "llama" else without_answers([native_rows(name, tmp_path)[n] for n in (0, 2)])
    reward = f"{__name__}:letters_but_for_red"  # one group has no signal
    agent = make(PLAIN_SGD | GRPO | {"llm": zoo[name], "rewards": reward, "micro_batch_tokens": 40} | ours)
    agent.model.generator.stop_ids += range(100, 180)  # so that the replies' lengths differ
    step(agent, rows)
    twin, twin_parameters = plain_twin(agent, zoo[name])
    before, found = parameters(agent), step(agent, rows)

    reference, processor = plain_model(zoo[name])
    tokenizer, repeated = getattr(processor, "tokenizer", processor), [row for row in rows for _ in range(3)]
    if name == "llama":
        chats, settings = [row["messages"] for row in repeated], {"padding": True, "return_tensors": "pt"}
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **settings)
    else:
        prompts = native_inputs(processor, repeated)
    ids, mask = prompts.pop("input_ids"), prompts.pop("attention_mask")
    ids, mask = (
        torch.stack([row.roll(int((m == 0).sum())) for row, m in zip(one, mask, strict=True)]) for one in (ids, mask)
    )
    replies = [torch.tensor([t for t in one.example.targets if t >= 0]) for group in rollouts for one in group]
    texts = [one.reply.text for group in rollouts for one in group]
    rewards = (
        torch.tensor([letters_but_for_red(*pair) for pair in zip(texts, repeated, strict=True)]).float().view(-1, 3)
    )
    inputs = {"prompt_ids": ids, "prompt_mask": mask, "completion_ids": pad_sequence(replies, True), **prompts}
    inputs["completion_mask"] = pad_sequence([torch.ones_like(one) for one in replies], True)
    inputs["advantages"] = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    inputs["num_images"] = [len(row.get("images", ())) for row in repeated]
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    assert len({len(reply) for reply in replies}) > 1 and found["no_signal"] >= 1 / len(rows)

    shape = {"num_generations": 3, "per_device_train_batch_size": len(repeated), "gradient_checkpointing": False}
    monkeypatch.delenv("LOCAL_RANK")  # or accelerate sets RANK and WORLD_SIZE, which later tests would inherit
    config = GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", **shape, **theirs)
    unused = Dataset.from_list([{"prompt": "one"}])
    trainer = GRPOTrainer(twin, lambda **_: None, config, train_dataset=unused, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    whole = torch.cat([ids, inputs["completion_ids"]], 1), torch.cat([mask, inputs["completion_mask"]], 1)
    with torch.no_grad():
        for key, model in {"old_per_token_logps": twin, "ref_per_token_logps": reference}.items():
            columns = inputs["completion_ids"].shape[1]
            logits = model(input_ids=whole[0], attention_mask=whole[1], **prompts).logits[:, -columns - 1 : -1]
            inputs[key] = (
                (logits / config.temperature).log_softmax(2).gather(2, inputs["completion_ids"][..., None])[..., 0]
            )
    for _ in range(ours.get("grpo_iterations", 1)):
        loss = trainer._compute_loss(twin.train(), inputs)
        loss.backward()
        descend(twin_parameters)

    assert found["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert (found["reward"], found["reward_std"]) == pytest.approx(
        (rewards.mean().item(), rewards.std(1).mean().item())
    )
    assert found.get("clipped", 1) > 0 and found.get("kl", 1) > 0 and agent.step == agent.ds_engine.global_steps == 2
    assert_same_step(agent, twin_parameters, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "bloom", "mamba"])
def test_a_reply_depends_on_its_seed_alone(model_args, zoo, rows, name):
    model, prompts = (
        wake_lora(build_model(model_args | {"llm": zoo[name]})).eval(),
        prompts_of([rows[n] for n in (0, 2, 6)]),
    )
    seeds = [[(row, n) for n in range(3)] for row in range(3)]
    groups = roll_out(model, prompts, seeds, 0.8, 4, False)
    for prompt, group_seeds, group in zip(prompts, seeds, groups, strict=True):
        assert len({tuple(one.example.targets) for one in group}) == 3
        for seed, one in zip(group_seeds, group, strict=True):
            assert roll_out(model, [prompt], [[seed]], 0.8, 4, False)[0][0].example.targets == one.example.targets


def test_draws_follow_the_distribution_and_skip_forbidden_tokens():
    logits, uniforms = (
        torch.tensor([0.0, 1.0, 5.0, -1.0, 0.5]),
        torch.from_numpy(np.random.default_rng(0).random((4000, 1))),
    )
    counts = Draws(uniforms, 2.0, torch.tensor([2])).choose(logits.expand(4000, 5), range(4000), 0).bincount()
    expected = (logits[[0, 1, 3, 4]].double() / 2).softmax(0)
    assert counts[2] == 0 and chisquare(counts[[0, 1, 3, 4]], 4000 * expected).pvalue > 0.01


def test_a_groups_prompt_is_computed_once_to_sample_and_once_to_learn(model_args, rows):
    agent, passes = make(model_args | PLAIN_SGD | GRPO | {"max_new_tokens": 2}), []
    agent.model.lm.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    step(agent, rows[:1])
    prompt = len(agent.model.processor.prompt(prompts_of(rows[:1])[0]).ids)
    assert passes == [prompt, 3, prompt - 1 + 3 * 2]


def test_the_built_in_rewards_are_their_libraries_with_weights():
    names = ["exact_match", "wer", "chrf", r"pattern:^\w+ cat", r"pattern:dog$"]
    options = TrainOptions(objective="grpo", rewards=names, reward_weights=[1, 2, 3, 4, -1], normalize=True)
    rewards, samples = Rewards(options), RowReader.of(options).samples(chat("?", "The cat sat."), "row")
    scores = rewards.score(samples, [["<think>hm</think> the cat, sat", "a cat sat on a dog"]])
    chrf = sacrebleu.sentence_chrf("a cat sat on a dog", ["the cat sat"]).score / 100
    wer = jiwer.wer("the cat sat", "a cat sat on a dog")
    assert list(scores.values()) == [[[1, 0]], [[1, 1 - wer]], [[1, chrf]], [[0, 1]], [[0, 1]]]
    assert rewards.weighted(scores) == [pytest.approx([6, 2 * (1 - wer) + 3 * chrf + 3])]


def test_rewards_teach_what_no_answer_shows(quick_learner, tmp_path, capsys):
    args = quick_learner | GRPO | {"rewards": "pattern:[a-m]", "max_new_tokens": 1, "grpo_group_size": 8, "lr": 2e-2}
    args |= {"data": TEXT, "val_data": TEXT, "val_steps": 30, "max_steps": 30, "save_path": tmp_path, "logging_step": 1}
    make(args | {"report_samples": 2}).fit()
    log = metrics(tmp_path / "log")
    assert log[0]["reward"] < 0.5 and log[-1]["reward"] > 0.9 and log[-1]["no_signal"] > 0.5
    assert (log[-1]["val/reward"], log[-1]["val/loss"]) == (1, -1)
    replies = rows_in(tmp_path / "log/replies.jsonl")
    assert len(replies) == 30 * 8 and replies[-1].keys() == {"step", "origin", "prompt", "reply", "reward"}
    assert "of groups without signal" in capsys.readouterr().err


@pytest.fixture
def run_args(model_args, rows, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [row | {"Bonus": n} for n, row in enumerate(without_answers(rows))])
    args = model_args | GRPO | {"data": data, "batch_size": 3, "max_steps": 4, "lr": 1e-2, "logging_step": 1}
    return args | {"grpo_kl_weight": 0.1, "grpo_iterations": 2, "report_samples": 0}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("None", "gave None"),
        ("float('nan')", "gave nan"),
        ("__import__('sys').exit(0)", "SystemExit"),
    ],
)
def test_a_failing_reward_names_its_row_and_loses_no_step(run_args, tmp_path, fault, message):
    file, good = tmp_path / "reward.py", "len(set(reply)) + sum(map(ord, reply)) % 5 * row['Bonus']"
    args = run_args | {"rewards": f"{file}:score"}
    file.write_text(f"def score(reply, row):\n    return {good}\n")
    whole = make(args | {"save_path": tmp_path / "whole"})
    whole.fit()

    [late, *_] = list(whole._plan.data.order(3, 2).__next__())
    file.write_text(f"def score(reply, row):\n    return {fault} if row['Bonus'] == {late} else {good}\n")
    with pytest.raises(AnytuneError, match=rf"rows.jsonl:{late + 1}: the reward score .*{message}"):
        make(args | {"save_path": tmp_path / "cut"}).fit()
    file.write_text(f"def score(reply, row):\n    return {good}\n")
    resumed = make(args | {"save_path": tmp_path / "cut", "resume": "auto"})
    assert resumed.step == 2
    resumed.fit()
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert curve(tmp_path / "cut") == curve(tmp_path / "whole")


def test_a_resume_cannot_gain_a_reference(run_args, tmp_path):
    make(run_args | {"grpo_kl_weight": 0, "save_path": tmp_path / "run"}).fit([stop_at(1)])
    with pytest.raises(AnytuneError, match="the use of a reference was False"):
        make(run_args | {"save_path": tmp_path / "run", "resume": "auto"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "objective grpo needs rewards"),
        (["--rewards", "exact"], "should each be exact_match"),
        (["--rewards", "pattern:("], "regular expression"),
        (["--rewards", "wer"], "no answer to compare"),
        (["--rewards", LETTERS, "--reward_weights", 1, 2], "one weight for each"),
        (["--rewards", "math:floor"], "should take a reply and its row"),
        (["--rewards", "math:flor"], "has no function flor"),
    ],
)
def test_rewards_that_cannot_work_are_refused_before_the_model_loads(tmp_path, capsys, flags, message):
    words = [
        "--llm",
        tmp_path / "absent",
        "--data",
        write_rows(tmp_path / "a.jsonl", TEXT),
        "--save_path",
        tmp_path / "run",
    ]
    assert message in command(capsys, "train", *words, "--objective", "grpo", *flags, expect=2).err
