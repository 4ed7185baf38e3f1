"""What a backend provides to carry notices between processes."""

from collections.abc import Callable, Container, Mapping
from typing import Protocol

from tarry.store.waking.notices import Notice, Topic


class Doorbell(Protocol):
    poll_seconds: float  # how often to look anyway, in case a notice was lost
    presence: int  # what other processes must know, to look for this one

    @property
    def tunings(self) -> int:
        """How often it has begun to hear more."""

    async def open(self, own_id: str, on_notice: Callable[[Notice], None]) -> None: ...

    def hear(self, topic: Topic, since: int) -> None:
        """Asks for such notices. It makes one up if any may have been missed since `tunings`."""

    def stop_hearing(self, topic: Topic) -> None: ...

    def send(self, notices: list[Notice]) -> None:
        """To the other processes that ask for them, and maybe more. It never blocks or raises."""

    async def absent(self, others: Mapping[str, int]) -> Container[str]:
        """Those, given by id with their presence, that are not to be seen. Workers ask often."""

    def is_gone(self, other_id: str) -> bool:
        """Whether that process is known to be dead, ahead of its lease."""

    async def close(self) -> None: ...
