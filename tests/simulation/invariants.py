"""What must hold of every history, whatever its stories were."""

from collections import Counter, defaultdict
from functools import partial

from tarry.codec import decoding
from tarry.errors import ReplayDivergenceError
from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.ids import generate_token
from tarry.runtime.machine import Machine, News
from tests.simulation import workflows

_REVIVALS = (events.RunRetried, events.RunRewound)
_CALLS = (events.StepQueued, events.StepStarted)
_HOUR = 3600 * SECOND
_START_LAG = SECOND // 2  # from a permit to its step's first line, when no fault comes between


def step_labels(log):
    starts = (e for e in log if isinstance(e, _CALLS) and e.arguments is not None)
    calls = {event.op: decoding.decode_leniently(event.arguments) for event in starts}
    return {op: call.get("key") or call["label"] for op, call in calls.items()}


def check_claims(ledger):
    """Follows the logs commit by commit, and holds the store's claims against them."""
    live, disposed = defaultdict(dict), set()  # each run's hooks, by id
    for commit in ledger.commits:
        revived = {e.run_id for e in commit.logged if isinstance(e.event, _REVIVALS)}
        for _, run_id, _, event in commit.logged:
            hooks = live[run_id]
            if run_id in revived:  # its new log is a copy, which may stop short of a disposal
                disposed.discard(getattr(event, "hook_id", None))
            if isinstance(event, events.HookCreated | events.HookCarried | events.HookReceived):
                ledger.expect(event.hook_id not in disposed, "no disposed hook returns", event)
            if isinstance(event, events.HookCreated | events.HookCarried):
                hooks[event.hook_id] = event.token
                owners = sum(
                    token == event.token for each in live.values() for token in each.values()
                )
                ledger.expect(owners == 1, "a token has one owner at most", event)
            elif isinstance(event, events.HookReceived):
                ledger.expect(event.hook_id in ("", *hooks), "only a live hook receives", event)
            elif isinstance(event, events.HookDisposed):
                ledger.expect(hooks.pop(event.hook_id, None), "only a live hook is disposed", event)
                disposed.add(event.hook_id)
            elif isinstance(event, events.RunEnded | events.RunCreated):
                hooks.clear()
        claimed = {token: hook_id for hooks in live.values() for hook_id, token in hooks.items()}
        ledger.expect(
            claimed == commit.claims, "claims agree with the logs", claimed, commit.claims
        )


def check_resumes(ledger):
    received, latest, went_back = defaultdict(list), {}, set()
    for entry in ledger.entries():
        if isinstance(event := entry.event, events.HookReceived):
            latest[event.token, event.resume_id] = event
            if not event.is_gone:
                received[event.token, event.payload].append(entry)
        elif isinstance(event, events.HookReturned):  # as if it had never come
            for post in (latest[event.token, resume_id] for resume_id in event.resume_ids):
                if post.is_gone:  # this record is a copy
                    continue
                key = event.token, post.payload
                went_back.add(key)
                is_once = {each.run_id for each in received.pop(key, ())} == {entry.run_id}
                ledger.expect(is_once, "each accepted resume is logged once", entry)
    for key, entries in received.items():
        # continue_as_new, retry and rewind copy a payload into the run's next log.
        is_once = len({e.run_id for e in entries}) == 1 and len({e.log for e in entries}) == len(
            entries
        )
        ledger.expect(is_once, "each accepted resume is logged once", entries)
        ledger.expect(key in ledger.accepted, "a refused resume is not logged", entries)
    due = defaultdict(list)
    for key, (first, *_) in ledger.accepted.items():
        if first.send.keep is None or first.send.keep.micros > _HOUR:  # else it may expire
            due[first.send.token].append(key)
            is_held = key in ledger.held()
            ledger.expect(
                (key in received) != is_held, "each accepted resume is logged once", first
            )
        if key in received and first.send.keep is None:
            hook_id = received[key][0].event.hook_id
            bound = {first.hook_id, first.send.hook_id} - {None}
            ledger.expect(
                bound <= {hook_id} or not hook_id,
                "a resume reaches the hook that it was for",
                first,
            )
    for keys in due.values():
        if went_back & {*keys}:  # it may then come after a later resume, for the next hook
            keys = [key for key in keys if ledger.accepted[key][0].send.keep is not None]
        logged = [key for key in received if key in keys]
        expected = [key for key in keys if key in received]
        ledger.expect(logged == expected, "resumes are logged in order", logged, expected)


