"""Scores a checkpoint by free generation, and saves every request with its outputs."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from conversations import CHAT, MAKING, READING, Request, requests, write_lines
from diffusers import DiffusionPipeline
from digit_media import Item, caption, label
from PIL import Image
from sklearn.svm import SVC
from tqdm import trange
from wordings import WORDS

from anytune import DeepSpeedAgent

STEPS, GUIDANCE = 15, 3.0
ALONE = "decoder_alone"
_IN_CHAT = "no_media_in_plain_chat"
_AT_ONCE = 16
Record = dict[str, Any]


def score(run: Path, painter: Path, items: Sequence[Item], split: str, out: Path) -> list[Record]:
    (out / "outputs").mkdir(parents=True, exist_ok=True)
    read = _digit_reader(items)
    records = [*_answers(run, items, list(requests(items, split)), read, out), *_alone(painter, read, out)]
    write_lines(out / "items.jsonl", records)

    results: dict[str, list[bool]] = defaultdict(list)
    for record in records:
        task, made = record["task"], [output["modality"] for output in record["outputs"]]
        results[_IN_CHAT if task == CHAT else task].append(record["right"])
        if task in MAKING:
            results["media_when_asked"].append(task.partition("->")[2] in made)
        elif task != ALONE:
            results["no_media_when_not_asked"].append(not made)
    keys = (*READING, *MAKING, "media_when_asked", "no_media_when_not_asked", _IN_CHAT, ALONE)
    (out / "scores.json").write_text(json.dumps({key: float(np.mean(results[key])) for key in keys}, indent=1) + "\n")
    for key in keys:
        print(f"{key:<24} {np.mean(results[key]):.3f}  ({sum(results[key])} of {len(results[key])})")
    return records


def _digit_reader(items: Sequence[Item]) -> Callable[[Path], str]:
    """A support vector machine on raw pixels, which shares nothing with the model or the decoder."""

    def pixels(path: Path) -> Any:
        with Image.open(path) as image:
            return np.asarray(image.convert("L")).flatten() / 255

    known = [item for item in items if item.modality == "image" and item.split == "train"]
    classifier = SVC().fit([pixels(item.path) for item in known], [item.digit for item in known])
    return lambda path: WORDS[classifier.predict([pixels(path)])[0]]


def _answers(
    run: Path, items: Sequence[Item], asked: list[Request], read: Callable[[Path], str], out: Path
) -> Iterator[Record]:
    agent, labels = DeepSpeedAgent.from_checkpoint(run), {item.path: item.label for item in items}
    for start in trange(0, len(asked), _AT_ONCE, desc="answering", mininterval=5):
        group = asked[start : start + _AT_ONCE]
        torch.manual_seed(start)  # predict's own seed would give every image of the batch the same noise
        replies = agent.predict([one.prompt for one in group], max_new_tokens=16, steps=STEPS, guidance=GUIDANCE)
        for number, (request, reply) in enumerate(zip(group, replies, strict=True), start):
            outputs = []
            for index, media in enumerate(reply.media):
                file = media.save(out / "outputs" / f"{number}-{index}")
                source, shows = (str(media.source), labels[media.source]) if media.source else (None, read(file))
                outputs.append(_output(media.modality, file, shows) | {"source": source})
            expected = None if request.task == CHAT else label(request.digit, request.direction)
            if request.wanted != "text":
                right = [(one["modality"], one["shows"]) for one in outputs] == [(request.wanted, expected)]
            else:
                right = not outputs and expected in (None, reply.text.strip())
            given = str(request.given.path) if request.given else None
            fields = {"task": request.task, "request": request.text, "input": given, "expected": expected}
            yield fields | {"reply": reply.text, "outputs": outputs, "right": right}


def _alone(painter: Path, read: Callable[[Path], str], out: Path) -> Iterator[Record]:
    captions = [caption("image", number % 10) for number in range(100)]
    settings = {"num_inference_steps": STEPS, "guidance_scale": GUIDANCE, "generator": torch.manual_seed(0)}
    for number, image in enumerate(DiffusionPipeline.from_pretrained(painter)(captions, **settings).images):
        image.save(file := out / "outputs" / f"alone-{number}.png")
        expected, output = WORDS[number % 10], _output("image", file, read(file))
        fields = {"task": ALONE, "request": captions[number], "input": None, "expected": expected, "reply": None}
        yield fields | {"outputs": [output], "right": output["shows"] == expected}


def _output(modality: str, file: Path, shows: str) -> Record:
    return {"modality": modality, "file": f"outputs/{file.name}", "shows": shows}
