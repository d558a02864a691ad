"""Teach the model of photos.py to answer a shop photo with the product's name and its catalogue picture, and score it.

    python examples/public_data/photos.py GroceryStoreDataset
    python examples/public_data/catalogue.py GroceryStoreDataset [FLAGS OF anytune train]

Only stage 2 trains, so the names stay as they are. The picture is retrieved from the data set's 81 iconic images.
"""

import csv
from pathlib import Path
from typing import Any

from commands import anytune, parse_arguments, write_lines
from photos import RUN as PHOTOS

RUN, DATA, LIBRARY = "runs/catalogue", Path("runs/catalogue_data"), Path("runs/catalogue_library.jsonl")


def photo_row(photo: Path) -> dict[str, Any]:
    name = photo.parent.name
    turns = [{"role": "user", "content": "<image> Describe this."}, {"role": "assistant", "content": f"{name}<image>"}]
    return {"messages": turns, "images": [str(photo), {"caption": name}]}


def write_rows(dataset: Path) -> None:
    with (dataset / "classes.csv").open(encoding="utf-8") as table:
        pictures = [dataset / row["Iconic Image Path (str)"].lstrip("/") for row in csv.DictReader(table)]
    write_lines(LIBRARY, ({"image": str(picture), "caption": picture.parent.name} for picture in pictures))
    for split in ("train", "val", "test"):
        write_lines(DATA / f"{split}.jsonl", map(photo_row, sorted((dataset / split).rglob("*.jpg"))))


def main() -> None:
    clone, flags = parse_arguments(__doc__, inside="dataset/train")
    write_rows(clone.resolve() / "dataset")
    model = ["--init_from", PHOTOS, "--decoders.image", LIBRARY, "--stage", 2]
    anytune("train", *model, "--data", DATA, "--epochs", "auto", "--save_path", RUN, "--resume", "auto", *flags)
    anytune("eval", RUN, "--data", DATA, "--output", f"{RUN}/predictions.jsonl")


if __name__ == "__main__":
    main()
