"""What holds for every objective: one result on any split, stages, plans, exports and warnings."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import yaml

from anytune import AnytuneError, DeepSpeedAgent, build_model
from tests.agent.distributed.ranks_worker import run_scenarios
from tests.support import custom_models
from tests.support.files import write_rows
from tests.support.launch import run, torchrun
from tests.support.objectives import as_pairs, make, step, with_texts, without_answers
from tests.support.reading import command
from tests.support.reference import native_rows
from tests.support.runs import curve, metrics, preset_file, weights

GRPO = {"rewards": "tests.support.objectives:letters", "grpo_group_size": 3, "max_new_tokens": 4}
OBJECTIVES = {
    "dpo": (as_pairs, {"dpo_sft_weight": 0.1}),
    "grpo": (without_answers, GRPO | {"grpo_kl_weight": 0.1, "grpo_iterations": 2}),
    "distill": (lambda rows: with_texts([*without_answers(rows[:3]), *rows[3:]]), {"max_new_tokens": 3}),
}
SPLITS = {"zero3": {}, "zero2": {"micro_batch_tokens": 50}, "zero0": {"micro_batch_size": 1}}
SCENARIOS = [f"{name}-{stage}" for name in OBJECTIVES for stage in SPLITS]
SCENARIOS += [*(f"{name}_native-zero3" for name in OBJECTIVES), "dpo_whole-zero3", "distill_other-zero3"]


@pytest.fixture(scope="module")
def runs(model_args, zoo, rows, tmp_path_factory):
    """In batches of three from these rows, the ranks never have the same modalities, and the last leaves one a row."""
    root = tmp_path_factory.mktemp("objectives")
    common = {"lr": 1e-3, "logging_step": 1, "batch_size": 3, "epochs": 2, "report_samples": 2, "precision": "fp32"}
    args = {}
    for name, (convert, own) in OBJECTIVES.items():
        data = {"data": convert(rows[:7]), "val_data": convert(rows[5:])}
        args[name] = model_args | common | own | data | {"objective": name}
        native = {"llm": zoo["llava"], "trainable": ["connector", "lora"], "data": convert(native_rows("llava", root))}
        args[f"{name}_native"] = common | own | native | {"objective": name}
    args["dpo_whole"] = args["dpo"] | {"trainable": ["lm", "projector"]}
    args["distill_other"] = args["distill"] | {"teacher": zoo["qwen3"]}

    one = {name: ("fit", own) for name, own in args.items()}
    one |= {f"{name}_half": ("half", args[name]) for name in OBJECTIVES}
    run_scenarios({"rows": rows, "scenarios": one}, root / "one")
    two = {}
    for scenario in SCENARIOS:
        name, stage = scenario.split("-")
        two[scenario] = ("fit", args[name] | SPLITS[stage] | {"ds_config_path": preset_file(stage, root)})
    for name in OBJECTIVES:
        two[f"{name}-resumed"] = ("fit", two[f"{name}-zero3"][1] | {"resume": str(root / "one" / f"{name}_half")})
    two["failing"] = ("refuse", args["grpo"] | {"rewards": f"{__name__}:no_video"})
    (root / "job.json").write_text(json.dumps({"rows": rows, "scenarios": two}))
    run([*torchrun(), "-m", "tests.agent.distributed.ranks_worker", root / "job.json", root / "two"], timeout=500)
    return SimpleNamespace(one=root / "one", two=root / "two")


def no_video(reply, row):
    return None if "videos" in row else 0


@pytest.mark.timeout(600)
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
class TestTwoRanks:
    @pytest.mark.parametrize("scenario", SCENARIOS)
    def test_they_train_as_one_does(self, runs, scenario):
        one, two = runs.one / scenario.partition("-")[0], runs.two / scenario
        torch.testing.assert_close(weights(two), weights(one), atol=2e-5, rtol=1e-4)
        ours, expected = curve(two), curve(one)
        for lines in (ours, expected):  # the first margins are 0, so rounding decides their signs
            lines[0].pop("reward/accuracy", None)
        assert ours == [pytest.approx(line, abs=1e-4, rel=1e-3) for line in expected]
        assert all(line["grad_norm"] is not None for line in curve(two)) and any(
            line["grad_norm"] for line in curve(two)
        )

    @pytest.mark.parametrize("name", OBJECTIVES)
    def test_they_resume_what_one_has_saved(self, runs, name):
        torch.testing.assert_close(
            weights(runs.two / f"{name}-resumed"), weights(runs.one / name), atol=2e-5, rtol=1e-4
        )

    def test_a_reward_that_fails_on_one_stops_both(self, runs):
        errors = [json.loads((runs.two / f"failing/rank{rank}.json").read_text())["error"] for rank in (0, 1)]
        assert all("the reward no_video gave None" in error for error in errors)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("changes", [{"kernels": False}, {"activation_checkpointing": True}], ids=str)
def test_kernels_and_checkpointing_change_no_result(model_args, rows, name, changes):
    convert, own = OBJECTIVES[name]
    args = model_args | own | {"objective": name, "total_steps": 2, "lr": 1e-3}
    plain, changed = (
        [step(agent, convert(rows)) for _ in range(2)][-1] for agent in (make(args), make(args | changes))
    )
    assert (changed["loss"], changed["grad_norm"]) == pytest.approx(
        (plain["loss"], plain["grad_norm"]), abs=1e-5, rel=1e-3
    )


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_model_with_decoders_trains_on_text_answers(maker_args, rows, name):
    convert, own = OBJECTIVES[name]
    agent = make(maker_args | own | {"objective": name, "total_steps": 1})
    assert 0 < step(agent, convert([rows[0], rows[1], rows[6], rows[7]]))["grad_norm"] < math.inf


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_overridden_train_model_may_pass_on_copies_of_the_rows(small_args, rows, tmp_path, name):
    class Copying(DeepSpeedAgent):
        def train_model(self, batch, current_step=0, pbar=None):
            return super().train_model([dict(row) for row in batch], current_step, pbar)

    convert, own = OBJECTIVES[name]
    data = convert([rows[0], rows[1], rows[6], rows[7]])
    args = small_args | own | {"objective": name, "data": data, "val_data": [], "epochs": 1}
    make(args | {"save_path": tmp_path / "plain"}).fit()
    Copying(build_model(args), args | {"save_path": tmp_path / "copying"}).fit()
    torch.testing.assert_close(weights(tmp_path / "copying"), weights(tmp_path / "plain"))


def test_one_config_plans_checks_and_runs_all_objectives_as_stages_and_exports(zoo, rows, tmp_path, capsys):
    rows, stages = [rows[0], rows[1], rows[6], rows[7]], []
    for name in ("distill", "supervised", "dpo", "grpo"):
        convert, own = OBJECTIVES.get(name, (list, {}))
        stages.append(own | {"objective": name, "data": str(write_rows(tmp_path / f"{name}.jsonl", convert(rows)))})
    stages[0]["stage"] = 1
    config = {"llm": zoo["llama"], "encoders": {"image": zoo["dinov2"]}, "batch_size": 2, "logging_step": 1}
    config |= {"save_path": str(tmp_path / "run"), "report_samples": 2, "stages": stages}
    (tmp_path / "run.yaml").write_text(yaml.dump(config))

    checked = command(capsys, "check", "--config", tmp_path / "run.yaml").out
    assert checked.count("no bad rows") == 4 and "and with its rejected answer" in checked
    planned = command(capsys, "plan", "--config", tmp_path / "run.yaml", "--json", "--ranks", 1, "--time", 1).out
    _, supervised, dpo, _ = map(json.loads, planned.splitlines())
    assert dpo["checkpoint"]["delta"] > 1.9 * supervised["checkpoint"]["delta"]

    assert "no effect" not in command(capsys, "train", "--config", tmp_path / "run.yaml").err
    first = metrics(tmp_path / "run/stage-3/log")[0]
    assert first["loss/preference"] == pytest.approx(math.log(2), abs=1e-6) and first["lr"] == pytest.approx(2e-5)
    assert all("<img" in (tmp_path / f"run/stage-{n}/log/report.html").read_text() for n in (1, 3, 4))
    for form in ("transformers", "standalone"):
        command(capsys, "export", tmp_path / "run", "--format", form, "--output", tmp_path / form)
    command(capsys, "eval", tmp_path / "standalone", "--data", tmp_path / "supervised.jsonl", "--max_new_tokens", 2)


def test_the_plan_counts_a_rejected_answer_and_a_groups_replies(zoo, rows, tmp_path, capsys):
    def activations(data, *flags):
        words = ["--llm", zoo["llama"], "--data", write_rows(tmp_path / "a.jsonl", data), "--ranks", 1]
        return json.loads(command(capsys, "plan", *words, *flags, "--json").out)["memory"][0]["activations"]

    pairs, groups = as_pairs(rows[6:]), ["--objective", "grpo", "--rewards", "wer"]
    assert activations(rows[6:]) < activations(pairs, "--objective", "dpo") < activations(rows[6:], *groups)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"dpo_beta": 0.2}, "dpo_beta has no effect, as objective is supervised, and not dpo"),
        ({"objective": "dpo", "teacher": "t", "rewards": "wer"}, "teacher has no effect, as objective is dpo"),
        ({"objective": "dpo", "simpo_margin": 1}, "simpo_margin has no effect, as dpo_loss is sigmoid"),
        ({"objective": "grpo", "rewards": "wer", "grpo_clip": 0.1}, "grpo_iterations is 1"),
        ({"objective": "distill", "lora_dropout": 0.1}, "turns dropout off"),
        ({"objective": "distill"}, "reads what its teacher does"),
    ],
)
def test_another_objectives_option_gets_a_warning(zoo, capsys, changes, warning):
    make({"llm": zoo["llama"], "total_steps": 1, **changes})
    assert warning in capsys.readouterr().err


def test_a_resume_keeps_its_objective(zoo, rows, tmp_path):
    args = {"llm": zoo["llama"], "data": rows[6:], "max_steps": 1, "save_path": tmp_path}
    make(args).fit()
    with pytest.raises(AnytuneError, match="objective was supervised, and is distill"):
        make(args | {"objective": "distill", "resume": "auto"})


def test_a_custom_model_keeps_keys_with_the_objectives_names():
    args = {"total_steps": 1, "objective": "its own", "teacher": 3, "max_new_tokens": None}
    agent = DeepSpeedAgent(custom_models.Speech(), args)
    agent.train_model({"ids": custom_models.tokens(0)})
    assert agent.step == 1
