"""Why a run is held, neither runnable nor ended. The names of the fields are the stored format."""

import sys

from msgspec import Struct

from tarry.errors import ErrorCode
from tarry.model.failure import Failure

PYTHON = "{}.{}".format(*sys.version_info)


class Build(Struct, frozen=True, gc=False):
    """The code that a worker runs."""

    name: str
    python: str = PYTHON


class Stall(Struct, omit_defaults=True):
    build: Build  # the last that could not go on with the run
    failure: Failure
    code: ErrorCode
    cause: str  # with no value or token in it, as it is logged
    seq: int | None = None  # the event at which the code diverges
    since: int = 0  # the first stall since the run last advanced; the store sets it
    is_in_arguments: bool = False  # the workflow cannot be called with them


class Pause(Struct, omit_defaults=True):
    since: int
    reason: str | None = None
    starts_at: int | None = None  # if the run was pending
    waits_for: list[str] = []  # runs at whose end it is over


def between(last: Build | None, failing: Build, *, has_begun: bool) -> str:
    """Says which builds disagree. `last` advanced the run, and format 1 did not record that."""
    if not has_begun:
        return f"Build {failing.name} cannot begin it."
    if last is None:
        return f"An unrecorded build last advanced it, and build {failing.name} cannot go on."
    if last.python != failing.python:
        return (
            f"Build {last.name} last advanced it, on Python {last.python}. Build {failing.name} "
            f"cannot go on, on Python {failing.python}, where asyncio may order its work otherwise."
        )
    if last.name == failing.name:
        return f"Build {last.name} last advanced it, and now cannot go on."
    return f"Build {last.name} last advanced it, and build {failing.name} cannot go on."


def advice(run_id: str, stall: Stall) -> str:
    cure = "Roll back or mend the code, and the run goes on by itself."
    if stall.is_in_arguments:
        return f"{cure} If it is the arguments that are wrong: tarry terminate {run_id}"
    if stall.seq is None:
        return cure
    return (
        f"{cure} tarry.patched() guards a change. To keep this code, and do again all that came "
        f"from that event on: tarry rewind {run_id} {stall.seq} --force"
    )