def check_timers(ledger):
    """A payload that was accepted before a deadline is ahead of that timer, and a later is not."""
    for (_, number), log in ledger.logs.items():
        deadlines, fired_upto, passed_by = {}, 0, {}
        for event in log if number == 0 else ():
            if isinstance(event, events.WaitCreated):
                deadlines[event.op] = event.deadline
            elif isinstance(event, events.WaitCompleted):
                fired_upto = max(fired_upto, deadlines.pop(event.op, 0))
                ledger.expect(event.op not in passed_by, "timers and payloads keep order", event)
            elif isinstance(event, events.HookReceived):
                for first in ledger.accepted.get((event.token, event.payload), [])[:1]:
                    if first.hook_id == event.hook_id:
                        ledger.expect(
                            first.at >= fired_upto, "timers and payloads keep order", event
                        )
                    if event.fits:  # else a disposal logged it, with no body to see it
                        passed_by |= {op: event for op, at in deadlines.items() if at < first.at}
    for at, _, _, event in ledger.entries():
        if isinstance(event, events.WaitCompleted):
            ledger.expect(event.time <= at, "no timer fires early", event)


def check_endings(ledger):
    for (run_id, number), log in ledger.logs.items():
        endings = [event.seq for event in log if isinstance(event, events.RunEnded)]
        ledger.expect(endings in ([], [len(log) - 1]), "a run has one terminal event", run_id)
        is_over = endings or (run_id, number + 1) in ledger.logs
        ledger.expect(is_over, "all runs finish", run_id, log[0].workflow, "stops at", log[-1])
        is_whole = [event.seq for event in log] == [*range(len(log))]
        ledger.expect(is_whole, "a log has no gap", run_id, number)
        if endings and isinstance(log[-1], events.RunFailed):
            failure = log[-1].failure
            is_foreseen = log[0].workflow in ("contend", "breakable", "improvise", "poisonous")
            ledger.expect(
                is_foreseen, "no fault fails a run", run_id, failure.name, failure.message
            )


def check_replays(ledger, known):
    runs = ledger.runs()
    for (run_id, _), log in ledger.logs.items():
        run, recorded = runs[run_id], log[-1]
        machine = Machine(
            known[run.workflow],
            run_id,
            log[0],
            make_token=partial(generate_token, run.secret),
            stored=len(log),
            applied=len(log),
            choices=run.extras().choices(),
        )
        try:
            machine.advance(log)
            if _was_ended_by_its_body(log):
                closing = machine.advance(News(lambda: 0, [], 0, False, [])).closing
                replayed = _essence(closing and closing.ending)
                is_same = replayed == _essence(recorded)
                ledger.expect(
                    is_same, "a log replays to the same result", run_id, replayed, recorded
                )
        except ReplayDivergenceError as error:
            ledger.violation("a log replays to the same result", str(error))
        finally:
            machine.drop()


def _was_ended_by_its_body(log):
    match log[-1]:
        case events.RunCancelled(terminated=terminated):
            return not terminated and len(log) > 2
        case events.RunFailed(failure=failure) if failure.message.startswith("The workflow pois"):
            return False
    return isinstance(log[-1], events.RunEnded)


def _essence(ending):
    failure = getattr(ending, "failure", None)
    values = [getattr(ending, name, None) for name in ("result", "arguments", "reason")]
    return type(ending).__name__, values, failure and (failure.name, failure.message)


