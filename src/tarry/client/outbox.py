"""Starts and posts that take effect with the application's own transaction."""

import time
from typing import Any, ParamSpec, TypeVar

from tarry import telemetry
from tarry.client import connection as clients
from tarry.client.drivers import Script, Statement, driver_for
from tarry.client.hooks import BaseHook, post_request
from tarry.client.runs import start_request
from tarry.errors import NondeterminismError, StoreError, UsageError
from tarry.model import ids
from tarry.model.commands import NewRun, RunTemplate
from tarry.model.durations import POST_TTL, Duration
from tarry.runtime import sites
from tarry.runtime.current import body_or_none
from tarry.runtime.definitions import BoundWorkflow, Workflow
from tarry.store.outbox import entries
from tarry.store.outbox.entries import KeyOfRun, Message, PayloadToPost, RunToStart
from tarry.store.secrecy import keys
from tarry.store.secrecy.keys import NO_KEYS, VARIABLE, Given, Keys

P = ParamSpec("P")
T = TypeVar("T")
_LACKS_THE_KEY = "SELECT 1 FROM tarry.outbox_store WHERE key_ids <> '' AND key_ids NOT LIKE :key"
_INSERT = (
    "INSERT INTO tarry.outbox (uid, message) SELECT CAST(:uid AS TEXT), CAST(:message AS BYTEA) "
    f"WHERE NOT EXISTS ({_LACKS_THE_KEY})"
)


class Outbox:
    """Its calls are awaited on an async connection, and plain on a blocking one."""

    def __init__(self, connection: Any, encryption_keys: Given = None) -> None:
        if body_or_none():
            raise NondeterminismError(
                f"The workflow uses an outbox at {sites.caller()}, which every replay would do "
                "again. Call tarry.start() or post() there, or use the outbox in a step."
            )
        self._driver = driver_for(connection)
        self._keys = (
            clients.keys_at_hand() if encryption_keys is None else keys.read(encryption_keys)
        )

    def start(self, workflow: Workflow[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Gives the run's id, or None if it has a key, which an earlier run may have."""
        new = start_request(workflow, args, kwargs, _now()).run
        if (tracing := telemetry.if_set_up()) is not None:
            with tracing.starting(new):
                pass
        message = Message(_to_start(new), trace=new.trace)
        return self._driver.run(self._write(message, None if new.key else new.run_id))

    def post(
        self,
        payload: BaseHook,
        token: str,
        resume_id: str | None = None,
        ttl: Duration = POST_TTL,
        start: BoundWorkflow[Any] | None = None,
    ) -> Any:
        """As `payload.post()`. Its `ttl` counts from its delivery."""
        if not isinstance(payload, BaseHook):
            raise UsageError(
                f"post() takes a tarry.BaseHook and then its token, not a {type(payload).__name__}."
            )
        send = post_request(payload, token, resume_id, ttl, start, _now())
        assert send.keep is not None
        post = PayloadToPost(
            token, send.resume_id, send.payload, send.shape, send.made_at, send.keep
        )
        message = Message(None if send.start is None else _to_start(send.start.run), post)
        if (tracing := telemetry.if_set_up()) is not None:
            with tracing.sending(token) as message.trace:
                pass
        return self._driver.run(self._write(message, None))

    def _write(self, message: Message, result: T) -> Script[T]:
        uid, plain = ids.new_id(_now()), message.to_bytes()
        for one in [Keys([key]) for key in self._keys] or [NO_KEYS]:  # the first that workers have
            which = {"key": f"%{one[0].id}%" if one else ""}
            row = {"uid": uid, "message": entries.encrypted(one, plain, uid)}
            count = yield Statement(_INSERT, row | which)
            if count > 0 or (count < 0 and not (yield Statement(_LACKS_THE_KEY, which))):
                return result
        raise StoreError(
            "This outbox serves an encrypted store, and this process has no key of that store's. "
            f"Give it one in {VARIABLE} or encryption_keys=."
        )


def outbox(connection: Any, *, encryption_keys: Given = None) -> Outbox:
    """Starts and posts that take effect if and only if that connection's transaction commits."""
    return Outbox(connection, encryption_keys)


def _now() -> int:
    stand_in = clients.Client.stand_in
    return time.time_ns() // 1000 if stand_in is None else stand_in.store.clock.now()


def _to_start(new: NewRun) -> RunToStart:
    key = None
    if (given := new.key) is not None:
        key = KeyOfRun(given.text, given.namespace, given.digests, given.aliases, given.reuse)
    return RunToStart(new.run_id, RunTemplate.of(new), key, new.is_by_name, new.handles_failure)
