"""Looks and checked writes on the database in memory, with a version for each row."""

import sqlite3

from tarry.model import bounds
from tarry.store.rows import MailRow, RunRow, TokenRow
from tarry.store.sqlite import statements
from tarry.store.tx.operations import Load, Seen


class Versions:
    def __init__(self, database):
        self._database = database
        self._commits = 0
        self._written_by = {}

    def note(self, writes):
        self._commits += 1
        for write in writes:
            for row in write.rows:
                self._written_by[write.table.table, write.table.key_of(row)] = self._commits
        return self._commits

    def _load(self, load, now=None):
        rows = statements._load(self._database, load, now)
        if load.at_most_bytes is not None:
            rows = [row[:-1] for row in rows]
        return [(*row, self._written_by[load.table.table, load.table.key_of(row)]) for row in rows]

    def look(self, look, now):
        found, beside = [self._load(load, now) for load in look.loads], {}
        for load, rows in zip(look.loads, found, strict=True):
            if (load.table, load.column) == (TokenRow, None):
                hooks = [TokenRow(*row[:-1]) for row in rows]
                run_ids = [*dict.fromkeys(hook.run_id for hook in hooks if hook.live)]
                beside[RunRow] = self._load(Load(RunRow, None, run_ids))
            elif (load.table, load.column) == (RunRow, None):
                runs = [RunRow(*row[:-1]) for row in rows]
                small = [run for run in runs if run.mail_bytes <= bounds.MAIL_BESIDE_BYTES]
                own = [run.id for run in small if run.owner == look.worker]
                beside[MailRow] = self._load(Load(MailRow, "run_id", own))
        return Seen(found, beside)

    def is_as_read(self, asked, now):
        for table, versions in asked.versions.items():
            rows = self._load(Load(table, None, [*versions]))
            if dict.fromkeys(versions) | {table.key_of(row): row[-1] for row in rows} != versions:
                return False
        return now < asked.good_until

    def write(self, asked, now):
        if not self.is_as_read(asked, now):
            return None
        execute = self._database.execute
        execute("BEGIN")
        try:
            statements._write(execute, asked.writes)
        except sqlite3.IntegrityError:  # another writer has added the same row
            self._database.rollback()
            return None
        execute("COMMIT")
        return self.note(asked.writes)