def check_steps(ledger):
    labels = {key: step_labels(log) for key, log in ledger.logs.items()}
    started, completed, retried = defaultdict(list), defaultdict(list), defaultdict(list)
    queued = Counter()  # starts that the log will have too, later
    for at, row in ledger.taken:
        number, op, _ = map(int, row.name.split("."))
        started[row.run_id, labels[row.run_id, number][op]].append((at, number))
        queued[row.run_id, number, op, at] += 1
    for at, run_id, number, event in ledger.entries():
        if isinstance(event, _REVIVALS):
            retried[run_id].append((at, number))
        elif isinstance(event, events.StepStarted) and queued[run_id, number, event.op, event.time]:
            continue
        elif isinstance(event, events.StepStarted | events.StepCompleted):
            times = started if isinstance(event, events.StepStarted) else completed
            times[run_id, labels[run_id, number].get(event.op)].append((at, number))
    counts = Counter()
    for execution in ledger.executions:
        key, began = (execution.run_id, execution.label), execution.began
        # A retry forgets the steps from the failure on. Those that it keeps are logged again.
        since = max((each for each in retried[execution.run_id] if each[0] < began), default=(0, 0))
        counts[key, since] += 1
        is_committed = counts[key, since] <= sum(at < began for at, _ in started[key])
        ledger.expect(is_committed, "an attempt is committed before it starts", key)
        is_recorded = any(since <= each and each[0] < began for each in completed.get(key, ()))
        ledger.expect(not is_recorded, "a recorded step never runs again", key, execution.node.name)
        if execution.step.startswith("once"):
            ledger.expect(counts[key, since] == 1, "a step without retries runs once at most", key)
    never_ran = [key for key in completed if not any(key == ran for ran, _ in counts)]
    ledger.expect(not never_ran, "a recorded step has run", never_ran)


def check_given_up(ledger):
    for log in ledger.logs.values():
        given_up = set()
        for event in log:
            if isinstance(event, events.StepAbandoned):
                given_up.add(event.op)
            elif isinstance(event, events.StepStarted):
                ledger.expect(event.op not in given_up, "a step given up begins no attempt", event)


def check_limits(ledger):
    def counts_at(execution, moment):
        """Nothing can stop the steps of a worker that was given up for dead."""
        node = execution.node
        ends = [
            execution.ended,
            node.died_at,
            *(t for t in ledger.reaped[node.id] if t > execution.began),
        ]
        return execution.began <= moment and all(end is None or end > moment for end in ends)

    by_limit = defaultdict(list)
    for each in ledger.executions:
        by_limit[workflows.limit_of(each.step, each.label)].append(each)
        is_right = each.step != "routed" or "gpu" in each.node.queues
        is_right &= each.step == "routed" or "default" in each.node.queues
        ledger.expect(is_right, "a step runs only in its queue", each.step, each.node.name)
    by_limit.pop(None, None)
    for (_, most), limited in by_limit.items():
        for execution in limited:
            running = [each.node.name for each in limited if counts_at(each, execution.began)]
            ledger.expect(len(running) <= most, "a concurrency limit holds", execution, running)
    rate = workflows.STARTS_A_SECOND
    rated = [each for each in ledger.executions if each.step == "rated"]
    prompt = [each.began for each in rated if not each.was_delayed]
    for first, last in zip(prompt, prompt[rate:], strict=False):
        ledger.expect(last - first > SECOND - _START_LAG, "a rate limit holds", first, last)


def check_places(ledger):
    """A run that has begun has its tenant's one place, or shares it with its ancestors."""
    runs, tenants, under_way = ledger.runs(), {}, set()

    def holder(run):
        shares = run.parent in tenants and not run.extras().detached
        return (
            holder(runs[run.parent])
            if shares and tenants[run.parent] == tenants[run.id]
            else run.id
        )

    for commit in ledger.commits:
        for _, run_id, _, event in commit.logged:
            if isinstance(event, events.RunCreated) and event.workflow == "exclusive":
                tenants[run_id] = decoding.decode_leniently(event.arguments)["tenant"]
            elif isinstance(event, events.RunEnded):
                under_way.discard(run_id)
            elif isinstance(event, events.RunStarted) and run_id in tenants:
                under_way.add(run_id)
        holders = {(tenants[each], holder(runs[each])) for each in under_way}
        is_within = len(holders) == len({tenant for tenant, _ in holders})
        ledger.expect(is_within, "a workflow's limit holds", holders)


def check_all(ledger, known):
    for check in (
        check_claims,
        check_resumes,
        check_timers,
        check_endings,
        check_steps,
        check_given_up,
        check_limits,
        check_places,
    ):
        check(ledger)
    check_replays(ledger, known)
