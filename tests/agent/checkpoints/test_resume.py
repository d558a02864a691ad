"""Resuming on one rank: exactly, from the right checkpoint, and never onto something else."""

import json
import os
import pickle
import random
import shutil
import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from anytune import AnytuneError, DeepSpeedAgent, Hook, build_model
from anytune.agent.checkpointer import pack, unpack
from anytune.agent.distributed.launch import Hardware
from anytune.agent.engine.startup import prepare_deepspeed
from anytune.data.sampler import updates
from anytune.models.processing.processor import Processor
from tests.support.files import chat, write_image, write_rows
from tests.support.runs import At, checkpoints, curve, metrics, preset_file, rows_in, stop_at, weights

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Drawing(Hook):
    """Has state of its own, and uses every generator."""

    def __init__(self):
        self.total, self.epochs = torch.zeros(1), 0

    def before_run(self, run):
        torch.rand(1)

    after_run = before_run

    def before_epoch(self, run):
        self.epochs += 1

    def after_step(self, run):
        self.total += torch.rand(1) + random.random() + np.random.rand()
        run.metrics |= {"drawn": self.total, "epochs": self.epochs}

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def interrupt(_run):
    raise KeyboardInterrupt


def seed_others(seed):
    random.seed(seed)
    np.random.seed(seed)


@pytest.fixture(scope="module")
def finished(small_agent, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    small_agent(save_path=run, save_steps=2, save_epochs=1).fit()
    return run


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run", symlinks=True))


def assert_identical(run, reference):
    assert curve(run) == curve(reference)
    torch.testing.assert_close(weights(run), weights(reference), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("preset", "precision", "blocks"),
    [
        *((f"zero{stage}", precision, {}) for stage in range(4) for precision in ("fp32", "bf16")),
        ("zero1", "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
        ("zero3_offload", "fp32", {}),
    ],
)
def test_with_dropout_a_run_broken_in_epoch_two_ends_bit_for_bit(small_agent, tmp_path, preset, precision, blocks):
    args = {"lora_dropout": 0.3, "save_steps": 4, "precision": precision, "component_lr.lora": 3e-3}
    args["ds_config_path"] = preset_file(preset, tmp_path, **blocks)
    seed_others(1)
    small_agent(save_path=tmp_path / "whole", **args).fit([Drawing()])
    seed_others(1)
    with pytest.raises(KeyboardInterrupt):  # as a second Ctrl-C, which saves nothing
        small_agent(save_path=tmp_path / "broken", **args).fit([Drawing(), At(6, interrupt)])
    seed_others(2)
    small_agent(save_path=tmp_path / "broken", resume="auto", **args).fit([Drawing()])
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert [line["step"] for line in metrics(tmp_path / "broken" / "log", "metrics-1.jsonl")] == [5]
    board = EventAccumulator(str(tmp_path / "broken" / "log")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, 10))


def test_what_a_hook_does_after_a_stop_is_not_in_the_checkpoint(small_agent, tmp_path):
    for name, hooks in (("whole", []), ("broken", [stop_at(4)]), ("broken", [])):
        seed_others(1)
        small_agent(save_path=tmp_path / name, resume="auto", lora_dropout=0.3).fit([Drawing(), *hooks])
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("preset", ["zero1", "zero2", "zero3"])
def test_fp16_finds_its_loss_scale_and_resumes_with_it(small_agent, tmp_path, monkeypatch, preset, capsys):
    if not torch.cuda.is_available():  # the CPU can do the arithmetic, though DeepSpeed does not offer it
        accelerator = type(prepare_deepspeed().accelerator.get_accelerator())
        monkeypatch.setattr(accelerator, "is_fp16_supported", lambda _: True)
        monkeypatch.setattr(accelerator, "supported_dtypes", lambda _: [torch.float, torch.bfloat16, torch.half])
        for module in ("run_plan", "factory"):
            monkeypatch.setattr(f"anytune.agent.{module}.find_hardware", lambda *_: Hardware(1, "fp16", True))
    scaling = {"initial_scale_power": 18, "hysteresis": 1, "loss_scale_window": 2}
    args = {"precision": "fp16", "ds_config_path": preset_file(preset, tmp_path, fp16=scaling), "max_skipped_steps": 1}
    for name, hooks in (("whole", []), ("broken", [stop_at(7)]), ("broken", [])):
        small_agent(save_path=tmp_path / name, resume="auto", epochs=5, **args).fit(hooks)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert all(line["grad_norm"] for line in curve(tmp_path / "whole"))
    messages = capsys.readouterr().err
    assert "step 1 overflowed in fp16, and ran again" in messages and "is skipped" not in messages


def test_no_pickle_is_written_or_read(small_agent, copy, finished, monkeypatch):
    for owner, names in ((pickle, ("dump", "dumps", "load", "loads")), (torch, ("save", "load"))):
        for name in names:
            monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("pickle was used"))
    small_agent(save_path=copy, resume="step-8").fit()
    assert {path.suffix for path in (copy / "last").iterdir()} == {".safetensors", ".json", ".jinja"}
    assert_identical(copy, finished)


