"""The lines in which work waits, and the order within one. Both are the stored format.

A place is text of fixed widths that sorts by priority, then group, then root run, then time. So the
first place of the next group, or of the next root run, is one hop through an index.
"""

import enum
import re
from collections.abc import Iterable
from hashlib import blake2b
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from tarry.errors import UsageError
from tarry.model.ids import short_hash

DEFAULT_QUEUE = "default"
# Where each part of a place ends, and a character that sorts after all of theirs.
PRIORITY_END, GROUP_END, ROOT_END, PAST = 8, 20, 38, "~"
_HIGHEST_PRIORITY = 2**31 - 1
_QUEUE_NAME = re.compile(r"\w[\w.:-]{0,63}")


class Standing(Struct, frozen=True, array_like=True, gc=False):
    """Whose turn a run's work is. Its steps and children have the same."""

    priority: int
    group: str
    root: str

    @classmethod
    def of_root(cls, run_id: str, workflow: str, created_at: int) -> "Standing":
        return cls(0, workflow, f"{created_at:014x}{run_id[-4:]}")

    def place(self, now: int, run_id: str, op: int = 0, name: str = "") -> str:
        turn = f"{priority_part(self.priority)}{short_hash(self.group)}{self.root}"
        return f"{turn}{now:014x}{op:05x} {run_id} {name}"


def priority_part(priority: int) -> str:
    return f"{_HIGHEST_PRIORITY - priority:08x}"


def key_in(place: str) -> tuple[str, str]:
    """The run's id, and the name of its work."""
    _, run_id, name = place.split(" ")
    return run_id, name


def check_priority(priority: int) -> int:
    if not isinstance(priority, int) or isinstance(priority, bool):
        raise UsageError(f"priority must be a whole number, not {priority!r:.80}.")
    if abs(priority) > _HIGHEST_PRIORITY:
        raise UsageError(f"priority must be within ±{_HIGHEST_PRIORITY:,}, not {priority:,}.")
    return int(priority)


def check_queue(queue: str) -> str:
    if not isinstance(queue, str) or not _QUEUE_NAME.fullmatch(queue):
        raise UsageError(
            f"{queue!r:.80} is no queue name. Use up to 64 letters, digits and any of _ . : -"
        )
    return str.__str__(queue)


class Slot(enum.StrEnum):
    """What an attempt takes up on its worker."""

    LOOP = "loop"
    THREAD = "thread"
    PROCESS = "process"


class Route(NamedTuple):
    """The line of the steps that wait only for a slot, on any worker that serves it."""

    queue: str  # or BOUND, or RUNS
    slot: str
    is_suspect: bool
    target: str  # a workflow in the default queue, a step in another, or a worker

    @property
    def line(self) -> str:
        return f"{self.queue} {self.slot} {int(self.is_suspect)} {self.target}"

    @property
    def shown_queue(self) -> str:
        return DEFAULT_QUEUE if self.queue in (BOUND, RUNS) else self.queue

    @classmethod
    def of(cls, line: str) -> "Route":
        queue, slot, is_suspect, target = line.split(" ", 3)
        return cls(queue, slot, is_suspect == "1", target)


def routes(queue: str, targets: Iterable[str]) -> list[Route]:
    return [Route(queue, *each) for each in product(Slot, (False, True), targets)]


BOUND = "@"  # in place of a queue, for a step that only the worker with its body can run
RUNS = "*"  # the same, for a run that waits to begin
LIMIT_MARK = "#"  # it sorts before every route


def limit_line(name: str, per: str | None) -> str:
    """Names one value's use of a limit."""
    if per is None:
        return f"{LIMIT_MARK}{name}"
    return f"{LIMIT_MARK}//{_digest(name, per)}"


def waiting_line(of_limit: str, share: str) -> str:
    return f"{LIMIT_MARK}{_digest(of_limit, share)}"


def _digest(*texts: str) -> str:
    return blake2b("\0".join(texts).encode(), digest_size=12).hexdigest()
