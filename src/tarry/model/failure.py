"""An exception as data. The order of its fields is the stored format."""

from msgspec import Struct


class Failure(Struct, array_like=True):
    module: str
    name: str
    message: str
    traceback: str
    args: bytes | None = None
    attributes: dict[str, bytes] = {}
    cause: "Failure | None" = None
    members: "list[Failure]" = []

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]
