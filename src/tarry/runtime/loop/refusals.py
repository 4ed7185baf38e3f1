"""The uses of asyncio that cannot be made to replay alike, and what a body is told of them."""

import asyncio
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from tarry.errors import NondeterminismError
from tarry.runtime.loop.futures import Future, Task
from tarry.runtime.sites import caller


def method(does: str) -> Any:
    """A method of the loop that refuses."""

    def refuse(loop: Any, *args: Any, **kwargs: Any) -> NoReturn:
        _close_coroutines(args)
        raise loop.refused(belongs_in_a_step(does))

    return refuse


def belongs_in_a_step(does: str, main: Any = None) -> NondeterminismError:
    return NondeterminismError(
        f"The workflow {does} at {caller(main)}, which would not replay alike. Do that in a step."
    )


def woken_from_outside() -> NondeterminismError:
    return NondeterminismError(
        f"The workflow's body is woken from outside at {caller()}, as by its Event or Queue. "
        "No replay would do that. Have a step return the value, or send it to a hook."
    )


def as_completed(unstarted: Iterable[Any], what: str) -> NoReturn:
    _close_coroutines(unstarted)
    raise NondeterminismError(
        f"asyncio.as_completed at {caller()} cannot keep the order of {what}. "
        "Give it a list of coroutines, or tasks."
    )


def check_waitable(futures: Collection[Any]) -> None:
    if len(futures) > 1 and not all(isinstance(each, Task | Future) for each in futures):
        raise NondeterminismError(
            f"asyncio.wait at {caller()} was given a gather() or a bare Future(), whose place in "
            "its result sets would not replay alike. Await that inside a task, and wait for it."
        )


def spinning() -> NoReturn:
    raise NondeterminismError(
        "The workflow spins without waiting for anything, as a loop around "
        "asyncio.sleep(0) does. Await a step, a hook, an Event or a real sleep."
    )


def _close_coroutines(values: Iterable[Any]) -> None:
    for each in filter(asyncio.iscoroutine, values):
        each.close()
