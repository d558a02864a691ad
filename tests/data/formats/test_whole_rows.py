"""Everything that a row says is read, or the row is bad: time ranges, arrays, and columns that matter."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from anytune import AnytuneError, load_audio, load_image, load_video
from anytune.data.formats.canonical import to_row
from anytune.data.formats.reader import parse_prompt
from anytune.data.media.files import Clip, Local
from anytune.data.sample import Message
from tests.support.files import chat, write_rows, write_video, write_wav
from tests.support.reading import index, problems, read

RAMP = np.linspace(-0.9, 0.9, 4 * 16000)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 8, 6, 3), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    for name in ("a.png", "b.png", "a.wav", "b.wav", "a.mp4", "a.txt", "a.npy"):
        (tmp_path / name).write_text(name)
    return tmp_path


def rows_with_range(modality, path, bounds):
    yield {modality: path, "text": "A", **bounds}
    yield {modality: path, "question": "Q", "answer": "A", **bounds}
    yield {modality: {"path": path, **bounds}, "caption": "A"}
    yield chat(f"<{modality}>", "A") | {modality: path, **bounds}
    yield chat(f"<{modality}>", "A") | {f"{modality}s": [{"path": path, **bounds}]}
    yield chat([{"type": modality, modality: path, **bounds}], "A")
    yield chat([{"type": modality, **bounds}], "A") | {modality: path}
    yield chat([{"type": f"{modality}_url", f"{modality}_url": {"url": path, **bounds}}], "A")


@pytest.mark.parametrize(("modality", "name"), [("audio", "a.wav"), ("video", "a.mp4")])
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"start": 2, "end": 3.5}, (2, 3.5)),
        ({"offset": "2", "duration": "1,5"}, (2, 3.5)),
        ({"X_start": 2, "X_end": 3.5}, (2, 3.5)),
        ({"start_time": "01:02.5", "end_time": "1:00:00,250"}, (62.5, 3600.25)),
        ({"start_ms": 250, "end_ms": 1000, "X_duration": 99}, (0.25, 1)),
        ({"offset": 0, "duration": 1}, (0, 1)),
        ({"end": 1}, (0, 1)),
        ({"startTime": 1, "endTime": 2}, (1, 2)),
        ({"Start": 1, "End": 2, "length": 40}, (1, 2)),
        ({"start": 1, "end": None}, (1, None)),
        ({"duration": 1}, None),
        ({"offset": 0}, None),
    ],
)
def test_a_time_range_wherever_it_is_written(folder, modality, name, bounds, expected):
    bounds = {key.replace("X", modality): value for key, value in bounds.items()}
    samples = read(write_rows(folder / "a.jsonl", rows_with_range(modality, name, bounds)))
    file = Local(str(folder / name))
    assert {sample.media[0].source for sample in samples} == {Clip(file, *expected) if expected else file}
    assert read(json.loads(json.dumps([to_row(sample) for sample in samples]))) == samples


def test_only_the_range_is_decoded(folder):
    write_wav(folder / "a.wav", RAMP)
    write_video(folder / "a.mkv", range(0, 200, 5))
    rows = [{name: f"a.{suffix}", "start": 2, "end": 3, "text": "A"} for name, suffix in (("wav", "wav"), ("v", "mkv"))]
    heard, seen = read(write_rows(folder / "a.jsonl", rows))
    np.testing.assert_allclose(load_audio(heard.media[0].source, 16000), RAMP[32000:48000], atol=1e-4)
    assert load_video(seen.media[0].source, 10)[:, 0, 0, 0].tolist() == list(range(100, 150, 5))


def test_a_range_is_part_of_the_fingerprint_and_of_an_answer(folder):
    rows = [{"audio": folder / "a.wav", "start": start, "text": "A"} for start in (1, 2)]
    assert index(rows[:1]).identity != index(rows[1:]).identity
    (sample,) = read(rows[:1], pair_direction="to_media")
    assert sample.outputs[0].file == Clip(Local(str(folder / "a.wav")), 1, None)
    assert read([to_row(sample)]) == [sample]


ASKED = {"image": "a.png", "question": "Which?", "answer": "A"}
WRITTEN = {"question": "Which?", "answer": "A"}
LOST = [
    *[(WRITTEN | {key: "Once upon a time"}, "belongs in", key) for key in ("text", "document", "table", "contexts")],
    *[(chat("Q?", "A") | {key: "Be terse"}, "belongs in", key) for key in ("context", "instruction")],
    *[(ASKED | {key: ["x", "y"]}, "belongs in", key) for key in ("option", "choice_list", "candidate_answers")],
    *[(ASKED | {key: "x"}, "belongs in", key) for key in ("answer_a", "answerA")],
    (ASKED | {"a0": "x", "a1": "y"}, "belongs in", "a0"),
    (chat("Q", "A") | {"reasoning_content": "T"}, "belongs in the answer's message", "reasoning_content"),
    (ASKED | {"correct": False}, "should not be learnt", "correct"),
    (ASKED | {"label": -1}, "should not be learnt", "label"),
    ({"audio": "a.wav", "text": "A", "channel": 1}, "selects a channel", "channel"),
    ({"image": {"path": "a.png", "bbox": [1, 2, 9, 9]}, "text": "A"}, "selects a part", "bbox"),
    ({"audio": "a.wav", "text": "A", "start": 3, "end": 2}, "before its end", None),
    ({"audio": "a.wav", "text": "A", "start": "1,200"}, "should be in seconds", "start"),
    ({"audio": "a.wav", "text": "A", "start": 8000, "stop": 16000, "duration": 0.5}, "all three in seconds", None),
    ({"video": "a.mp4", "text": "A", "start_frame": 8}, "is not in seconds", "start_frame"),
    ({"video": "a.mp4", "text": "A", "segment": [1, 2]}, "may select a time range", "segment"),
    ({"video": "a.mp4", "text": "A", "timestamp": "[1.  2.5]"}, "may select a time range", "timestamp"),
    ({"audio": "a.wav", "transcript": "one", "target": "eins"}, "could be 'target' or 'transcript'", "transcript"),
    ({"video": ["a.png", "b.png"], "text": "A", "start": 1}, "needs an audio or video file", "start"),
    ({"audio": ["a.wav", "b.wav"], "text": "A", "start": 1}, "several audio files", "start"),
    ({"audio": {"path": "a.wav", "start": 2}, "text": "A", "offset": 1}, "two time ranges", "offset"),
    ({"audio": {"path": "a.wav", "channel": 1}, "text": "A"}, "selects a part", "channel"),
    (chat([{"type": "audio", "audio": "a.wav", "transcript": "one"}], "A"), "would be lost", "transcript"),
    (ASKED | {"start": 1}, "no audio or video file", "start"),
    (ASKED | {"image2": "b.png"}, "--ignore_columns image2", "image2"),
    (ASKED | {"image_2": "http://localhost/b.png"}, "--ignore_columns image_2", "image_2"),
    (ASKED | {"reference": "b.png"}, "list all the files in 'images'", "reference"),
    (ASKED | {"speech": "a.wav"}, "list all the files in 'audios'", "speech"),
    (ASKED | {"A": "red", "B": "blue"}, "'a' belongs in the conversation's text", "a"),
    (ASKED | {"option_1": "red"}, "belongs in the conversation's text", "option_1"),
    (ASKED | {"passage": "Once upon a time"}, "belongs in the conversation's text", "passage"),
    *[(ASKED | {"label": no}, "should not be learnt", "label") for no in (False, 0, 0.0, "False", "0")],
    (chat("Q", "A") | {"kto_tag": False}, "should not be learnt", "kto_tag"),
    (chat("Q", "A", "R") | {"chosen": "B", "rejected": "C"}, "it is a preference pair", "chosen"),
    (chat("Q", "A", "R") | {"response": "B"}, "not among the messages", "response"),
    ({"path": "a.wav", "task": "EN2DE", "target": "A"}, "give --columns.prompt task", "task"),
    ({"audio": "a.wav", "text": "A", "source_lang": "en", "target_lang": "de"}, "says what to do", "target_lang"),
    ({"source": "part.1.ark:17", "target": "A"}, "Kaldi archive", None),
    ({"source": "a.npy", "target": "A"}, "would be learnt as the user's text", None),
    ({"input": "gone.wav", "output": "A"}, "--columns.audio", None),
    ({"instruction": "Transcribe.", "input": "a.wav", "output": "A"}, "--columns.audio", None),
    ({"prompt": "Draw.", "answer": "a.png"}, "would be learnt as the assistant's text", None),
    ({"audio": "a.wav", "transcript": "a.txt"}, "give the text itself", None),
    ({"audio": "a.wav", "text": None}, "is empty", None),
    ({"image": "a.png", "text": ""}, "is empty", None),
    (chat("<audio>", None, audios=["a.wav"]), "empty answer", None),
]


@pytest.mark.parametrize(("row", "cause", "column"), LOST)
def test_a_row_that_would_lose_its_meaning_is_bad(folder, row, cause, column):
    path = write_rows(folder / "a.jsonl", [row])
    assert cause in problems(path)[0]
    if column:
        assert problems(path, ignore_columns=[column]) == []


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"url": "http://localhost/x.png", "original": "IMG_1.jpg", "path": "a.png"},
        ASKED | {"label": 1, "task": "vqa"},
        ASKED | {"question": "Red or blue? A: red, B: blue", "A": "red", "B": "blue"},
        ASKED | {"answer": "a.png"},
        {"audio": "a.wav", "text": "A", "task": "ASR", "source_lang": "en", "target_lang": "en"},
        chat("<audio>", "A", audios=["a.wav"]) | {"stop": ["\n"]},
        chat("Q", "A") | {"chosen": "A", "rejected": "B", "start": "Monday"},
        chat("Open a.png", "notes.txt"),
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "### Task:\nAdd.\n### Input:\n1, 2\n###\n3"},
        WRITTEN | {"document": "doc_12", "correct": 0},
        WRITTEN | {"audio": "a.wav", "text": "what is said", "answer_start": 3, "answer_end": 9, "channel": "BBC"},
        chat("Read:\nthe  text", "A") | {"context": "the text", "instruction": "Read:"},
        ASKED | {"question": "A. x B. y", "options": {"A": "x", "B": "y"}},
        ASKED | {"question": "x or y?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}},
        {"audio": "a.wav", "text": "A", "start": 1, "gender": 0, "from": "en", "to": "de", "text_length": 1},
        {"audio": "a.wav", "text": "A B", "duration": 2, "timestamps": [[0, 1], [1, 2]], "timestamp": 1700000000},
    ],
)
def test_columns_that_only_describe_a_row_are_allowed(folder, row):
    assert problems(write_rows(folder / "a.jsonl", [row])) == []


@pytest.mark.parametrize(
    "bounds",
    [
        *[{"start": 1, key: 2} for key in ("dur", "length", "finish_time")],
        *[{key: 1, key.replace("start", "end"): 2} for key in ("t_start", "start_offset", "startMs", "start (s)")],
        {"onset": 1, "offset": 2},
        {"onset": 1, "duration": 2},
        {"seg_start": 1, "end": 2},
        {"from": 1, "to": 2},
        {"segment": {"start": 1, "end": 2}},
        {"timestamps": [[1, 2]]},
        {"timestamp": ["00:00:01.000", "00:00:02.000"]},
    ],
    ids=str,
)
def test_a_time_range_that_is_not_read_is_bad_wherever_it_is_written(folder, bounds):
    rows = list(rows_with_range("audio", "a.wav", bounds))
    path = write_rows(folder / "a.jsonl", rows)
    assert ["may select a time range" in problem for problem in problems(path)] == [True] * len(rows)
    assert problems(path, ignore_columns=list(bounds)) == []


def test_a_column_of_reasoning_goes_with_the_answer():
    assert read([WRITTEN | {"reasoning_content": "T"}])[0].messages[-1].extras == {"reasoning_content": "T"}


def test_an_empty_transcript_is_an_answer_with_no_parts(folder):
    (folder / "a.csv").write_text("audio,sentence\na.wav,\n")
    for data in (folder / "a.csv", [{"source": folder / "a.wav", "target": " "}]):
        assert read(data)[0].messages[-1] == Message("assistant", ())


def test_a_column_with_no_transcripts_is_not_silence(folder):
    (folder / "a.csv").write_text("audio,sentence\n" + "a.wav,\n" * 3)
    assert ["is empty" in problem for problem in problems(folder / "a.csv")] == [True] * 3


def sources(modality, given):
    sample = parse_prompt(chat(f"<{modality}>") | {f"{modality}s": given}, "the prompt")
    return sample.media[0].source


def test_an_image_in_memory():
    pixels, png = PIXELS[0], io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [Image.fromarray(pixels), png, png.getvalue(), bytearray(png.getvalue()), pixels, pixels / 255]
    for form in [*forms, pixels.astype(int), pixels[None], tensor, (tensor / 255).requires_grad_()]:
        assert np.array_equal(load_image(sources("image", form)), pixels)
    assert np.array_equal(np.asarray(load_image(sources("image", [pixels[..., 0]])))[..., 1], pixels[..., 0])
    in_part = parse_prompt(chat([{"type": "image", "image": pixels}]), "the prompt").media[0].source
    assert np.array_equal(load_image(in_part), pixels)


def test_a_waveform_in_memory():
    stereo = np.stack([RAMP + 0.1, RAMP - 0.1])
    arrays = [RAMP, stereo, stereo.T, torch.from_numpy(RAMP)[None].float(), (RAMP * 2**15).astype(np.int16)]
    for array in arrays:
        for form in ({"array": array, "sampling_rate": 8000}, (array, 8000), [(8000, array)]):
            np.testing.assert_allclose(load_audio(sources("audio", form), 8000), RAMP, atol=1e-4)
    in_part = parse_prompt(chat([{"type": "audio", "audio": RAMP, "sampling_rate": 8000}]), "the prompt")
    assert len(load_audio(in_part.media[0].source, 16000)) == 2 * len(RAMP)


def test_frames_in_memory():
    tensor = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    for form in (PIXELS, [PIXELS], list(PIXELS), [list(PIXELS)], tensor, [*map(Image.fromarray, PIXELS)]):
        assert np.array_equal(load_video(sources("video", form), len(PIXELS)), PIXELS)


@pytest.mark.parametrize(
    ("modality", "given", "cause"),
    [
        ("audio", RAMP, "needs its rate in hertz"),
        ("audio", (RAMP * 1000, 16000), "from -1 to 1"),
        ("audio", (np.zeros((80, 300)), 16000), "should be a waveform"),
        ("image", PIXELS[0] / 128 - 1, "do not normalise"),
        ("image", np.zeros((5, 6, 7)), "1, 3 or 4 channels"),
        ("video", {"array": PIXELS[0]}, "4 dimensions"),
    ],
)
def test_an_array_whose_meaning_is_unknown_is_refused(modality, given, cause):
    with pytest.raises(AnytuneError, match=cause):
        sources(modality, given)
