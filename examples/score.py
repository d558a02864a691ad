"""Print the share of rows that a checkpoint answers exactly right by free generation.

python examples/score.py CKPT ROWS.jsonl
"""

import argparse
import json
from pathlib import Path

from anytune import DeepSpeedAgent

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def score(checkpoint: Path, data: Path) -> None:
    prompts, answers, files = [], [], []
    for row in map(json.loads, data.read_text().splitlines()):
        media = {key: [data.parent / name for name in row[key]] for key in ("images", "audios", "videos") if key in row}
        prompts.append({"messages": row["messages"][:-1], **media})
        answers.append(row["messages"][-1]["content"])
        files.append(" ".join(path.name for paths in media.values() for path in paths))

    replies = DeepSpeedAgent.from_checkpoint(checkpoint).predict(prompts, max_new_tokens=16)
    for index in range(0, len(replies), max(1, len(replies) // 8)):
        print(f"{files[index]}: predicted {replies[index].text!r}, expected {answers[index]!r}")
    right = sum(reply.text == answer for reply, answer in zip(replies, answers, strict=True))
    print(f"held-out accuracy: {right / len(answers):.1%} ({right} of {len(answers)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path)
    score(**vars(parser.parse_args()))
