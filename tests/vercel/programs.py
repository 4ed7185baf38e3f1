"""What a caller sees of each workflow in flows.py. Both engines must give the stated outcome."""

import asyncio
from decimal import Decimal

import tarry as workflow

from . import flows

PROGRAMS = {}


def gives(outcome):
    def register(program):
        PROGRAMS[program.__name__] = program, outcome
        return program

    return register


async def eventually(probe):
    while True:
        try:
            if found := await probe():
                return found
        except workflow.HookNotFoundError:
            pass
        await asyncio.sleep(0.01)


async def result(run):
    async def has_ended():
        return await run.status() not in ("pending", "running")

    await eventually(has_ended)
    return await run.return_value()


async def outcome(flow, *args):
    return await result(await workflow.start(flow, *args))


async def hook_of(token):
    return await eventually(lambda: workflow.get_hook_by_token(token))


async def error_from(call):
    try:
        await call
    except Exception as error:
        return error


@gives([2, 11, 101])
async def steps_in_a_row():
    return await outcome(flows.in_a_row, 1)


@gives([2, 4, 6])
async def steps_side_by_side():
    return await outcome(flows.side_by_side)


@gives([2, True, True])
async def a_step_is_retried():
    run = await workflow.start(flows.retried)
    attempt, run_id, is_aware = await result(run)
    return [attempt, run_id == run.run_id, is_aware]


@gives([True, "RetryableError"])
async def a_step_runs_out_of_retries():
    message, cause = await outcome(flows.catches, "hopeless")
    return ["attempt 2" in message, cause]


@gives([True, "ValueError"])
async def a_steps_error_is_the_cause():
    message, cause = await outcome(flows.catches, "broken")
    return ["no good" in message, cause]


@gives(["attempt 1", "NoneType"])
async def a_fatal_error_is_not_retried():
    return await outcome(flows.catches, "fatal")


@gives(["failed", "WorkflowRunFailedError", True, "USER_ERROR", "ValueError", "bad order"])
async def a_workflow_raises():
    run = await workflow.start(flows.raises)
    failed = await error_from(result(run))
    about_the_run = [await run.status(), type(failed).__name__, failed.run_id == run.run_id]
    return [*about_the_run, failed.error_code, type(failed.error).__name__, str(failed.error)]


@gives(["USER_ERROR", "FatalError"])
async def an_uncaught_step_error_fails_the_run():
    failed = await error_from(outcome(flows.lets_a_step_fail))
    return [failed.error_code, type(failed.error).__name__]


@gives(["int", "FatalError"])
async def gather_returns_exceptions():
    return await outcome(flows.some_fail)


@gives(True)
async def sleeps_move_the_clock():
    return await outcome(flows.naps)


@gives([True, True])
async def random_numbers_and_time_replay():
    return await outcome(flows.chance)


@gives([True, True])
async def a_workflow_knows_its_run():
    run = await workflow.start(flows.about_itself)
    run_id, is_named = await result(run)
    return [run_id == run.run_id, is_named]


@gives(["running", "one", True, {"for": "alice"}, True, "hello", "HookNotFoundError"])
async def a_hook_is_resumed():
    run = await workflow.start(flows.one_note, "one")
    hook = await hook_of("one")
    waiting = [await run.status(), hook.token, hook.run_id == run.run_id, hook.metadata]
    resumed = await flows.Note("hello").resume(hook)
    text = await result(run)
    late = await error_from(flows.Note("again").resume("one"))
    return [*waiting, resumed.hook_id == hook.hook_id, text, type(late).__name__]


@gives(["a", "b", "c"])
async def a_hook_is_iterated():
    run = await workflow.start(flows.until_done, "many")
    await hook_of("many")
    for text in ["a", "b", "c", "done"]:
        await flows.Note(text).resume("many")
    return await result(run)


@gives(flows.Vote(voter="bob", stars=4))
async def a_payload_is_a_model():
    run = await workflow.start(flows.ballot, "ballot")
    await flows.Vote(voter="bob", stars=4).resume(await hook_of("ballot"))
    return await result(run)


@gives("found you")
async def a_token_is_generated():
    run = await workflow.start(flows.generated_token)
    await flows.Note("found you").resume((await eventually(run.attributes))["token"])
    return await result(run)


@gives(["HookNotFoundError", "nobody"])
async def an_unknown_token_is_not_found():
    error = await error_from(flows.Note("x").resume("nobody"))
    return [type(error).__name__, error.token]


@gives([True, "still mine"])
async def a_taken_token_conflicts():
    owner = await workflow.start(flows.one_note, "taken")
    await hook_of("taken")
    seen = await outcome(flows.contender, "taken")
    await flows.Note("still mine").resume("taken")
    return [seen == [owner.run_id, owner.run_id, "taken"], await result(owner)]


@gives([True, True])
async def a_disposed_token_is_claimed_again():
    return await outcome(flows.reclaims, "again")


