"""A stretch of a run's log as lanes: one for each step, timer, hook and call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tarry.model import events
from tarry.model.failure import Failure
from tarry.operating.history import Past

Tone = Literal["running", "completed", "failed", "cancelled", "backoff", "sleep", "hook", "plain"]
Kind = Literal["step", "timer", "hook", "run", "call"]


@dataclass
class Bar:
    tone: Tone
    title: str
    start: int
    end: int | None = None  # None while the log has no end for it
    due: int | None = None


@dataclass
class Mark:
    tone: Tone
    title: str
    time: int


@dataclass
class Lane:
    kind: Kind
    label: str
    seq: int  # of its latest event
    log: int = 0  # that has that event
    is_undone: bool = False  # a retry or a rewind has taken all of it back
    bars: list[Bar] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    began_earlier: bool = False  # than this stretch of the log

    def begin(self, tone: Tone, title: str, time: int, due: int | None = None) -> None:
        self.bars.append(Bar(tone, title, time, due=due))

    def finish(self, time: int, tone: Tone | None = None, outcome: str = "") -> None:
        if self.bars and (bar := self.bars[-1]).end is None:
            bar.end, bar.tone = max(time, bar.start), tone or bar.tone
            bar.title += outcome and f": {outcome}"


def lanes(history: Iterable[Past], began: int, cut_off: Mapping[int | None, int]) -> list[Lane]:
    """`began` stands in for the start of whatever began before these events.

    `cut_off` has the steps whose worker has gone, by operation, and when it went.
    """
    every: list[Lane] = []
    found: dict[int | str, Lane] = {}  # those that later events may be about

    def lane(key: int | str, kind: Kind, label: str, under_way: Tone | None = None) -> Lane:
        if key not in found:
            found[key] = Lane(kind, label, 0, 0, is_undone, began_earlier=under_way is not None)
            every.append(found[key])
            if under_way is not None:
                found[key].begin(under_way, "began earlier", began)
        found[key].seq, found[key].log = event.seq, log
        return found[key]

    for log, event, is_undone in history:
        time = event.time
        match event:
            case events.HookDisposed() | events.WaitCancelled() if is_undone and not _is_undone(
                found.get(getattr(event, "hook_id", None) or getattr(event, "op", ""))
            ):
                pass  # it is live again
            case events.StepQueued():
                step = lane(event.op, "step", event.name)
                step.finish(time)
                step.begin("backoff", f"queued for {event.limit or event.queue}", time)
            case events.StepStarted():
                step = lane(event.op, "step", event.name)
                if step.bars and step.bars[-1].tone == "running":
                    step.finish(time, "cancelled", "cut off")
                step.finish(time)
                step.begin("running", f"attempt {event.attempt}", time)
            case events.StepRetrying():
                step = lane(event.op, "step", event.name, "running")
                step.finish(time, "failed" if event.failure else "cancelled", _why(event.failure))
                if not step.marks:  # else it was given up
                    step.begin("backoff", "waiting to retry", time)
            case events.StepCompleted():
                lane(event.op, "step", event.name, "running").finish(time, "completed", "completed")
            case events.StepFailed():
                step = lane(event.op, "step", event.name, "running")
                step.finish(time, "failed", _why(event.failure))
            case events.StepAbandoned():
                step = lane(event.op, "step", event.name)
                step.marks.append(Mark("cancelled", "given up", time))
                if step.bars and step.bars[-1].tone == "backoff":
                    step.finish(time, outcome="given up")
            case events.WaitCancelled():
                lane(event.op, "timer", "sleep or timeout", "sleep").finish(
                    time, outcome="cancelled"
                )
            case events.WaitCreated():
                lane(event.op, "timer", "sleep or timeout").begin(
                    "sleep", "timer", time, event.deadline
                )
            case events.WaitCompleted():
                lane(event.op, "timer", "sleep or timeout", "sleep").finish(time, outcome="fired")
            case events.HookCreated() | events.HookCarried():
                lane(event.hook_id, "hook", event.token).begin("hook", "live", time)
            case events.HookConflict():
                mark = Mark("failed", f"taken by run {event.conflicting_run_id}", time)
                lane(event.hook_id, "hook", event.token).marks.append(mark)
            case events.HookReceived():
                mark = Mark("hook", "payload received", time)
                if event.skipped:
                    mark = Mark("failed", "payload skipped", time)
                if event.hook_id:
                    lane(event.hook_id, "hook", event.token, "hook").marks.append(mark)
                else:
                    lane(f"for {event.token}", "hook", event.token).marks.append(mark)
            case events.HookReplied():
                mark = Mark("completed", "replied", time)
                lane(event.hook_id, "hook", event.token, "hook").marks.append(mark)
            case events.HookReturned() if event.hook_id:
                mark = Mark("backoff", f"{len(event.resume_ids):,} went back to the token", time)
                lane(event.hook_id, "hook", event.token, "hook").marks.append(mark)
            case events.HookDisposed():
                lane(event.hook_id, "hook", event.token, "hook").finish(time, outcome="disposed")
            case events.CallMade(name="run_awaited", failure=None):
                lane(event.op, "run", "awaiting a result").begin("sleep", "awaited", time)
            case events.CallMade():
                mark = Mark("failed" if event.failure else "plain", event.name, time)
                lane(event.op, "call", event.name).marks.append(mark)
            case events.AwaitedRunEnded():
                awaited = lane(event.op, "run", "", "sleep")
                awaited.label = event.run_id
                awaited.finish(time, outcome=event.ending.type)
            case events.CancelRequested() | events.RunRetried() | events.RunRewound():
                if not isinstance(event, events.CancelRequested):
                    _revive(found, event)
                mark = Mark("backoff", event.type, time)
                lane(f"#{log} {event.seq}", "run", event.type).marks.append(mark)
            case events.RunEnded():
                for each in found.values():
                    if each.is_undone or each.kind == "step" or not is_undone:
                        _end_with_the_run(each, time)
    for op, time in cut_off.items():
        if op is not None and op in found:
            found[op].finish(time, "cancelled", "cut off, as its worker has gone")
    return every


def _is_undone(lane: Lane | None) -> bool:
    return lane is not None and lane.is_undone


def _revive(found: dict[int | str, Lane], mark: events.RunRetried | events.RunRewound) -> None:
    """What was undone keeps its lane, and its operation's number is free again."""
    is_retry = isinstance(mark, events.RunRetried)
    for key, lane in [*found.items()]:
        if isinstance(key, int) and is_retry and key < getattr(mark, "first_op", 0):
            lane.is_undone = False
            if key in getattr(mark, "steps", ()) and lane.bars:  # its earlier log may be pruned
                lane.finish(lane.bars[-1].start, "failed", "failed")
        elif lane.is_undone:
            _end_with_the_run(found.pop(key), mark.time)


def _why(failure: Failure | None) -> str:
    return "its worker stopped" if failure is None else failure.short_name


def _end_with_the_run(lane: Lane, time: int) -> None:
    for bar in lane.bars[-1:]:
        tone: Tone | None = "cancelled" if bar.tone == "running" else None
        outcome = "did not fire" if lane.kind == "timer" else "the run ended"
        lane.finish(min(time, bar.due or time), tone, outcome)
