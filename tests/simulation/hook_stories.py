"""Stories about hooks. Each drives some runs from outside, and checks what only it can know."""

import asyncio
from contextlib import suppress

import tarry
from tarry.model import events
from tarry.model.clock import SECOND
from tarry.web import webhooks as webhook_app
from tests.simulation import workflows
from tests.simulation.cluster import Unanswered
from tests.simulation.workflows import Note

_MOVES = ("create", "create", "dispose", "dispose", "await", "await", "step", "sleep", "close")


async def inbox(stage):
    """Resumes, carried messages and resumes from a workflow, across continue_as_new."""
    choice = stage.random.choice
    run = await stage.start(
        workflows.collect, stage.token, choice((1, 3, 99)), choice((0, 0.1)), []
    )
    relayed = ["relayed 0", "relayed 1"][: choice((0, 2))]
    relay = relayed and await stage.start(workflows.relay, stage.token, relayed)
    await stage.each(stage.random.randint(2, 6), lambda n: stage.send(f"note {n}", wait=60))
    if relay:
        stage.expect(await stage.outcome(relay) is None, "a workflow's resumes arrive", relay)
    await stage.insist(Note("end").resume, stage.token, "end", wait=60)
    seen, accepted = await stage.outcome(run), stage.accepted_texts()
    stage.expect(set(relayed) <= set(accepted), "a workflow's resumes arrive", accepted)
    stage.expect(seen == accepted, "the body gets each payload once, in order", seen, accepted)


async def _send_in_a_row(stage, texts, wait=None):
    """One process makes all the sends, in order, without waiting for any answer."""
    longest = stage.random.choice((0.001, 0.01, 0.05))
    pauses = [stage.random.choice((0, 0, 0.0005, 0.002, longest)) for _ in texts]

    async def send_all():
        sends = []
        for text, pause in zip(texts, pauses, strict=True):
            sends.append(asyncio.create_task(Note(text).resume(stage.token, text, wait)))
            await asyncio.sleep(pause)
        return await asyncio.gather(*sends, return_exceptions=True)

    return await stage.cluster.attempt(send_all)


async def burst(stage):
    """Many payloads at once, to a body that takes one, disposes its hook and goes on."""
    run = await stage.start(workflows.auction, stage.token)
    await stage.hook_of(run)
    while not stage.accepted_texts():
        with suppress(Unanswered):
            await _send_in_a_row(stage, [str(number) for number in range(12)])
    first = await stage.outcome(run)
    stage.expect([first] == stage.accepted_texts()[:1], "the first payload wins", first)


async def early_sends(stage):
    """Sends that wait for a hook, which appears while they are being made."""

    async def start_late():
        await stage.dawdle(0.2)
        return await stage.start(workflows.collect, stage.token, 99, 0, [])

    async def send():
        with suppress(Unanswered):
            return await _send_in_a_row(stage, [f"{number:02}" for number in range(12)], wait=60)

    run, answers = await asyncio.gather(start_late(), send())
    await stage.insist(Note("end").resume, stage.token, "end", wait=60)
    seen = await stage.outcome(run)
    stage.expect(seen == sorted(seen), "one process's sends keep their order", seen)
    told = [f"{n:02}" for n, answer in enumerate(answers or ()) if isinstance(answer, tarry.Hook)]
    stage.expect(set(told) <= set(seen), "an acknowledged resume is accepted, by one run", seen)


async def contention(stage):
    """Runs that create, dispose and abandon hooks on one token, while payloads come for it."""

    async def contend(number):
        moves = stage.random.choices(_MOVES, k=stage.random.randint(0, 6))
        moves += stage.random.choice(([], [], ["raise"]))
        outcome = await stage.outcome(await stage.start(workflows.contend, stage.token, moves))
        return outcome.error.args[0] if "raise" in moves else outcome

    results, _ = await asyncio.gather(
        stage.each(stage.random.randint(2, 4), contend),
        stage.each(4, lambda n: stage.send(f"note {n}", wait=0.5), within=1.5),
    )
    seen = [text for result in results for text in result]
    stage.expect(len(seen) == len(set(seen)), "no payload reaches two bodies", results)


async def retention(stage):
    seconds = stage.random.choice((0.4, 3600))

    async def duplicate(number):
        run = await stage.start(workflows.deduplicate, stage.token, seconds)
        return run.run_id, await stage.outcome(run)

    results = dict(await stage.each(3, duplicate))
    holder, ended = None, set()
    for entry in stage.ledger.entries():
        if entry.run_id not in results:
            continue
        if isinstance(entry.event, events.HookCreated):
            is_free = holder is None or entry.at >= holder.at + seconds * SECOND
            stage.expect(is_free, "a retained token stays claimed", entry)
            holder = entry
        elif isinstance(entry.event, events.HookConflict):
            stage.expect(results[entry.run_id] == holder.run_id, "a duplicate finds the first run")
            is_held = holder.run_id not in ended or entry.at <= holder.at + seconds * SECOND
            stage.expect(is_held, "retention ends", entry)
        elif isinstance(entry.event, events.RunEnded):
            ended.add(entry.run_id)  # in the order of commits, which a slow one's time is not
    with suppress(tarry.HookNotFoundError):
        await stage.insist(Note("late").resume, stage.token)
        stage.ledger.violation("a retained token accepts nothing", stage.token)