@gives([[], "disposed"])
async def a_disposed_hook_gives_nothing():
    return await outcome(flows.after_disposal, "disposed")


@gives("too late")
async def waiting_for_a_hook_times_out():
    return await outcome(flows.impatient, "slow")


@gives([(type(value), value) for value in flows.VALUES])
async def plain_values_come_back():
    return [(type(value), value) for value in await outcome(flows.passes_on, flows.VALUES)]


@gives(2**80)
async def a_big_integer_comes_back():
    return await outcome(flows.passes_on, 2**80)


@gives("ValueError('as a value')")
async def an_exception_comes_back():
    return repr(await outcome(flows.passes_on, ValueError("as a value")))


@gives(True)
async def an_unknown_run_is_a_runtime_error():
    run = workflow.get_run("wrun_01ARZ3NDEKTSV4RRFFQ69G5FAV")
    return isinstance(await error_from(run.status()), RuntimeError)


@gives(flows.Order(lines=[flows.Line("a", 4)], total=Decimal("3.00")))
async def models_and_dataclasses_come_back():
    order = flows.Order(lines=[flows.Line("a", 2)], total=Decimal("1.50"))
    return await outcome(flows.doubles, order)


@gives(flows.Colour.RED)
async def an_enum_comes_back():
    return await outcome(flows.paints, flows.Colour.RED)


@gives(["Point", 2, 1])
async def a_serializable_class_comes_back():
    point = await outcome(flows.mirrors, flows.Point(1, 2))
    return [type(point).__name__, point.x, point.y]


@gives([3, 12, 102])
async def an_argument_is_converted_to_its_annotation():
    return await outcome(flows.in_a_row, "2")


@gives("SerializationError")
async def an_unstorable_argument_is_refused():
    return type(await error_from(workflow.start(flows.passes_on, object()))).__name__


@gives("FatalError")
async def an_unstorable_result_fails_its_step():
    return await outcome(flows.bad_value, "unstorable")


@gives("TypeValidationError")
async def a_result_of_the_wrong_type_fails_its_step():
    return await outcome(flows.bad_value, "wrong_type")


@gives({"phase": "two", "by": "step"})
async def attributes_are_set_and_removed():
    run = await workflow.start(flows.labelled)
    await result(run)
    return await run.attributes()


@gives("refused")
async def a_reserved_attribute_is_refused():
    return await outcome(flows.reserved_label)


@gives([["one", {"two": 2}, [3]], [{"two": 2}, [3]], [[3]], 2, True])
async def a_stream_is_read_from_any_index():
    run = await workflow.start(flows.speaks)
    await result(run)
    reads = [[chunk async for chunk in run.readable(start_index=at)] for at in (None, 1, -1)]
    info = await run.stream_info()
    return [*reads, info.tail_index, info.done]


@gives([b"abcd", True, [b"ab", b"cd"]])
async def a_named_stream_is_passed_to_steps():
    run = await workflow.start(flows.hands_a_stream_on)
    name = await result(run)
    data = b"".join([chunk async for chunk in run.readable_bytes(namespace="audio")])
    by_name = [chunk async for chunk in workflow.read_stream(run.run_id, name)]
    return [data, await run.list_streams() == [name], by_name]


@gives([(0, False), (0, True)])
async def a_failing_step_closes_its_stream_only_if_asked():
    run = await workflow.start(flows.breaks_off, "broke off")
    await hook_of("broke off")
    infos = [await run.stream_info(namespace=name) for name in ("open", "shut")]
    await run.terminate()
    return [(info.tail_index, info.done) for info in infos]


@gives([flows.Line("a", 1), flows.Line("b", 2)])
async def a_stream_has_a_type():
    run = await workflow.start(flows.lists_lines)
    await result(run)
    return [line async for line in run.readable(type=flows.Line)]


@gives(["cancelled", True, "HookNotFoundError"])
async def a_run_is_terminated():
    run = await workflow.start(flows.one_note, "doomed")
    await hook_of("doomed")
    await run.terminate(reason="enough")
    stopped = await error_from(result(run))
    late = await error_from(workflow.get_hook_by_token("doomed"))
    return [await run.status(), isinstance(stopped, RuntimeError), type(late).__name__]


@gives("EntityConflictError")
async def a_finished_run_cannot_be_terminated():
    run = await workflow.start(flows.in_a_row, 1)
    await result(run)
    return type(await error_from(run.terminate())).__name__


@gives("cancelled")
async def a_cancellable_step_is_cancelled():
    async def has_stopped():
        return "endless" in flows.CANCELLED_STEPS

    flows.CANCELLED_STEPS.clear()
    run = await workflow.start(flows.cancels_a_step, "endless")
    await eventually(has_stopped)
    await flows.Note("go on").resume("endless")
    return await result(run)


@gives([2, 11, 101])
async def a_step_starts_a_run():
    return await result(workflow.get_run(await outcome(flows.starts_from_a_step), type=list[int]))