@pytest.mark.parametrize("caching", [True, False])
def test_rows_that_were_consumed_are_not_read_again(small_agent, small_args, copy, monkeypatch, caching):
    read, example = set(), Processor.example
    monkeypatch.setattr(
        Processor, "example", lambda self, row, *rest: read.add(row.origin) or example(self, row, *rest)
    )
    small_agent(save_path=copy, resume="step-8", val_data=None, cache_features=caching).fit()
    assert read == {f"{small_args['data']}:{index + 1}" for index in next(islice(updates(7, 3, seed=0), 8, None))}


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 60))
def test_the_place_in_the_data_needs_no_replay(size, batch_size, done):
    replayed = islice(updates(size, batch_size, seed=3), done, done + 9)
    assert [*map(list, islice(updates(size, batch_size, seed=3, done=done), 9))] == [*map(list, replayed)]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("$tensor/a")
TREES = st.recursive(
    LEAVES | st.lists(st.integers(0, 9)).map(torch.tensor) | st.lists(st.floats(0, 1)).map(np.array),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES | st.just("$tensor"), inner),
)


@given(TREES)
def test_any_state_comes_back_as_it_was(state):
    assert repr(unpack(load(save(pack(state))))) == repr(state)


def test_checkpoints_come_by_steps_by_epochs_and_at_the_end(small_agent, finished, tmp_path):
    assert checkpoints(finished) == [f"step-{step}" for step in (2, 3, 4, 6, 8, 9)]
    args = {"save_path": tmp_path, "val_data": None, "save_prefix": "a_", "save_suffix": "-v2", "keep_last": 2}
    small_agent(save_steps=1, **args).fit([stop_at(3)])
    shutil.copytree(tmp_path / "a_step-2-v2", tmp_path / "step-2-mine")
    small_agent(save_epochs=2, resume="auto", **args).fit()
    assert checkpoints(tmp_path) == ["a_step-6-v2", "a_step-9-v2", "step-2-mine"]
    assert [DeepSpeedAgent.from_checkpoint(tmp_path / name).step for name in ("", "step-6", "epoch-2")] == [9, 6, 6]


