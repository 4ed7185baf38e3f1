"""A log is recorded with one body, and then a worker with another body takes the run."""

import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tests.support.waiting import result, until_logged

steps = tarry.Workflows()
ran = []


@dataclass
class Go(tarry.BaseHook):
    pass


@steps.step
async def charge(amount: int):
    ran.append("charge")
    return "receipt"


@steps.step
async def refund(amount: int):
    ran.append("refund")


def like_charge(function):
    return tarry.Workflows().step(name="charge")(function)


@like_charge
async def charge_with_default(currency: str = "EUR", *, amount: int = 30, notify=object):
    ran.append("charge")


@like_charge
async def charge_with_new_result(amount: int) -> int:
    ran.append("charge")


async def charges():
    await charge(30)


async def charges_more():
    await charge(31)


async def refunds():
    await refund(30)


async def expects_a_number():
    await charge_with_new_result(30)


async def sleeps():
    await tarry.sleep(0.001)


async def sleeps_with_asyncio():
    await asyncio.sleep(0.001)


async def claims_a():
    await Go.wait("a").get_conflict()


async def claims_b():
    await Go.wait("b").get_conflict()


async def claims_a_generated_token():
    await Go.wait().get_conflict()


async def disposes_a():
    Go.wait("a").dispose()


async def disposes_b():
    Go.wait("b").dispose()


async def labels():
    await tarry.set_attributes(phase="one")


async def labels_otherwise():
    await tarry.set_attributes(phase="two")


async def waits_for_ever():
    await asyncio.Event().wait()


async def charges_in_a_task():
    await asyncio.gather(charge(31))


CHARGE = "step charge(amount=30)"
CLAIM = "hook_created for the token 'a'"
LABEL = "attributes_set(changes={'phase': 'one'})"
CHANGES = [
    (charges, charges_more, CHARGE, "calls charge(amount=31)"),
    (charges, charges_in_a_task, CHARGE, "calls charge(amount=31)"),
    (charges, refunds, CHARGE, "calls refund(amount=30)"),
    (charges, sleeps, CHARGE, "starts a timer"),
    (charges, sleeps_with_asyncio, CHARGE, "starts a timer"),
    (charges, claims_b, CHARGE, "waits on the hook 'b'"),
    (charges, labels, CHARGE, f"makes {LABEL}"),
    (charges, waits_for_ever, CHARGE, "never does that: it waits"),
    (sleeps, charges, "a timer", "calls charge(amount=30)"),
    (sleeps, claims_b, "a timer", "waits on the hook 'b'"),
    (sleeps, waits_for_ever, "a timer", "never does that: it waits"),
    (claims_a, claims_b, CLAIM, "waits on the hook 'b'"),
    (claims_a, charges, CLAIM, "calls charge(amount=30)"),
    (claims_a, waits_for_ever, CLAIM, "never does that: it waits"),
    (disposes_a, disposes_b, CLAIM, "waits on the hook 'b'"),
    (labels, labels_otherwise, LABEL, "makes attributes_set(changes={'phase': 'two'})"),
    (labels, charges, LABEL, "calls charge(amount=30)"),
]


def app(body, *, parks=True):
    wf = tarry.Workflows()

    @wf.workflow
    async def flow():
        await body()
        if parks:
            await Go.wait("parked")
        return "finished"

    return wf


@pytest.fixture
def redeploy(worker):
    """Parks a run of the old code, and wakes it under the new. Gives its outcome and its log."""

    async def record_then_replay(old, new):
        async with worker(old):
            run = await tarry.start(old.workflows["flow"])
            await tarry.get_hook_by_token("parked", wait=10)
            recorded = await run.events()
        ran.clear()
        async with worker(new):
            await Go().resume("parked")
            (outcome,) = await asyncio.gather(result(run), return_exceptions=True)
            log = await run.events()
        assert log[: len(recorded)] == recorded
        return outcome, log[len(recorded) :]

    return record_then_replay


def divergence(outcome, added):
    assert isinstance(outcome, tarry.WorkflowRunFailedError), outcome
    assert outcome.error_code == "REPLAY_DIVERGENCE"
    assert [event.type for event in added] == ["hook_received", "run_failed"]
    assert ran == []
    return str(outcome.error)


def line_in(body):
    return f"{__file__}:{body.__code__.co_firstlineno + 1}"


