"""The jobs that every contender is given: seeded data, and settings under the names of anytune's options."""

import json
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

LM, VLM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
# Each is one token of SmolLM2's, so the lengths below are known without a tokenizer.
WORDS = (  # noqa: SIM905
    "the a of and to in is that it for on with as was at by from this be are an or have not they which one you had "
    "but all were when there can more if out up so said what about into than them only other new some could time "
    "these two may then first any now such like our over even most made after also many before must through back "
    "years where much your way well down should because each just those people how too little state good very make "
    "world still own see work long get here between both life being under never day same another know while last"
).split()
_TEMPLATE_TOKENS = 32  # SmolLM2's system prompt, and the marks around a question and an answer
LORA = {"lora_r": 8, "lora_alpha": 16, "lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"], "lr": 2e-4}
Job = dict[str, Any]


def words(rng: np.random.Generator, count: int | np.integer) -> str:
    return " ".join(rng.choice(WORDS, count))


def write_rows(folder: Path, rows: list[tuple[str, str, dict[str, list[str]]]]) -> str:
    with (path := folder / "train.jsonl").open("w") as file:
        for question, answer, media in rows:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns, **media}), file=file)
    return str(path)


def write_clip(path: Path, seconds: float, rng: np.random.Generator) -> str:
    samples = round(16000 * seconds)
    sound = np.sin(np.arange(samples) * rng.uniform(0.05, 0.5)) + rng.normal(0, 0.1, samples)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((8000 * sound).astype(np.int16).tobytes())
    return str(path)


def text(folder: Path) -> Job:
    """64 chats of up to 512 tokens and 14,000 in all, of which 80% are labelled."""
    rng = np.random.default_rng(0)
    questions, shape = rng.integers(4, 21, 64), rng.lognormal(0, 0.8, 64)
    room = 512 - _TEMPLATE_TOKENS - questions
    tries = (np.minimum(np.ceil(scale * shape), room).astype(int) for scale in np.arange(1, 400, 0.1))
    answers = next(one for one in tries if (one + questions + _TEMPLATE_TOKENS).sum() >= 14_000)
    rows = [
        (words(rng, asked), words(rng, said), dict[str, list[str]]())
        for asked, said in zip(questions, answers, strict=True)
    ]
    return {"llm": LM, "data": write_rows(folder, rows), "batch_size": 8, "epochs": 1, **LORA}


def vision(folder: Path) -> Job:
    """20 images of one 512 px tile each, with short captions."""
    rng, rows = np.random.default_rng(0), []
    for number in range(20):
        blocks = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
        blocks.resize((640, 480), Image.Resampling.BICUBIC).save(path := folder / f"{number}.jpg")
        rows.append(("<image>Describe this image.", words(rng, rng.integers(6, 15)), {"images": [str(path)]}))
    job = {"llm": VLM, "processor_args": {"do_image_splitting": False}, "batch_size": 4, "epochs": 3, **LORA}
    return job | {"data": write_rows(folder, rows)}


def preferences(folder: Path) -> Job:
    """DPO on the images of V, each with a chosen and a rejected caption."""
    job, rng = vision(folder), np.random.default_rng(1)
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    for row in rows:
        row |= {"chosen": row["messages"].pop()["content"], "rejected": words(rng, rng.integers(6, 15))}
    Path(job["data"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job | {"objective": "dpo"}


def audio(folder: Path) -> Job:
    """64 clips of one second."""
    rng, rows = np.random.default_rng(0), []
    for number in range(64):
        media = {"audios": [write_clip(folder / f"{number}.wav", 1, rng)]}
        rows.append(("<audio> What is said?", words(rng, rng.integers(1, 5)), media))
    # At 1e-3 each step magnifies rounding so much that after 12, no two orders of summing agree on the loss.
    job = {"llm": LM, "encoders": {"audio": WHISPER}, "stage": 1, "batch_size": 16, "epochs": 3, "lr": 1e-4}
    return job | {"data": write_rows(folder, rows)}


WORKLOADS: dict[str, Callable[[Path], Job]] = {"T": text, "V": vision, "D": preferences, "A": audio}
