"""Teach the model of speech.py to answer what it hears, by distillation from its own LM reading the transcript.

    python examples/public_data/speech.py speechocean762
    python examples/public_data/answering.py speechocean762 [FLAGS OF anytune train]

Its replies to every tenth test recording are scored against the LM's replies to their transcripts, beside those of the
first model, and of that model after as much time spent on more supervised steps.
"""

from pathlib import Path

from commands import anytune, parse_arguments, seconds_per_step, write_lines
from speech import RUN as SPEECH

RUN, SUPERVISED, TEST = "runs/answering", "runs/answering_supervised", Path("runs/answering_test.jsonl")
# Given a bare sentence, so small an LM mostly apologizes, and a model could agree with that without listening.
QUESTION = "What is this sentence about? {media}"


def write_test_rows(clone: Path) -> None:
    files, texts = (
        dict(line.split(maxsplit=1) for line in (clone / "test" / name).read_text().splitlines())
        for name in ("wav.scp", "text")
    )
    write_lines(TEST, ({"audio": str(clone / files[key]), "text": texts[key]} for key in sorted(files)[::10]))


def main() -> None:
    clone, flags = parse_arguments(__doc__, inside="WAVE")
    write_test_rows(clone.resolve())
    more, length = ["train", "--init_from", SPEECH, "--data", clone], ["--max_new_tokens", 16]
    distill = ["--objective", "distill", "--pair_prompts.distill", QUESTION, *length, "--max_steps", 80]
    seconds = anytune(*more, *distill, "--save_path", RUN, *flags)
    anytune(*more, "--max_steps", round(seconds / seconds_per_step(more)), "--save_path", SUPERVISED)
    anytune("eval", RUN, SPEECH, SUPERVISED, "--data", TEST, *length, "--output", f"{RUN}/predictions.jsonl")


if __name__ == "__main__":
    main()
