"""The store's rules: pure functions from loaded rows and a request to changes and an answer.

A rule that refuses raises a TarryError, and does so before it changes anything. A rule may run
several times for one commit, so it never changes its request in a way that a second run would see.
"""

from collections.abc import Callable
from typing import Any

from tarry.model import commands
from tarry.store import requests
from tarry.store.rules import flush, ownership, permits, prune, retry, runs, sending, streams
from tarry.store.tx.snapshot import Tx

RULES: dict[type, Callable[[Tx, Any], Any]] = {
    commands.Start: runs.start,
    commands.Send: sending.send,
    commands.Cancel: runs.cancel,
    commands.SetAttributes: runs.set_attributes,
    commands.Inspect: runs.inspect,
    requests.Flush: flush.flush,
    requests.Release: ownership.release,
    requests.Take: ownership.take,
    requests.Retake: ownership.retake,
    requests.HandOver: ownership.hand_over,
    requests.RecordHang: ownership.record_hang,
    requests.Renew: ownership.renew,
    requests.Reap: ownership.reap,
    requests.SaveShape: sending.save_shape,
    requests.ExpireHeld: sending.expire_held,
    requests.SetPermits: permits.set_permits,
    requests.Tick: runs.tick,
    requests.WriteStream: streams.write,
    requests.Retry: retry.retry,
    requests.Prune: prune.prune,
}
