"""Step 1 waits for a bounded check and for calibration. All other work on the data is done as training goes."""

import shutil

import pytest
import torch

from anytune import AnytuneError, DeepSpeedAgent, build_model
from anytune.agent.preflight import calibration
from anytune.data import dataset, selection
from anytune.data.sampler import shuffled
from anytune.models import composed
from anytune.models.processing.processor import Processor
from tests.support.files import chat, write_image, write_rows
from tests.support.runs import checkpoints, curve, rows_in, stop_at, weights

ROWS = 24
ORDER = shuffled(ROWS, 0, 0).tolist()


@pytest.fixture
def args(small_args, tmp_path, monkeypatch):
    """A run of 6 steps that calibrates on 4 rows."""
    for module in (calibration, composed):
        monkeypatch.setattr(module, "CALIBRATION_ITEMS", 4)
    rows = [chat("<image>", "one", images=[write_image(tmp_path / f"{n}.png", n)]) for n in range(ROWS)]
    changes = {"data": write_rows(tmp_path / "a.jsonl", rows), "val_data": None, "epochs": 1, "batch_size": 4}
    return small_args | changes | {"seed": 0, "cache_dir": tmp_path / "cache"}


@pytest.fixture
def large(monkeypatch):
    """Only 8 rows with an image are checked."""
    for module in (dataset, selection):
        monkeypatch.setattr(module, "CHECK_BUDGET", 40)
    monkeypatch.setattr(selection, "_LONGEST_ROWS", 1)


@pytest.fixture
def start(args, monkeypatch):
    """Returns an agent, the rows that it has tokenized, and a list that gets an entry for each image encoded."""
    example, tokenized = Processor.example, []

    def counting(self, sample, *loaded):
        tokenized.append(int(sample.origin.rpartition(":")[2]) - 1)
        return example(self, sample, *loaded)

    monkeypatch.setattr(Processor, "example", counting)

    def start(**changes):
        model, encoded = build_model(args | changes), []
        model.encoders["image"].tower.embeddings.register_forward_hook(lambda _, __, out: encoded.extend(out))
        tokenized.clear()
        return DeepSpeedAgent(model, args | changes), sorted(tokenized), encoded

    return start


def test_only_calibration_encodes_before_step_1_and_nothing_is_encoded_twice(start):
    agent, checked, encoded = start(epochs=2)
    assert checked == list(range(ROWS)) and len(encoded) == 4
    agent.fit()
    assert len(encoded) == ROWS
    agent, checked, encoded = start()
    agent.fit()
    assert not checked and not encoded


def test_the_check_covers_what_the_run_reads_and_is_remembered_until_something_changes(start, zoo, tmp_path):
    assert start(max_steps=2)[1] == sorted(ORDER[:8])
    agent, checked, _ = start(save_path=tmp_path / "run")
    assert checked == sorted(ORDER[8:])
    agent.fit([stop_at(4)])
    assert start(save_path=tmp_path / "run", resume="auto", cache_dir=tmp_path / "other")[1] == sorted(ORDER[16:])

    write_image(tmp_path / "5.png", 99)
    assert start()[1] == [5]
    twin = shutil.copytree(zoo["dinov2"], tmp_path / "twin")
    start(encoders={"image": twin})
    settings = twin / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    for change in ({"encoders": {"image": twin}}, {"max_length": 500}, {"llm": zoo["qwen3"]}):
        assert len(start(**change)[1]) == ROWS, change


def test_the_index_finds_a_rare_modality_and_the_longest_row(start, args, large, rows, zoo, tmp_path):
    lines = rows_in(args["data"])
    lines[ORDER[-1]] = next(row for row in rows if row.keys() == {"messages", "audios"})
    write_rows(args["data"], lines)
    with pytest.raises(AnytuneError, match=rf"a\.jsonl:{ORDER[-1] + 1}: .*no encoders\.audio"):
        start()
    agent, checked, _ = start(encoders={"image": zoo["dinov2"], "audio": zoo["whisper"]}, max_steps=1)
    assert checked == sorted([*ORDER[:4], ORDER[-1]]) and not agent._checkpointer.delta.idle
    lines[ORDER[-1]] = chat("one " * 200, "two")
    write_rows(args["data"], lines)
    with pytest.raises(AnytuneError, match=rf"a\.jsonl:{ORDER[-1] + 1}: max_length 90 leaves it no label"):
        start(max_length=90)


def test_a_file_that_proves_bad_late_stops_the_run_until_it_is_mended(start, large, tmp_path, capsys):
    start(save_path=tmp_path / "clean", cache_dir=tmp_path / "other")[0].fit()
    assert "decoded and tokenized 8 of the 24 rows" in capsys.readouterr().err
    file = tmp_path / f"{ORDER[17]}.png"
    content = file.read_bytes()
    file.write_bytes(content[:60])
    agent, _, _ = start(save_path=tmp_path / "run")
    with pytest.raises(AnytuneError, match=rf"a\.jsonl:{ORDER[17] + 1}: cannot read the image"):
        agent.fit()
    assert checkpoints(tmp_path / "run") == ["step-4"]

    file.write_bytes(content)
    agent, _, encoded = start(save_path=tmp_path / "run", resume="auto")
    agent.fit()
    assert "taken to be mended" in capsys.readouterr().err and curve(tmp_path / "run") == curve(tmp_path / "clean")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "clean"), atol=0, rtol=0)
    assert not start(max_steps=4)[2] and len(encoded) == 8  # the failed run has cached what it encoded

    file.rename(tmp_path / "renamed.png")
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace(f"/{file.name}", "/renamed.png"))
    with pytest.raises(AnytuneError, match="names other media files"):
        start(save_path=tmp_path / "run", resume="auto", epochs=2)


def test_in_a_large_set_a_skipped_row_keeps_its_place_however_early_it_is_found(start, large, tmp_path):
    for number in (ORDER[1], ORDER[17]):
        (tmp_path / f"{number}.png").write_bytes(b"no picture")
    agent, _, _ = start(save_path=tmp_path / "run", skip_bad_rows=True)
    batches, train_model = [], agent.train_model
    agent.train_model = lambda batch, *rest: (batches.append(batch.samples), train_model(batch, *rest))
    agent.fit()
    trained = [[int(sample.origin.rpartition(":")[2]) - 1 for sample in batch] for batch in batches]
    assert trained == [[n for n in ORDER[at : at + 4] if n not in (ORDER[1], ORDER[17])] for at in range(0, ROWS, 4)]
    listed = [line["origin"] for line in rows_in(tmp_path / "run" / "log" / "bad_rows.jsonl")]
    assert listed == [f"{tmp_path / 'a.jsonl'}:{ORDER[at] + 1}" for at in (1, 17)]


def test_a_bad_file_late_in_val_data_costs_no_step(start, args, large, tmp_path):
    (tmp_path / "late.png").write_bytes(b"no picture")
    val = write_rows(tmp_path / "val.jsonl", [*rows_in(args["data"]), chat("<image>", "one", images=["late.png"])])
    agent, _, _ = start(val_data=val, val_steps=2, save_path=tmp_path / "run")
    with pytest.raises(AnytuneError, match=r"val\.jsonl:25: cannot read the image"):
        agent.fit()
    assert checkpoints(tmp_path / "run") == ["step-2"]