@pytest.mark.parametrize(("choice", "step"), [("step-4", 4), ("epoch-2", 6), ("{run}/step-2", 2)])
def test_a_step_or_an_epoch_can_be_chosen_and_later_work_is_kept(small_agent, copy, finished, choice, step):
    agent, seen = small_agent(save_path=copy, resume=choice.format(run=copy)), []
    assert agent.step == step
    agent.fit([At(step + 1, lambda _: seen.append((copy / "last").resolve().name))])
    assert_identical(copy, finished)
    later = [name for name in checkpoints(finished) if int(name[5:]) > step]
    assert checkpoints(copy / "set-aside-1") == later and seen == [f"step-{step}"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "delta.safetensors does not match": lambda folder: flip_a_bit(folder / "delta.safetensors"),
    "resume.safetensors does not match": lambda folder: flip_a_bit(folder / "resume.safetensors"),
    "resume-random.safetensors has 10 bytes": lambda folder: os.truncate(folder / "resume-random.safetensors", 10),
    "missing file tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "manifest.json: not valid JSON": lambda folder: os.truncate(folder / "manifest.json", 100),
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_auto_falls_back(small_agent, copy, finished, cause, capsys):
    DAMAGE[cause](copy / "step-9")
    with pytest.raises(AnytuneError, match=f"step-9.*{cause}"):
        small_agent(save_path=copy, resume=copy)
    small_agent(save_path=copy, resume="auto").fit()
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "falling back to step-8" in line]
    assert "step-9" in warning and cause in warning
    assert_identical(copy, finished)


def test_auto_starts_afresh_only_where_there_is_no_checkpoint(small_agent, copy, tmp_path):
    assert small_agent(save_path=tmp_path / "new", resume="auto").step == 0
    for name in checkpoints(copy):
        flip_a_bit(copy / name / "delta.safetensors")
    with pytest.raises(AnytuneError, match=r"no checkpoint in .* can be resumed"):
        small_agent(save_path=copy, resume="auto")


def test_a_checkpoint_without_resume_state_gives_only_weights(small_agent, tmp_path):
    small_agent(save_path=tmp_path, save_resume_state=False, max_steps=1).fit()
    assert not list(tmp_path.glob("last/resume*")) and small_agent(init_from=tmp_path).step == 0
    for resume in ("auto", tmp_path):
        with pytest.raises(AnytuneError, match="has no resume state"):
            small_agent(save_path=tmp_path, resume=resume)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"resume": "step-5"}, "no such checkpoint: .*step-5; the run has step-9, step-8"),
        ({"resume": "epoch-4"}, "no such checkpoint: .*epoch-4"),
        ({"resume": "elsewhere"}, "no such checkpoint: elsewhere"),
        ({"save_path": None}, "resume auto looks in save_path"),
        ({"batch_size": 2}, "batch_size was 3, and is 2"),
        ({"seed": 1}, "seed was 0, and is 1"),
        ({"max_length": 100}, "max_length was not set, and is 100"),
        ({"parse_control_tokens": True}, "parse_control_tokens was False, and is True"),
        ({"epochs": 2}, "is at step 9, but this run ends at 6"),
        ({"optimizer": "SGD"}, "the optimizer was AdamW, and is SGD"),
        ({"stage": 1}, "lora_A.weight trained, and now is frozen"),
        ({"lora_r": 4}, "lora_r was 3 in training"),
    ],
)
def test_another_run_is_not_resumed(small_agent, finished, changes, cause):
    with pytest.raises(AnytuneError, match=cause):
        small_agent(**{"save_path": finished, "resume": "auto", **changes})


def test_data_may_move_but_not_change(small_agent, tmp_path):
    (tmp_path / "a").mkdir()
    write_image(tmp_path / "a" / "x.png", 0)
    rows = [chat("<image>", "one", images=["x.png"]), chat("two", "three")]
    args = {"save_path": tmp_path / "run", "resume": "auto"}
    small_agent(data=write_rows(tmp_path / "a" / "t.jsonl", rows), **args).fit([stop_at(1)])
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert small_agent(data=moved / "t.jsonl", **args).step == 1
    for changed, cause in [(rows * 2, "had 2 rows, and has 4"), (rows[::-1], "their text or their order")]:
        with pytest.raises(AnytuneError, match=cause):
            small_agent(data=write_rows(moved / "u.jsonl", changed), **args)
    write_image(moved / "x.png", 1)
    with pytest.raises(AnytuneError, match="one has changed its size"):
        small_agent(data=moved / "t.jsonl", **args)


