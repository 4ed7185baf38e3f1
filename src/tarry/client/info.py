"""What is known of a run without its log."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tarry.codec import failures
from tarry.codec.custom import register_serializable
from tarry.errors import ErrorCode
from tarry.model.clock import to_datetime
from tarry.model.events import RunStatus
from tarry.model.failure import Failure
from tarry.store.rows import RunRow


@dataclass(frozen=True)
class RunFacts:
    run_id: str
    workflow: str
    status: RunStatus
    attributes: dict[str, str]
    key: str | None
    parent_run_id: str | None
    created_at: datetime
    ended_at: datetime | None
    error_code: ErrorCode | None = None
    first_build: str | None = None  # that began it
    last_build: str | None = None  # that last advanced it


def facts_of(run: RunRow) -> tuple[Any, ...]:
    extras = run.extras()
    return (
        run.id,
        run.workflow,
        run.status,
        extras.attributes,
        extras.key[0] if extras.key else None,
        run.parent,
        to_datetime(run.created_at),
        None if run.ended_at is None else to_datetime(run.ended_at),
        extras.stall.code if extras.stall and run.status == "stalled" else run.error_code,
        run.first_build,
        run.last_build,
    )


@dataclass(frozen=True)
class RunInfo(RunFacts):
    error: BaseException | None = field(default=None, compare=False)  # that failed or stalled it

    @classmethod
    def of(cls, run: RunRow, failure: Failure | None) -> "RunInfo":
        return cls(*facts_of(run), *([] if failure is None else [failures.restore(failure)]))


# So that it reaches an `on_failure` workflow and its steps whole, whatever their annotations.
register_serializable(
    RunInfo,
    class_id="tarry.RunInfo",
    serialize=lambda info: dict(vars(info)),
    deserialize=lambda fields: RunInfo(**fields),
)