async def sessions(stage):
    """post(start=) to a token whose runs keep closing it and ending."""
    start = workflows.session.bind(stage.token, stage.random.randint(1, 3))

    async def post(number):
        note = Note(f"note {number}")
        return await stage.insist(note.post, stage.token, note.text, start=start)

    owners = await stage.each(stage.random.randint(3, 7), post, within=1.5)
    results = {run: await stage.outcome(run) for run in dict.fromkeys(owners)}
    for number, owner in enumerate(owners):
        havers = [run for run, seen in results.items() for text in seen if text == f"note {number}"]
        stage.expect(havers == [owner], "a posted payload is handled once", number, results)


async def short_lived_hooks(stage):
    """Posts that outnumber what each hook, and each run, takes."""
    start = workflows.shift.bind(
        stage.token, stage.random.randint(1, 3), stage.random.random() < 0.4
    )
    texts = [f"note {number}" for number in range(stage.random.randint(4, 9))]

    def runs():
        arguments = workflows.shift.signature.encode(start.args, {})
        logs = stage.ledger.logs.items()
        return [tarry.get_run(run_id) for (run_id, _), log in logs if log[0].arguments == arguments]

    async def post(number):
        await stage.insist(Note(texts[number]).post, stage.token, texts[number], start=start)

    await stage.each(len(texts), post, within=stage.random.choice((0.01, 1)))
    results = {}
    while waiting := [run for run in runs() if run not in results]:
        results |= {run: await stage.outcome(run) for run in waiting}
    seen = [text for result in results.values() for text in result]
    left = [Note(text) for text in texts if text not in seen]
    stage.expect(len(seen) == len({*seen}), "a posted payload is handled once", results)
    kept = sum(token == stage.token for token, _ in stage.ledger.held())
    stage.expect(kept == len(left), "an untaken post goes back", results, kept)
    stage.expect(not left or [] in results.values(), "a post that goes back starts a run", results)


async def early_posts(stage):
    """Payloads that come before their hook, of which one may expire."""
    await stage.insist(Note("kept").post, stage.token, "kept")
    await stage.insist(Note("brief").post, stage.token, "brief", ttl=0.5)
    await stage.dawdle()
    run = await stage.start(workflows.collect, stage.token, 99, 0, [])
    await stage.insist(Note("end").post, stage.token, "end")
    seen = await stage.outcome(run)
    (created,) = stage.ledger.events_of(run.run_id, events.HookCreated)
    first_expiry = stage.acceptances("brief")[0].at + SECOND // 2
    last_expiry = stage.acceptances("brief")[-1].at + SECOND // 2
    allowed = [["kept", "brief"]] * (created.time < last_expiry)
    allowed += [["kept"]] * (created.time >= first_expiry)
    stage.expect(seen in allowed, "a post is kept for its ttl and no longer", seen)


async def questions(stage):
    closes = stage.random.random() < 0.5
    run = await stage.start(workflows.answer, stage.token, 2, closes)
    await stage.hook_of(run)

    async def ask(number):
        note = Note(f"question {number}")
        with suppress(tarry.HookNotFoundError, tarry.HookDisposedError):
            return await stage.insist(note.ask, stage.token, resume_id=note.text)

    answers = [answer for answer in await stage.each(4, ask, 0.3) if answer]
    seen = await stage.outcome(run)
    replies = [[place, text] for place, text in enumerate(seen)]
    stage.expect(sorted(answers) == replies, "each reply reaches its asker", answers, seen)
    if closes:
        stage.expect(seen == stage.accepted_texts(), "close() loses nothing", seen)
    again = await stage.insist(Note(seen[0]).ask, stage.token, resume_id=seen[0])
    stage.expect(again == replies[0], "a repeated ask gets the same answer", again)


async def webhooks(stage):
    """A provider that repeats each request, under one key, until it is told that it arrived."""
    manual = stage.random.random() < 0.5
    run = await stage.start(workflows.serve, manual)
    token = (await stage.hook_of(run)).token

    async def provide(text):
        while (response := await stage.insist(_call_webhook_app, token, text))[0] == 503:
            await stage.dawdle(0.2)
        return response

    texts = [f"event {number % 3}" for number in range(4)]
    responses = [*await stage.each(4, lambda n: provide(texts[n])), await provide("end")]
    seen = await stage.outcome(run)
    stage.expect(sorted(seen) == sorted({*texts, "end"}), "a webhook's request comes once", seen)
    replies = [(200, b"%d" % (seen.index(text) + 1)) for text in (*texts, "end")]
    expected = replies if manual else [(202, b"")] * 5
    stage.expect(responses == expected, "a webhook's caller gets its answer", responses, seen)
    stage.expect((await provide("late"))[0] == 404, "an ended webhook is not found", run)


async def _call_webhook_app(token, text):
    incoming, outgoing = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": text.encode()})

    async def transmit(message):
        outgoing.append(message)

    scope = {"type": "http", "method": "POST", "path": f"/{token}", "query_string": b""}
    await webhook_app()(
        scope | {"headers": [(b"idempotency-key", text.encode())]}, incoming.get, transmit
    )
    return outgoing[0]["status"], outgoing[1]["body"]


STORIES = [
    inbox,
    burst,
    early_sends,
    contention,
    retention,
    sessions,
    short_lived_hooks,
    early_posts,
    questions,
    webhooks,
]
