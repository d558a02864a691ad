"""Go on from a photo model that was stopped after 10 steps, with DPO on its own mistakes and with GRPO.

    python examples/public_data/photo_objectives.py GroceryStoreDataset [FLAGS OF anytune train]

Each is scored on every second test photo, beside as much time spent on more supervised steps. The flags go to
DPO and GRPO.
"""

from pathlib import Path

from commands import LLM, anytune, parse_arguments, read_lines, seconds_per_step, write_lines
from photos import ENCODER

EARLY, DPO, GRPO = "runs/photos_early", "runs/photos_dpo", "runs/photos_grpo"
REPLIES, MISTAKES = f"{EARLY}/replies.jsonl", Path(EARLY, "mistakes.jsonl")
TEST = Path("runs/photos_test.jsonl")
LENGTH = ["--max_new_tokens", 24]  # holds the longest name


def write_mistakes() -> None:
    pairs = []
    for row in read_lines(REPLIES):
        if row["prediction"].strip() and not row["exact_match"]:
            answers = {"chosen": row["reference"], "rejected": row["prediction"]}
            pairs.append({"prompt": row["prompt"], "images": [str(Path(row["media"][0]).resolve())], **answers})
    write_lines(MISTAKES, pairs)


def main() -> None:
    clone, flags = parse_arguments(__doc__, inside="dataset/train")
    train, scoring = clone / "dataset/train", [*LENGTH, "--grounding", "false"]
    model = ["--llm", LLM, "--encoders.image", ENCODER]
    anytune("train", *model, "--data", train, "--max_steps", 10, "--save_path", EARLY, "--resume", "auto")

    anytune("eval", EARLY, "--data", train, *scoring, "--output", REPLIES)
    write_mistakes()
    more = ["train", "--init_from", EARLY]
    rewards = ["--rewards", "exact_match", *LENGTH, "--max_steps", 15, "--lr", 1e-4]
    seconds = {
        DPO: anytune(*more, "--objective", "dpo", "--data", MISTAKES, "--save_path", DPO, *flags),
        GRPO: anytune(*more, "--objective", "grpo", *rewards, "--data", train, "--save_path", GRPO, *flags),
    }
    supervised = [*more, "--data", train]
    runs, step_seconds = [EARLY], seconds_per_step(supervised)
    for run, spent in seconds.items():
        anytune(*supervised, "--max_steps", round(spent / step_seconds), "--save_path", f"{run}_supervised")
        runs += [run, f"{run}_supervised"]
    photos = sorted((clone / "dataset/test").resolve().rglob("*.jpg"))[1::2]
    write_lines(TEST, ({"image": str(photo), "label": photo.parent.name} for photo in photos))
    anytune("eval", *runs, "--data", TEST, *scoring, "--output", f"{EARLY}/predictions.jsonl")


if __name__ == "__main__":
    main()
