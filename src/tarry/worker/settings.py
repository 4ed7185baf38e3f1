"""A worker's settings."""

from dataclasses import dataclass

from tarry.errors import UsageError


@dataclass(frozen=True)
class Settings:
    max_resident: int = 1000
    max_steps: int = 1000
    lease: float = 10.0
    grace: float = 5.0
    stall_limit: float = 7 * 86400.0
    build: str = ""
    max_threads: int = 32
    prune_after: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_resident", 0), ("max_steps", 1), ("max_threads", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
        if self.lease <= 0:
            raise UsageError("The lease must be longer than zero.")