async def test_a_change_fails_the_run_and_says_what_and_where(redeploy):
    for old, new, recorded, code_does in CHANGES:
        outcome, added = await redeploy(app(old), app(new))
        assert divergence(outcome, added).startswith(
            f"Run {outcome.run_id} diverged at event 2. The log has {recorded}; "
            f"the code now {code_does} at {line_in(new)}. "
        )


async def test_a_generated_token_does_not_stand_in_for_a_named_one(redeploy):
    message = divergence(*await redeploy(app(claims_a), app(claims_a_generated_token)))
    assert CLAIM in message and line_in(claims_a_generated_token) in message


async def test_a_result_that_no_longer_fits_is_a_divergence(redeploy):
    message = divergence(*await redeploy(app(charges), app(expects_a_number)))
    assert "event 3" in message and f"rejects it at {line_in(expects_a_number)}" in message


async def test_no_new_hook_is_claimed_before_the_whole_log_is_checked(redeploy):
    async def old():
        await charge(30)
        await charge(30)

    async def new():
        await charge(30)
        Go.wait("new")
        await charge(30)

    assert "event 4" in divergence(*await redeploy(app(old), app(new)))


async def does_nothing():
    pass


async def raises():
    raise KeyError("early")


async def test_a_log_left_over_when_the_body_ends_is_a_divergence(redeploy):
    left_over = {charges: CHARGE, sleeps: "a timer", disposes_a: CLAIM, labels: LABEL}
    for old, recorded in left_over.items():
        for new, ends in [(does_nothing, "returns"), (raises, "raises KeyError")]:
            message = divergence(*await redeploy(app(old), app(new, parks=False)))
            assert f"event 2. The log has {recorded}; " in message
            assert f"never does that: it {ends} in flow at {__file__}:" in message


async def test_a_left_over_log_that_matches_wakes_no_code_and_decodes_no_result(redeploy):
    woken = []

    async def old():
        await asyncio.gather(charge(30), tarry.sleep(0.001), labels())

    async def in_the_background(work):
        try:
            await asyncio.shield(work)
        finally:
            await asyncio.wait([work])
            woken.append(work.cancelled())

    async def new():
        stubborn = [asyncio.create_task(charge_with_new_result(30))]
        stubborn += [asyncio.create_task(each) for each in (tarry.sleep(0.001), labels())]
        stubborn += [asyncio.create_task(in_the_background(each)) for each in stubborn]
        await asyncio.sleep(0)
        Go.wait("parked")

    outcome, added = await redeploy(app(old), app(new, parks=False))
    assert outcome == "finished"
    assert [event.type for event in added] == ["hook_received", "run_completed"]
    assert woken == [True] * 3 and ran == []


async def test_respelling_a_call_or_adding_a_default_does_not_diverge(redeploy):
    async def by_name():
        await charge(amount=30)

    async def converted():
        await charge("30")

    async def leaves_it_to_the_default():
        await charge_with_default()

    async def spells_out_the_new_default():
        await charge_with_default("EUR", amount=30)

    for new in (by_name, converted, leaves_it_to_the_default, spells_out_the_new_default):
        assert (await redeploy(app(charges), app(new)))[0] == "finished"
        assert ran == []


async def test_a_new_argument_that_is_not_its_default_diverges(redeploy):
    async def new():
        await charge_with_default("USD")

    assert "charge(currency='USD')" in divergence(*await redeploy(app(charges), app(new)))


async def test_a_changed_duration_keeps_the_recorded_deadline(redeploy):
    async def sleeps_longer():
        await tarry.sleep("3 days")

    assert (await redeploy(app(sleeps), app(sleeps_longer)))[0] == "finished"


async def test_a_workflows_defaults_are_those_of_its_start(worker):
    old, new = tarry.Workflows(), tarry.Workflows()

    @old.workflow
    async def flow(a: int, b: int = 1):
        await Go.wait("parked")

    @new.workflow(name="flow")
    async def changed(b: int = 2, a: int = 0, c: int = 3):
        await Go.wait("parked")
        return [a, b, c]

    async with worker(old):
        run = await tarry.start(flow, 7)
        await until_logged(run, "hook_created")
    async with worker(new):
        await Go().resume("parked")
        assert await result(run) == [7, 1, 3]
