"""Flags and config files."""

import re
import shlex
import sys
from configparser import ConfigParser
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from anytune import TrainOptions
from anytune.agent.arguments import read_stages, resolve_options, unstarted
from anytune.agent.distributed.launch import Hardware
from anytune.agent.engine.config import configure
from anytune.agent.engine.json_config import read_ds_config
from anytune.cli import main
from anytune.cli.parser import Parser
from anytune.errors import missing_extra
from anytune.options import Recipe
from anytune.options.base import Group
from anytune.options.config_file import read_config
from tests.support.launch import ROOT, run
from tests.support.reading import command
from tests.support.release_surface import printed


def test_given_values_win_over_the_config_file(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text("lr: 1e-4\nepochs: 010\nsave_path: 2024\nencoders:\n  image: a\n  audio: b\ntokens.image: 4\n")
    options = resolve_options({"encoders.audio": "c", "config": config, "seed": "3"})
    assert (options.lr, options.epochs, options.seed, options.save_path) == (1e-4, 10, 3, "2024")
    assert (options.encoders, options.tokens) == ({"image": "a", "audio": "c"}, {"image": 4})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", "lr: 0.5\r\n"), ("a.json", '{\r\n\t"lr": 0.5}')])
def test_a_config_file_saved_on_windows(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert resolve_options({"config": tmp_path / name}).lr == 0.5


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "did you mean train?"),
        ("train --epoch 3", "unknown flag --epoch; did you mean --epochs?"),
        ("train --batch-size=3", "did you mean --batch_size?"),
        ("train --encoder.image a", "did you mean --encoders.image?"),
        ("train --learning_rate 1", "did you mean --lr?"),
        ("train --gpus 2", "unknown flag --gpus; see"),
        ("train --best_metric loss", "best_metric should be +name to maximise"),
        ("train --optimizer_args momentum=1", "should be a JSON object"),
        ("train --component_lr.lora fast", "component_lr.lora should be a valid number"),
        ("train --save_suffix 2", "with no digit first"),
        ("train --save_prefix ../", "plain folder name"),
        ("train --lr", "expected one argument"),
        ("train --lr fast", "lr should be a valid number (got 'fast')"),
        ("train --lr nan", "lr should be a finite number"),
        ("train --batch_size 0", "batch_size should be greater than 0"),
        ("train --stage 4", "stage should be 1 (projectors), 2"),
        ("train --projector conv", "should be mlp, linear or file.py:Class"),
        ("train --llm a", "missing --data, --save_path"),
        ("train --config nowhere.yaml", "cannot read nowhere.yaml"),
        ("predict run --promt hello", "did you mean --prompt?"),
        ("predict run --prompt <image>", "1 <image> marker but 'images' lists 0 files"),
        ("eval run", "missing --data"),
        ("eval run --data a --batch_size 0", "batch_size should be greater than 0"),
        ("report nowhere", "no such run: nowhere"),
        ("report run --output run/notes.txt", "should end in .html"),
        ("serve nowhere", "no such checkpoint"),
        ("census", "give a checkpoint or --llm"),
        ("census run --lora_r 4", "--lora_r cannot be given"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(line, cause, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and cause in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch: 3", "unknown option epoch; did you mean epochs?"),
        ("encoders: {img: a}", "did you mean encoders.image?"),
        ("encoders: a", "as in encoders.image"),
        ("epochs: yes", "epochs should be a whole number"),
        ("lr: 1\nlr: 2", "a.yaml:2: not valid YAML: the key 'lr' is given twice"),
        ("encoders.image: a\nencoders: {image: b}", "encoders.image is given twice"),
        ("lr: [1", "not valid YAML"),
        ("lr:\xa01\nepochs: 2", "a.yaml:1: not valid YAML: replace the no-break space"),
        ("lr: [1\n# note:\xa0fast", "not valid YAML: expected"),
        ("- lr", "`option: value` pairs"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, cause, capsys):
    (tmp_path / "a.yaml").write_text(text)
    assert main(["train", "--config", str(tmp_path / "a.yaml")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "--lrr", "1"], ["predict", "--help"]])
def test_help_and_a_misspelt_flag_import_nothing_slow(arguments):
    imports = run([sys.executable, "-X", "importtime", "-m", "anytune", *arguments], expect=None).stderr
    packages = set(re.findall(r"\| +(\w+)", imports))
    assert "anytune" in packages and not packages & {"torch", "transformers", "deepspeed", "numpy", "av", "PIL"}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_and_recipes_are_valid(example):
    flags = {"config": example, "save_path": "run"}
    for values in read_stages(flags) or [flags]:
        options = resolve_options(unstarted(values))
        settings = configure(read_ds_config(options.ds_config_path), options, 10**6, Hardware(8, "bf16", True), None)
        assert options.llm and settings.total_steps > 0


def test_the_template_has_every_option_at_its_default(tmp_path, capsys):
    template = command(capsys, "config").out
    bare = tmp_path / "bare.yaml"
    bare.write_text(re.sub(r"(?m)^#(?! )", "", template))
    assert read_config(bare).keys() == TrainOptions.model_fields.keys() - {"local_rank"} | {"stages"}
    assert resolve_options({"config": bare}).model_dump() == TrainOptions().model_dump()
    unedited = tmp_path / "unedited.yaml"
    unedited.write_text(template)
    assert resolve_options({"config": unedited}) == TrainOptions()
    edited = tmp_path / "edited.yaml"
    edited.write_text(template.replace("#lr: null", "lr: 1e-4"))
    assert resolve_options({"config": edited}) == TrainOptions(lr=1e-4)


def options_by_heading(text, heading, entry):
    """Maps each heading in the text to the names of the train options below it."""
    _, *parts = re.split(heading, text, flags=re.MULTILINE)
    sections = {}
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        names = dict.fromkeys(re.findall(entry, body, re.MULTILINE))
        sections[title] = [name for name in names if name in TrainOptions.model_fields]
    return {title: names for title, names in sections.items() if names}


@pytest.mark.parametrize("name", ["train", "check", "plan"])
def test_help_lists_each_option_in_one_group_and_the_template_agrees(name):
    in_help = options_by_heading(printed(name, "--help"), r"^(\w[\w ,]*):$", r"^  --(\w+)")
    assert list(in_help) == list(Group)
    assert sorted(option for options in in_help.values() for option in options) == sorted(TrainOptions.model_fields)
    in_help[Group.MEMORY].remove("local_rank")
    in_template = options_by_heading(printed("config"), r"^# =+ (.*?) =+$", r"^#(\w+):")
    assert list(in_template.items()) == list(in_help.items())


def test_train_help_opens_with_an_example_and_the_main_options():
    opening, main_options = printed("train", "--help").partition("\nmodel:\n")[0].split("\nmain options:\n")
    expected = "help config llm encoders stage data val_data epochs batch_size lr init_from resume save_path"
    assert list(dict.fromkeys(re.findall(r"^  (?:-h, )?--(\w+)", main_options, re.MULTILINE))) == expected.split()
    example = shlex.split(re.search(r"example:\n(.*?)\n\n", opening, re.DOTALL)[1].replace("\\\n", ""))
    parser = Parser("anytune train", "")
    parser.add_options(TrainOptions)
    options = resolve_options(parser.values(example[2:]))
    assert example[:2] == ["anytune", "train"] and options.llm and options.data and options.save_path


@pytest.mark.parametrize("name", ["train", "predict", "eval", "report", "serve", "census", "export"])
def test_each_command_that_loads_a_model_takes_kernels(name):
    assert "--kernels [true|false]" in printed(name, "--help")
    assert TrainOptions().kernels and "kernels" not in Recipe.model_fields  # so a checkpoint does not fix it


@pytest.mark.parametrize("extra", ["datasets", "diffusers", "heic", "parquet", "qlora", "s3", "wandb"])
def test_a_missing_extra_names_its_packages(extra):
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    words = shlex.split(str(missing_extra("this", extra)).partition("run: ")[2])
    assert words[:2] == ["pip", "install"]
    assert set(map(Requirement, words[2:])) == set(map(Requirement, setup["options.extras_require"][extra].split()))


def test_a_missing_extra_in_a_clone_that_was_not_installed(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert str(missing_extra("this", "s3")).endswith('run: pip install ".[s3]" in the clone of anytune')


def test_arguments_have_their_types_inferred_unless_quoted(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "optimizer_args: {eps: 1e-8, betas: [.9, 0.95], fused: no}\nhooks: [a.py:A, {class: b:B, n: 010, name: '7'}]"
    )
    parser = Parser("train", "")
    parser.add_options(TrainOptions)
    flags = ["--optimizer_args.eps", "1e-7", "--best_metric", "-loss", "--component_lr.projector.image=1e-3"]
    flags += ["--scheduler_args", '{"gamma": 0.5, "mode": "3"}', "--scheduler_args.milestones", "[1, 2]"]
    options = resolve_options({"config": tmp_path / "a.yaml", **parser.values(flags)})
    assert options.optimizer_args == {"eps": 1e-7, "betas": [0.9, 0.95], "fused": False}
    assert options.scheduler_args == {"gamma": 0.5, "mode": "3", "milestones": [1, 2]}
    assert options.hooks == [{"class": "a.py:A"}, {"class": "b:B", "n": 10, "name": "7"}]
    assert (options.best_metric, options.component_lr) == ("-loss", {"projector.image": 1e-3})
    assert resolve_options(options) == options
