"""What tells one data set from another. Checkpoints store it, so a change here needs a new format version."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from anytune.data.sample import Sample


def identify(samples: Sequence[Sample]) -> dict[str, Any]:
    """It opens no media, and does not depend on the folders that files are in."""
    text, media = hashlib.sha256(), hashlib.sha256()
    for sample in samples:
        turns = [
            [message.role, *(part if isinstance(part, str) else [part.modality] for part in message.parts)]
            for message in sample.messages
        ]
        text.update(json.dumps([turns, sample.tools], sort_keys=True).encode())
        for item in sample.outputs:
            text.update(json.dumps(item.caption).encode())
            media.update(
                json.dumps([*(path and path.name for path in (item.path, item.embedding)), item.size]).encode()
            )
        media.update(json.dumps([[item.path.name, item.size] for item in sample.media]).encode())
    return {"rows": len(samples), "text": text.hexdigest(), "media": media.hexdigest()}
