import asyncio
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from tarry.actors.run.actor import RunActor
from tarry.model import bounds
from tarry.model.permits import Terms, parse_terms
from tarry.runtime.retries import RetryPolicy
from tarry.store.custody import Fence
from tarry.store.rows import ResumeRow, RunResumeRow, TokenRow
from tarry.store.rules import claims, inbox
from tarry.store.rules.flush import Flush
from tarry.store.rules.sending import Round
from tarry.store.store import Store
from tarry.store.tx.view import Tx
from tarry.worker.jobs.membership import Membership
from tarry.worker.lease import Lease
from tarry.worker.steps.dock import Dock
from tests.simulation import cluster, workflows
from tests.simulation.history import STORIES, simulate
from tests.simulation.versions import Versions

ROOT = Path(__file__).parents[2]
SEEDS = 300
_SEEDS_IN_A_TEST = 50


@pytest.mark.parametrize("first", range(0, SEEDS, _SEEDS_IN_A_TEST))
def test_every_invariant_holds_through_faults(first):
    broken, told, faults = {}, set(), Counter()
    for seed in range(first, first + _SEEDS_IN_A_TEST):
        ledger = simulate(seed)
        told.update(ledger.stories)
        faults += ledger.faults
        if ledger.violations:
            broken[f"python -m tests.simulation {seed} --trace"] = ledger.violations[0]
    assert broken == {}
    assert told == set(STORIES)
    assert set(faults) == {
        *("crash", "pause", "shutdown", "outage", "slow link", "silent link", "clock_step"),
        *("failed commit", "refused commit", "failed read", "lost answer", "lost doorbell"),
        "failed check",
    }


def test_a_seed_replays_exactly_whatever_ran_before_it():
    forwards = [simulate(seed).trace() for seed in range(5)]
    backwards = [simulate(seed).trace() for seed in reversed(range(5))]
    assert forwards == backwards[::-1]
    assert forwards[0] != forwards[1]


