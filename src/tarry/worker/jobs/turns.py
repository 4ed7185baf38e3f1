"""Chooses what goes next from some lines: by priority, then groups in turn, then root runs.

Each worker keeps its own place in each round. It only reads, so its choice may be out of date: the
rule that takes the work checks that.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import Literal, NamedTuple

from tarry.model import bounds
from tarry.model.lines import GROUP_END, PAST, PRIORITY_END, ROOT_END
from tarry.store.sql import as_list
from tarry.store.store import Store

_WHOLE = 1000
_NARROWER = {GROUP_END: ROOT_END, ROOT_END: _WHOLE}


class Ends(NamedTuple):
    first: str
    last: str


Lines = Mapping[str, Ends]  # the part of each that is looked at
_Parts = dict[str, dict[str, Ends]]  # by the beginning that their places share


class _Round(NamedTuple):
    after: str
    upto: str  # those who come later wait for the next, or it might never end


class Turns:
    def __init__(self, store: Store, table: Literal["work", "runs"]) -> None:
        self._store, self._table = store, table
        self._rounds: OrderedDict[tuple[object, str], _Round] = OrderedDict()

    async def ends(self, lines: Iterable[str]) -> dict[str, Ends]:
        """Of those that are not empty."""
        rows = await self._store.read(f"ends_of_{self._table}", lines=as_list(lines))
        return {line: Ends(first, last) for line, first, last in rows}

    async def next(self, scope: object, lines: Lines, count: int) -> list[str]:
        """Up to `count` places of the highest priority. `scope` names these lines' rounds."""
        top = min(ends.first for ends in lines.values())[:PRIORITY_END]
        highest = {line: ends for line, ends in lines.items() if ends.first.startswith(top)}
        return await self._choose(scope, highest, top, GROUP_END, count)

    async def _choose(
        self, scope: object, lines: Lines, prefix: str, width: int, count: int
    ) -> list[str]:
        first, last = min(e.first for e in lines.values()), max(e.last for e in lines.values())
        if width == _WHOLE:
            if count == 1 or first == last:
                return [first]
            return [*(await self._hop(lines, prefix, prefix + PAST, width, count))[0]]
        if first[:width] == last[:width]:
            parts, upto = {first[:width]: dict(lines)}, last
        else:
            parts, upto = await self._in_turn(scope, lines, prefix, width, count)
        if not parts:
            return []
        each, more = divmod(count, len(parts))
        self._remember((scope, prefix), _Round([*parts][more - 1], upto[:width]))
        choices = [
            self._choose(scope, part, beginning, _NARROWER[width], each + (number < more))
            for number, (beginning, part) in enumerate(parts.items())
        ]
        if len(choices) == 1 or (width == ROOT_END and count == len(choices)):
            chosen = [await choice for choice in choices]  # these have nothing to read side by side
        else:
            chosen = await asyncio.gather(*choices)
        return [*filter(None, chain.from_iterable(zip_longest(*chosen)))]

    async def _in_turn(
        self, scope: object, lines: Lines, prefix: str, width: int, count: int
    ) -> tuple[_Parts, str]:
        """Those whose turn is next, and where the round ends that the last of them is in."""
        parts: _Parts = {}
        if (begun := self._rounds.get((scope, prefix))) is not None:
            upto = prefix if width == GROUP_END else begun.upto
            if begun.after < begun.upto or width == GROUP_END:
                parts, _ = await self._hop(lines, begun.after + PAST, upto + PAST, width, count)
            if len(parts) == count:
                return parts, begun.upto
        anew, upto = await self._hop(lines, prefix, prefix + PAST, width, count)
        return dict([*(parts | anew).items()][:count]), upto

    async def _hop(
        self, lines: Lines, after: str, before: str, width: int, count: int
    ) -> tuple[_Parts, str]:
        query, where = f"hops_of_{self._table}", {"after": after, "before": before}
        reads = [self._store.read(query, line=x, width=width, most=count, **where) for x in lines]
        found = [await reads[0]] if len(reads) == 1 else await asyncio.gather(*reads)
        parts: _Parts = {}
        upto = ""
        for line, rows in zip(lines, found, strict=True):
            for first, last, last_of_all in rows:
                parts.setdefault(first[:width], {})[line] = Ends(first, last)
                upto = max(upto, last_of_all)
        return dict(sorted(parts.items())[:count]), upto

    def _remember(self, key: tuple[object, str], begun: _Round) -> None:
        self._rounds[key] = begun
        self._rounds.move_to_end(key)
        if len(self._rounds) > bounds.ROUNDS:
            self._rounds.popitem(last=False)
