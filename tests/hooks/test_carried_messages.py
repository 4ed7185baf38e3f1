"""A resume as bytes: bound to one hook, versioned, and refused when damaged."""

from dataclasses import replace
from hashlib import blake2b

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tarry
from tarry.codec import comparing, encoding, wire
from tests.hooks.support import Note, life, outcome, started
from tests.support.waiting import result, until_logged

MESSAGE = tarry.ResumeMessage("a", "run.0.0", "id", 1, "shape", encoding.encode({"text": "x"}))
DATA = MESSAGE.to_bytes()
HEADER = DATA[:6]
fuzz = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def sealed(body):
    return body + blake2b(body, digest_size=8).digest()


async def test_making_a_message_writes_nothing_and_delivering_it_resumes(worker, store, collect):
    async with worker(), tarry.connect(store) as sender:
        run = await started(collect, "a")
        commits = sender.store.commits
        message = await Note("private").message("a")
        assert sender.store.commits == commits
        assert "private" not in repr(message)
        assert (await tarry.deliver(bytearray(message.to_bytes()))).run_id == run.run_id
        assert await result(run) == ["private"]
        assert (await until_logged(run, "hook_received"))[0].resume_id == message.resume_id
        with pytest.raises(tarry.HookNotFoundError):
            await Note().message("a")


async def test_a_body_cannot_make_a_message_even_for_a_hook_that_it_holds(wf, worker, collect):
    @wf.workflow
    async def flow() -> None:
        hook = await Note().resume("a")
        await Note().message(hook, "id")

    async with worker():
        await started(collect, "a", 2)
        assert isinstance(await outcome(await tarry.start(flow)), tarry.NondeterminismError)


async def test_a_message_never_reaches_a_later_owner_of_the_token(wf, worker, collect):
    @wf.workflow
    async def twice() -> None:
        for _ in range(2):
            async with Note.wait("a") as hook:
                await hook

    async def refused_then_resumed():
        with pytest.raises(tarry.HookNotFoundError) as gone:
            await tarry.deliver(stale)
        assert gone.value.reason == "ended"
        await Note("fresh").resume("a")

    async with worker():
        run = await started(twice)
        stale = (await Note("stale").message("a")).to_bytes()
        await Note().resume("a")
        await until_logged(run, "hook_created", 2)
        await refused_then_resumed()
        await result(run)
        successor = await started(collect, "a")
        await refused_then_resumed()
        assert await result(successor) == ["fresh"]


async def test_an_unreadable_message_writes_nothing_and_versions_are_stated(worker, collect):
    async with worker() as running:
        run = await started(collect, "a")
        data = (await Note("x").message("a")).to_bytes()
        version = (await running.health()).resume_version
        assert data[5] == version == (await run.events())[0].version
        for bad, cause in [
            (sealed(b"tarry" + bytes([version + 1]) + data[6:-8]), f"version {version + 1}"),
            (data.replace(b"\xa1x", b"\xa1y"), "checksum"),
            (b"", "not a tarry resume message"),
            (data.hex(), "not str"),
        ]:
            with pytest.raises(tarry.SerializationError, match=cause):
                await tarry.deliver(bad)
        assert await life(run) == ["created a"]
        await tarry.deliver(data)
        assert await result(run) == ["x"]


def test_every_flipped_bit_cut_and_added_byte_is_noticed():
    assert tarry.ResumeMessage.from_bytes(DATA) == MESSAGE
    number = int.from_bytes(DATA)
    damaged = [(number ^ 1 << bit).to_bytes(len(DATA)) for bit in range(8 * len(DATA))]
    for place in range(len(DATA)):
        damaged += [DATA[:place], DATA[place + 1 :], DATA[: place + 1] + b"\0" + DATA[place + 1 :]]
    for data in damaged:
        with pytest.raises(tarry.SerializationError):
            tarry.ResumeMessage.from_bytes(data)


def check_is_refused_or_sound(data):
    try:
        message = tarry.ResumeMessage.from_bytes(data)
    except tarry.SerializationError:
        return
    assert tarry.ResumeMessage.from_bytes(message.to_bytes()) == message
    assert len(comparing.digest(message.payload)) == 16
    assert message.made_at >= 0
    assert "\0" not in message.token + message.hook_id + message.resume_id


scalars = st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=3)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(scalars, inner, max_size=2)
        | st.builds(msgspec.msgpack.Ext, st.integers(-2, 21), inner.map(wire.pack))
    ),
    max_leaves=5,
)


@fuzz
@given(st.integers(6, len(DATA) - 8), st.integers(0, 3), st.binary(max_size=4))
def test_damage_under_a_good_checksum_is_refused_or_harmless(place, cut, inserted):
    check_is_refused_or_sound(sealed(DATA[:place] + inserted + DATA[place + cut : -8]))


@fuzz
@given(st.integers(0, 6), values)
def test_any_value_in_any_field_is_refused_or_harmless(place, value):
    fields = msgspec.msgpack.decode(DATA[6:-8])
    fields[place] = value
    check_is_refused_or_sound(sealed(HEADER + wire.pack(fields)))


@fuzz
@given(values.map(wire.pack) | st.binary(max_size=12))
@example(b"\x91" * 100_000 + b"\x01")
@example(b"\xdd\xff\xff\xff\xff")
@example(wire.pack({1: 1, "a": 2}))
def test_any_payload_is_refused_or_harmless(payload):
    check_is_refused_or_sound(replace(MESSAGE, payload=payload).to_bytes())