def test_seeds_replay_exactly_under_other_hash_seeds():
    def trace_under(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulation", "0", "15", "--trace"],
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.splitlines()

    trace = trace_under("1")
    assert len(trace) > 1000
    assert trace == trace_under("2")


def first_to_break(invariant, *stories):
    for seed in range(200):
        ledger = simulate(seed, stories)
        if any(violation.invariant == invariant for violation in ledger.violations):
            return seed, ledger
    pytest.fail(f"No history broke '{invariant}'.")


def test_removing_the_fence_is_caught_and_the_failing_seed_replays(monkeypatch):
    monkeypatch.setattr(Fence, "holds_for", lambda fence, run: True)
    stories = ("contention", "steps")
    seed, ledger = first_to_break("a run has one terminal event", *stories)
    assert simulate(seed, stories).trace() == ledger.trace()
    monkeypatch.undo()
    assert simulate(seed, stories).violations == []


def test_removing_the_resume_claim_is_caught(monkeypatch):
    # The rows go, not just the look-up: the tables' primary keys would still refuse a repeat.
    add = Tx.add

    def add_all_but_claims(tx, key, row):
        return row if isinstance(row, ResumeRow | RunResumeRow) else add(tx, key, row)

    monkeypatch.setattr(Tx, "add", add_all_but_claims)
    seed, _ = first_to_break("each accepted resume is logged once", "inbox")
    monkeypatch.undo()
    assert simulate(seed, ["inbox"]).violations == []


def test_removing_the_owner_check_on_release_is_caught(monkeypatch):
    free = claims.free

    def free_whoever_has_it(tx, token, hook_id, **options):
        if row := tx.get(TokenRow, token):
            free(tx, token, row.hook_id, **options)

    monkeypatch.setattr(claims, "free", free_whoever_has_it)
    seed, _ = first_to_break("a token has one owner at most", "contention")
    monkeypatch.undo()
    assert simulate(seed, ["contention"]).violations == []


def test_messages_that_reach_an_actor_out_of_order_are_caught(monkeypatch):
    """Payloads that a disposal has logged then reach the actor after the disposal's answer."""
    deliver = Store._deliver

    def answers_first(store, batch, outcome):
        deliver(store, batch, replace(outcome, notices_upto=[0] * len(batch)))

    def alert_unchecked(actor, page, log_end):
        actor._inbox.add(page) if page else actor._inbox.append(None)
        actor.wake()

    monkeypatch.setattr(Store, "_deliver", answers_first)
    monkeypatch.setattr(inbox, "still_has", lambda tx, run, taken: True)  # a second defence
    monkeypatch.setattr(RunActor, "alert", alert_unchecked)  # and a third
    seed, _ = first_to_break("only changed code diverges", "burst")
    monkeypatch.undo()
    assert simulate(seed, ["burst"]).violations == []


def test_a_write_that_is_not_checked_is_caught(monkeypatch):
    monkeypatch.setattr(Versions, "is_as_read", lambda versions, asked, now: True)
    seed = next(seed for seed in range(200) if simulate(seed, ["contention"]).violations)
    monkeypatch.undo()
    assert simulate(seed, ["contention"]).violations == []


def test_a_send_that_overtakes_another_is_caught(monkeypatch):
    monkeypatch.setattr(Round, "is_lost", property(lambda _: False, lambda _, value: None))
    seed, _ = first_to_break("one process's sends keep their order", "early_sends")
    monkeypatch.undo()
    assert simulate(seed, ["early_sends"]).violations == []


def test_a_flush_that_goes_past_the_token_actors_is_caught(monkeypatch):
    monkeypatch.setattr(Flush, "tokens", lambda flush: {})
    first_to_break("a token's operations go through its actor", "contention")


def test_a_worker_that_cannot_renew_on_another_connection_is_caught(monkeypatch):
    monkeypatch.setattr(Lease, "stand_by", lambda lease: asyncio.sleep(0))
    monkeypatch.setitem(cluster._LINK_FAULTS, "silent link", (0.03,))
    first_to_break("a live worker keeps its lease", "steps")


def test_trusting_the_clock_alone_is_caught(monkeypatch):
    def has_lapsed(membership, peer, is_absent):
        return peer.lease_until <= membership._store.clock.now()

    monkeypatch.setattr(Membership, "_is_dead", has_lapsed)
    first_to_break("a live worker keeps its lease", "steps")


def test_suspects_that_are_never_kept_apart_are_caught(monkeypatch):
    monkeypatch.setattr(Dock, "_has_room_for", lambda dock, seat, now: True)
    first_to_break("a culprit is failed by name", "poison")


def test_every_bound_is_drawn_small_in_some_history():
    drawn = {line.split()[1] for seed in range(10) for line in simulate(seed, ["burst"]).trace()}
    assert {name for name in vars(bounds) if name.isupper() and name[0] != "_"} <= drawn


@pytest.mark.parametrize(
    ("part", "setting", "looser", "invariant"),
    [
        (
            workflows.limited.limit,
            "terms",
            Terms(workflows.CONCURRENCY + 1),
            "a concurrency limit holds",
        ),
        (
            workflows.rated.limit,
            "terms",
            parse_terms(None, f"{workflows.STARTS_A_SECOND + 1}/s"),
            "a rate limit holds",
        ),
        (workflows.exclusive.limit, "terms", Terms(2), "a workflow's limit holds"),
        (
            workflows.once,
            "retries",
            RetryPolicy(1, None),
            "a step without retries runs once at most",
        ),
    ],
    ids=["concurrency", "rate", "runs", "retries"],
)
def test_a_limit_that_is_off_by_one_is_caught(monkeypatch, part, setting, looser, invariant):
    monkeypatch.setattr(part, setting, looser)
    seed, _ = first_to_break(invariant, "steps", "tenants")
    monkeypatch.undo()
    assert simulate(seed, ["steps", "tenants"]).violations == []
