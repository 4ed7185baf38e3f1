"""The outbox's tables. Undoing this leaves them, as they may have entries."""

from typing import Any

from django.db import migrations

from tarry.store.outbox import tables
from tarry.store.sql import DIALECTS


def create(apps: Any, editor: Any) -> None:
    if (dialect := DIALECTS.get(editor.connection.vendor)) is not None:
        with editor.connection.cursor() as cursor:
            cursor.execute(tables.EXIST[dialect])
            for statement in () if cursor.fetchall() else tables.creating(dialect):
                cursor.execute(statement)


class Migration(migrations.Migration):
    initial = True
    operations = (migrations.RunPython(create, migrations.RunPython.noop),)