def test_a_finished_run_can_be_made_longer_at_another_rate(small_agent, copy, capsys):
    small_agent(save_path=copy, resume="auto", epochs=4, lr=1e-3).fit()
    assert "lr was 0.01, and is 0.001; total_steps was 9, and is 12" in capsys.readouterr().err
    assert [line["lr"] for line in curve(copy)[9:]] == pytest.approx([3e-3 / 6, 2e-3 / 6, 1e-3 / 6])
    stages = json.loads((copy / "last" / "manifest.json").read_text())["stages"]
    assert [(stage["stage"], stage["steps"]) for stage in stages] == [(3, 12)]


def test_a_second_stage_resumes_after_its_first_is_gone(small_agent, tmp_path):
    small_agent(stage=1, save_path=tmp_path / "one").fit()
    args = {"llm": None, "encoders": None, "init_from": tmp_path / "one", "resume": "auto"}
    small_agent(save_path=tmp_path / "whole", **args).fit()
    small_agent(save_path=tmp_path / "broken", **args).fit([stop_at(4)])
    shutil.rmtree(tmp_path / "one")
    small_agent(save_path=tmp_path / "broken", **args).fit()
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("only_last", [False, True])
def test_a_run_that_was_copied_without_its_links_resumes(small_agent, tmp_path, finished, only_last):
    small_agent(save_path=tmp_path / "a").fit([stop_at(4)])
    ignore = shutil.ignore_patterns("step-*") if only_last else None
    run = Path(shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=ignore))
    small_agent(save_path=run, resume="auto").fit()
    assert_identical(run, finished)
    assert checkpoints(run)[:2] == ["step-3", "step-4"] and (run / "best").is_symlink()


def test_a_loop_of_ones_own_resumes(small_agent, small_args, tmp_path):
    rows, args = rows_in(small_args["data"]), {"data": None, "max_steps": 4, "lora_dropout": 0.3}

    def train(agent):
        while agent.step < 4:
            agent.train_model(rows[agent.step :])
            agent.save_model(tmp_path / f"{agent.step}")
        return weights(tmp_path, "4")

    expected = {name: value.clone() for name, value in train(small_agent(**args)).items()}
    torch.testing.assert_close(train(small_agent(resume=tmp_path / "2", **args)), expected, atol=0, rtol=0)
    assert [small_agent(save_path=path, resume="auto", **args).step for path in (tmp_path, tmp_path / "2")] == [4, 2]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)]
)
def test_a_signal_saves_and_the_same_agent_can_go_on(small_agent, finished, tmp_path, number, error):
    if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("under nohup it stays ignored")
    agent, handler = small_agent(save_path=tmp_path), signal.getsignal(number)
    with pytest.raises(error):
        agent.fit([At(4, lambda _: signal.raise_signal(number))])
    assert (tmp_path / "last").resolve().name == "step-4" and signal.getsignal(number) == handler
    agent.fit()
    assert_identical(tmp_path, finished)
    with pytest.raises(error):
        agent.fit([type("Late", (Hook,), {"after_run": lambda *_: signal.raise_signal(number)})()])


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_checkpoint_of_each_released_format_predicts_and_resumes(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(fixture)
    expected = json.loads(Path("expected.json").read_text())
    agent = DeepSpeedAgent.from_checkpoint("checkpoint", precision="fp32")
    assert agent.predict("<image> Which digit is this?", images=["1.png"], max_new_tokens=4).text == expected["reply"]
    args = {"config": "run.yaml", "resume": "checkpoint", "save_path": tmp_path}
    DeepSpeedAgent(build_model(args), args).fit()
    assert {str(line["step"]): line["loss"] for line in curve(tmp_path)} == pytest.approx(expected["losses"], rel=1e-4)
    assert curve(tmp_path)[-1]["val/loss"] == pytest.approx(expected["val/loss"], rel=1e-4)
