"""From events to the chart's lanes and scale."""

import pytest

from tarry.codec.failures import capture
from tarry.model import events
from tarry.model.clock import SECOND
from tarry.operating.history import Past
from tarry.web.ui import rendering, timeline
from tarry.web.ui.axis import Axis

DAY = 86400 * SECOND
FAILURE = capture(OSError("down"))


def lanes(log, began):
    return timeline.lanes([Past(0, event, False) for event in log], began, {})


def bars(lane):
    return [(bar.tone, bar.start, bar.end) for bar in lane.bars]


def test_a_step_has_a_bar_for_each_attempt_and_each_pause():
    (step,) = lanes(
        [
            events.StepStarted(0, 10, 0, "pay", 1, b""),
            events.StepRetrying(1, 20, 0, "pay", FAILURE, 30),
            events.StepStarted(2, 30, 0, "pay", 2, None),
            events.StepStarted(3, 40, 0, "pay", 3, None),
            events.StepCompleted(4, 50, 0, "pay", b""),
        ],
        0,
    )
    assert bars(step) == [
        ("failed", 10, 20),
        ("backoff", 20, 30),
        ("cancelled", 30, 40),
        ("completed", 40, 50),
    ]


def test_each_hook_on_a_token_has_its_lifetime_and_the_runs_end_closes_what_is_open():
    first, second, timer = lanes(
        [
            events.HookCreated(0, 10, "a", "t", 0),
            events.HookReceived(1, 15, "a", "t", "r1", b"", fits=False),
            events.HookReceived(2, 20, "a", "t", "r2", b""),
            events.HookDisposed(3, 25, "a", "t"),
            events.HookCreated(4, 25, "b", "t", 1),
            events.WaitCreated(5, 25, 2, 1000),
            events.RunCompleted(6, 60, 0, b""),
        ],
        0,
    )
    assert [(mark.tone, mark.time) for mark in first.marks] == [("failed", 15), ("hook", 20)]
    assert bars(first) + bars(second) == [("hook", 10, 25), ("hook", 25, 60)]
    assert bars(timer) == [("sleep", 25, 60)] and "did not fire" in timer.bars[0].title


def test_what_began_in_an_earlier_part_of_the_log_starts_at_the_edge():
    (step,) = lanes([events.StepFailed(900, 50, 3, "pay", FAILURE)], 40)
    assert step.began_earlier and bars(step) == [("failed", 40, 50)]


def test_a_long_wait_is_folded_and_a_long_step_is_not():
    step = [events.StepStarted(0, 0, 0, "a", 1, b""), events.StepCompleted(1, SECOND, 0, "a", b"")]
    waiting = Axis(lanes([*step, events.HookCreated(2, SECOND, "h", "t", 1)], 0), 0, DAY)
    assert waiting.folds == [(SECOND, DAY)]
    assert [waiting.percent(time) for time in (-1, SECOND, DAY, 2 * DAY)] == [0, 82, 100, 100]
    working = Axis(lanes([*step, events.StepStarted(2, SECOND, 1, "b", 1, b"")], 0), 0, DAY)
    assert working.folds == [] and working.percent(DAY // 2) == 50


@pytest.mark.parametrize("length", [0, 1, 999, SECOND, 7 * SECOND, DAY, 9999 * DAY])
def test_an_axis_of_any_length_has_a_few_ticks(length):
    axis = Axis([], 5, 5 + length)
    assert 1 <= len(axis.ticks()) <= 6
    assert all(0 <= axis.percent(5 + tick) <= 95 for tick in axis.ticks())


def test_lengths_of_time_read_well():
    lengths = [0, 40, 40_000, 1_250_000, 59 * SECOND, 90 * SECOND, DAY + 7200 * SECOND, 40 * DAY]
    expected = ["0 ms", "<1 ms", "40 ms", "1.2 s", "59 s", "1 min 30 s", "1 d 2 h", "40 d"]
    assert list(map(rendering.length, lengths)) == expected
