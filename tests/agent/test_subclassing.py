"""What a subclass of the agent, or another objective, changes about `fit`."""

import math

import pytest
import torch

from anytune import AnytuneError, DeepSpeedAgent, build_model
from anytune.agent import agent as agent_module
from anytune.agent.objectives.base import Objective
from anytune.models.protocol import StepOutput
from tests.support.custom_models import Spelling
from tests.support.files import chat, write_rows
from tests.support.runs import curve, metrics, parameters, rows_in, stop_at, weights


def fitted(agent_class, args, hooks=(), **changes):
    args = {**args, **changes}
    agent = agent_class(build_model(args), args)
    agent.fit(hooks)
    return agent


def answers(rows):
    return [row["messages"][-1]["content"] for row in rows]


class Recording(DeepSpeedAgent):
    def __init__(self, *args):
        super().__init__(*args)
        self.calls = []

    def train_model(self, batch, current_step=0, pbar=None):
        self.calls.append((current_step, answers(batch)))
        return super().train_model(batch, current_step, pbar)


@pytest.fixture(scope="module")
def plain_run(small_args, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain")
    fitted(DeepSpeedAgent, small_args, save_path=run)
    return run


def test_fit_calls_train_model_once_for_each_update(small_args, plain_run, tmp_path):
    agent = fitted(Recording, small_args, save_path=tmp_path, micro_batch_size=1)
    assert [step for step, _ in agent.calls] == list(range(9))
    assert agent.step == agent.ds_engine.global_steps == 9
    for epoch in range(3):
        seen = [answer for _, batch in agent.calls[3 * epoch : 3 * epoch + 3] for answer in batch]
        assert sorted(seen) == sorted(answers(rows_in(small_args["data"])))
    torch.testing.assert_close(weights(tmp_path), weights(plain_run), atol=1e-5, rtol=0)


def test_a_resumed_fit_calls_it_for_the_remaining_updates(small_args, plain_run, tmp_path):
    first = fitted(Recording, small_args, [stop_at(4)], save_path=tmp_path)
    second = fitted(Recording, small_args, save_path=tmp_path, resume="auto")
    assert [step for step, _ in first.calls + second.calls] == list(range(9))
    assert curve(tmp_path) == curve(plain_run)


def reworded(row):
    return {**row, "messages": [*row["messages"][:-1], {"role": "assistant", "content": "blue"}]}


class NewRows(DeepSpeedAgent):
    def train_model(self, batch, current_step=0, pbar=None):
        return super().train_model([reworded(row) for row in batch])


class EditedRows(DeepSpeedAgent):
    def train_model(self, batch, current_step=0, pbar=None):
        for row in batch:
            row["messages"][-1]["content"] = "blue"
        return super().train_model(batch, current_step, pbar)


@pytest.mark.parametrize("agent_class", [NewRows, EditedRows])
def test_changed_rows_train_as_a_file_of_those_rows_does(agent_class, small_args, tmp_path):
    twin = write_rows(tmp_path / "twin.jsonl", [reworded(row) for row in rows_in(small_args["data"])])
    expected = fitted(DeepSpeedAgent, small_args, data=str(twin), epochs=1)
    torch.testing.assert_close(parameters(fitted(agent_class, small_args, epochs=1)), parameters(expected))


class Copying(DeepSpeedAgent):
    def train_model(self, batch, current_step=0, pbar=None):
        return super().train_model(list(batch))


def test_the_options_for_columns_apply_to_the_file_alone(small_args, tmp_path):
    rows = [{"messages": "not these", "q": word, "answer": word} for word in ("one", "two", "three")]
    changes = {"data": str(write_rows(tmp_path / "rows.jsonl", rows)), "val_data": None}
    changes |= {"ignore_columns": ["messages"], "columns": {"prompt": "q"}}
    copied, plain = (fitted(agent_class, small_args, **changes) for agent_class in (Copying, DeepSpeedAgent))
    torch.testing.assert_close(parameters(copied), parameters(plain))


class Skipping(DeepSpeedAgent):
    def train_model(self, batch, current_step=0, pbar=None):
        before = parameters(self)
        if current_step != 4:
            super().train_model(batch, current_step, pbar)
        elif self.calls_super:
            super().train_model([], current_step, pbar)
        if all(map(torch.equal, before.values(), parameters(self).values())):
            self.unchanged.append(current_step)


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_batch_that_the_subclass_skips_still_counts_as_a_step(small_args, plain_run, tmp_path, calls_super):
    agent = Skipping(build_model(small_args), {**small_args, "save_path": tmp_path, "max_skipped_steps": 1})
    agent.unchanged, agent.calls_super = [], calls_super
    agent.fit()
    lines = metrics(tmp_path / "log")
    assert agent.unchanged == [4]
    assert [line["lr"] for line in lines] == [line["lr"] for line in metrics(plain_run / "log")]
    assert [line["step"] for line in lines if not math.isfinite(line["loss"] or math.nan)] == [5]


class OwnStep(DeepSpeedAgent):
    """As in NExT-GPT: it calls the engine itself."""

    def train_model(self, batch, current_step=0, pbar=None):
        loss, _, _ = self.ds_engine(**self.model.collate(list(batch)))
        self.ds_engine.backward(loss[0])
        self.ds_engine.step()


class Twice(DeepSpeedAgent):
    def train_model(self, batch, current_step=0, pbar=None):
        super().train_model(batch)
        super().train_model(batch)


@pytest.fixture
def spelling_args(tmp_path):
    rows = [chat("say", word) for word in ("one", "two", "three", "four", "five", "six")]
    return {"data": str(write_rows(tmp_path / "words.jsonl", rows)), "epochs": 2, "batch_size": 2, "lr": 1e-2}


def test_a_subclass_may_run_the_engine_itself(spelling_args):
    own, plain = OwnStep(Spelling(), spelling_args), DeepSpeedAgent(Spelling(), spelling_args)
    own.fit()
    plain.fit()
    assert own.step == 6
    torch.testing.assert_close(own.model.state_dict(), plain.model.state_dict())
    assert not torch.equal(own.model.llama_proj.weight, Spelling().llama_proj.weight)


def test_two_updates_in_one_call_are_refused(spelling_args):
    with pytest.raises(AnytuneError, match="one update for each call of train_model"):
        Twice(Spelling(), spelling_args).fit()


class SequenceLoss(Objective):
    """The example of docs/development.md: every sample weighs the same, however long its answer is."""

    def counts(self, batch):
        return {"sequence": len(batch.origins)}

    def __call__(self, model, micro_batch):
        output = model(micro_batch)
        means = output.sequence_logprobs() / output.logprobs.new_tensor(output.lengths)
        return StepOutput(losses={"sequence": -means.sum()}, metrics={})


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_another_objective_is_one_class(small_args, monkeypatch, tmp_path, micro_batch_size):
    rows = rows_in(small_args["data"])[:3]
    args = {**small_args, "data": None, "val_data": None, "epochs": None, "max_steps": 4}
    losses = []
    for number, row in enumerate(rows):  # the supervised loss of a single row is the mean over its labels
        DeepSpeedAgent(build_model(args), {**args, "log_path": tmp_path / str(number)}).train_model([row])
        losses.append(metrics(tmp_path / str(number))[0]["loss"])

    monkeypatch.setattr(agent_module, "build_objective", lambda *_: SequenceLoss())
    args |= {"log_path": tmp_path / "log", "micro_batch_size": micro_batch_size}
    DeepSpeedAgent(build_model(args), args).train_model(rows)
    assert metrics(tmp_path / "log")[0]["loss"] == pytest.approx(sum(losses) / 3, abs=1e-5)
