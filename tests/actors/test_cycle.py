"""The run actor's decisions, with no worker and no store."""

import pytest

from tarry.actors.run import flushes
from tarry.actors.run.actor import _ACTIONS
from tarry.actors.run.cycle import CYCLE, Action, Cue, Phase
from tarry.actors.run.inbox import Inbox
from tarry.model import bounds, events, inbox
from tarry.model.choices import Choices
from tarry.model.commands import CancelChildren, Closing, DisposeHook
from tarry.runtime.machine import Output
from tarry.store.rows import RunRow
from tests.store.support import create

ALIVE = [phase for phase in Phase if phase is not Phase.GONE]


def walk(phase, cues):
    """The last phase, and the actions on the way."""
    actions = []
    for cue in cues.split():
        phase, action = CYCLE[phase][Cue(cue)]
        actions.append(action)
    return phase, " ".join(actions)


@pytest.mark.parametrize(
    ("first", "cues", "last", "actions"),
    [
        ("new", "taken log_page caught_up needs_flush", "flushing", "load replay turn flush"),
        ("new", "wake wake stale", "gone", "retake nothing leave"),
        ("new", "taken not_for_here committed", "gone", "load release_now leave"),
        ("flushing", "committed caught_up due", "turning", "apply_answer schedule_turn turn"),
        ("flushing", "committed ended", "gone", "apply_answer leave"),
        ("flushing", "store_failed wake due", "taking", "back_off nothing retake"),
        ("turning", "nothing_to_write evict committed", "gone", "rest release leave"),
        ("turning", "wake nothing_to_write", "scheduled", "nothing schedule_turn"),
        ("resting", "wake wake due", "turning", "end_rest nothing turn"),
        (
            "replaying",
            "refused committed nothing_to_write wake committed ended",
            "gone",
            "hold read_hold nothing write_hold read_hold leave",
        ),
        ("flushing", "stale taken paused", "holding", "retake load hold"),
    ],
)
def test_the_ways_through_the_cycle(first, cues, last, actions):
    assert walk(Phase(first), cues) == (last, actions)


def test_every_phase_is_reached_and_can_be_left_and_every_name_is_used():
    reached = [Phase.NEW]
    for phase in reached:
        reached += {following for following, _ in CYCLE[phase].values()} - set(reached)
    assert set(reached) == set(Phase)
    assert {action for phase in ALIVE for _, action in CYCLE[phase].values()} == set(_ACTIONS)
    assert {cue for phase in ALIVE for cue in CYCLE[phase]} == set(Cue)
    assert {walk(phase, "dismiss") for phase in ALIVE} == {(Phase.GONE, "leave")}
    assert set(CYCLE[Phase.GONE].values()) == {(Phase.GONE, Action.NOTHING)}


def test_a_write_that_fails_or_is_stale_always_leads_to_taking_the_run_again():
    assert {walk(phase, "store_failed due")[0] for phase in ALIVE} == {Phase.TAKING}
    writing = (Phase.FLUSHING, Phase.HOLDING, Phase.FAILING, Phase.RELEASING)
    assert {walk(phase, "stale") for phase in writing} == {(Phase.TAKING, "retake")}


def test_a_run_leaves_memory_only_from_rest_and_rests_only_after_an_undisturbed_turn():
    assert [phase for phase in ALIVE if Cue.EVICT in CYCLE[phase]] == [Phase.RESTING]
    resting = [(p, m) for p in ALIVE for m, move in CYCLE[p].items() if move[1] is Action.REST]
    assert resting == [(Phase.TURNING, Cue.NOTHING_TO_WRITE)]


def page(first, end, *, complete_at=100, without=()):
    seqs = [seq for seq in range(first, end) if seq not in without]
    messages = [inbox.Message(seq, seq, 10, events.CancelRequested(0, 0, None)) for seq in seqs]
    return inbox.InboxPage(first, end, messages, complete_at)


def inbox_after(*pages):
    held = Inbox()
    for each in pages:
        held.add(each) if each else held.append(None)
    return held


@pytest.mark.parametrize(
    ("pages", "seqs", "is_behind"),
    [
        ([page(0, 1), page(1, 2)], [0, 1], False),
        ([page(0, 1), page(2, 3)], [0], True),
        ([page(0, 1), None], [0], True),
        ([page(0, 1), page(1, 2), page(0, 2)], [0, 1], False),
        ([page(0, 4), page(0, 4, without=(0, 2))], [1, 3], False),
        ([page(0, 4), page(0, 2, complete_at=None), page(4, 5)], [0, 1], True),
    ],
    ids=["in a row", "gap", "elsewhere", "read again", "disposed", "read in part"],
)
def test_a_page_replaces_what_the_inbox_had_from_its_start(pages, seqs, is_behind):
    held = inbox_after(*pages)
    assert ([message.seq for message in held.messages], held.is_behind) == (seqs, is_behind)


def test_an_inbox_that_gives_up_messages_no_longer_claims_to_be_complete():
    assert inbox_after(page(0, 4)).complete_at == 100
    assert inbox_after(page(0, 4), page(0, 2, complete_at=None)).complete_at == 0


@pytest.mark.parametrize(("bound", "size"), [("INBOX_MESSAGES", 3), ("INBOX_BYTES", 30)])
def test_an_inbox_holds_only_so_much_and_leaves_the_rest_to_the_store(monkeypatch, bound, size):
    monkeypatch.setattr(bounds, bound, size)
    held = inbox_after(*(page(seq, seq + 1) for seq in range(10)))
    assert (len(held.messages), held.is_behind) == (3, True)
    assert (len(held.take(3)), held.first) == (3, 3)


def flush_after(*pages, **output):
    run = RunRow("run", "flow", "running", 0, b"", buffered=1)
    created = events.RunCreated(0, 0, "flow", b"", b"")
    standing = Output(created, {}, {}, (), **{"buffered": 1} | output)
    committed, held = flushes.Committed(run, None), inbox_after(*pages)
    return flushes.next_flush(committed, standing, held, taken=[], step_starts=[], now=50)


@pytest.mark.parametrize(
    ("pages", "output", "is_needed"),
    [
        ([], {}, False),
        ([], {"next_deadline": 51, "buffered": 2}, False),
        ([], {"facts": [events.RunStarted(0, 0)]}, True),
        ([], {"commands": [CancelChildren(None)]}, True),
        ([], {"timers": [events.WaitCreated(0, 0, 0, 0)]}, True),
        ([], {"next_deadline": 50}, True),
        ([], {"buffered": 0}, True),
        ([], {"choices": Choices(("patch",))}, True),
        ([None], {}, True),
        ([page(0, 1, without=(0,))], {}, True),
    ],
)
def test_when_a_turn_needs_a_flush(pages, output, is_needed):
    assert (flush_after(*pages, **output) is not None) == is_needed


def test_only_the_hook_operations_of_a_run_that_is_over_may_be_dropped():
    commands = [create("new", "1"), DisposeHook("2", "old", 3, None), CancelChildren(None)]
    ended, goes_on = (Closing(e, False, []) for e in (events.completed(b""), events.continued(b"")))
    assert not flushes.is_final_drain(flush_after(commands=commands))
    assert not flushes.is_final_drain(flush_after(commands=commands, closing=goes_on))
    last = flush_after(commands=commands, closing=ended)
    assert flushes.is_final_drain(last)
    bare = flushes.without_hook_events(last)
    assert (bare.commands, bare.closing.disposed, bare.buffered) == (
        commands[2:],
        [("old", "2")],
        4,
    )
    assert not flushes.is_final_drain(bare)
