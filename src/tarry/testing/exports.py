"""Replaying what `tarry export` printed."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tarry.client.checking import check_exported
from tarry.errors import SerializationError, UsageError
from tarry.runtime.definitions import Workflows, by_name

_NOT_SPACE = re.compile(r"\S")


async def replay(workflows: Workflows | list[Workflows], path: str | os.PathLike[str]) -> None:
    """Raises ReplayDivergenceError unless today's code replays every run in the file."""
    known = by_name(workflows)
    for exported in _runs_in(Path(path)):
        if exported["workflow"] not in known:
            raise UsageError(f"{path} has a run of {exported['workflow']!r}, which is not defined.")
        await check_exported(exported, known[exported["workflow"]])


def _runs_in(path: Path) -> Iterator[dict[str, Any]]:
    """One JSON object after another, on lines of their own or spread out by a formatter."""
    problem = f"{path} is not what `tarry export` prints"
    try:
        text, decoder, place = path.read_text("utf-8").strip(), json.JSONDecoder(), 0
        while True:
            exported, place = decoder.raw_decode(text, place)
            if not isinstance(exported, dict) or not isinstance(exported.get("workflow"), str):
                raise SerializationError(f"{problem}: it holds something that is no run.")
            yield exported
            if (following := _NOT_SPACE.search(text, place)) is None:
                return
            place = following.start()
    except ValueError as error:
        raise SerializationError(f"{problem}: {error}") from None
