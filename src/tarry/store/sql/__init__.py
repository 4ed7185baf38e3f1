"""The SQL in this folder, in each store's dialect and for each format.

From format 2 on, a table's real name ends in its format, as in `runs_v2`, and each migration
renames them all. A process of an older release that is still open then finds none of its tables,
so it fails at its next call and writes nothing. The SQL here leaves that ending out.
"""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_type_hints

from msgspec import json

from tarry.errors import StoreError
from tarry.model.events import FORMAT
from tarry.store.rows import TABLES, Row

Dialect = Literal["sqlite", "postgres"]
# By the names that Django and SQLAlchemy give them.
DIALECTS: dict[str, Dialect] = {"postgresql": "postgres", "sqlite": "sqlite"}
PARAMETER = re.compile(r"(?<![:\w]):([a-z_]+)")
_FOLDER = Path(__file__).parent
_SPELLINGS = {
    "sqlite": {
        "tarry.": "",
        ' COLLATE "C"': "",
        " BYTEA": " BLOB",
        "NOW_IN_SECONDS": "strftime('%s', 'now')",
    },
    "postgres": {
        " WITHOUT ROWID": "",
        "json_each(": "json_array_elements_text(",
        "NOW_IN_SECONDS": "date_part('epoch', now())::bigint",
    },
}


class Query(NamedTuple):
    text: str
    parameters: list[str]


def table_name(table: str, format: int = FORMAT) -> str:
    return table if format == 1 else f"{table}_v{format}"


def in_dialect(text: str, dialect: Dialect, format: int = FORMAT) -> str:
    text = re.sub(r"^\s*--.*\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"(?<=\btarry\.)\w+", lambda table: table_name(table[0], format), text)
    for portable, own in _SPELLINGS[dialect].items():
        text = text.replace(portable, own)
    return text


@cache
def queries(dialect: Dialect, format: int = FORMAT) -> dict[str, Query]:
    found = {}
    for path in sorted(_FOLDER.glob("*.sql")):
        for section in path.read_text("utf-8").split("-- name: ")[1:]:
            title, _, text = section.partition("\n")
            name, _, only = title.partition(".")
            if only in ("", dialect):
                found[name] = numbered(in_dialect(text, dialect, format), dialect)
    for table in TABLES:
        text = in_dialect(_page_of(table), dialect, format)
        found[f"page_of_{table.table}"] = numbered(text, dialect)
        last = ", ".join(f"{column} DESC" for column in table.__struct_fields__[: table.key_width])
        text = f"SELECT * FROM tarry.{table.table} ORDER BY {last} LIMIT 1"
        found[f"last_of_{table.table}"] = Query(in_dialect(text, dialect, format), [])
    return found


def _page_of(table: type[Row]) -> str:
    key = table.__struct_fields__[: table.key_width]
    columns, after = ", ".join(key), ", ".join(f":after_{column}" for column in key)
    hints = get_type_hints(table)
    blobs = [each for each in table.__struct_fields__ if hints[each] in (bytes, bytes | None)]
    size = " + ".join(["0", *(f"coalesce(length({column}), 0)" for column in blobs)])
    return page("*", table.table, f"({columns}) > ({after})", key=columns, size=size)


def page(columns: str, table: str, which: str, *, key: str, size: str) -> str:
    """At most `:limit` rows in the order of their keys, up to the first that reaches `:bytes`."""
    rows = f"FROM tarry.{table} WHERE {which} ORDER BY {key}"
    return f"""
        SELECT {columns} {rows} LIMIT (
            SELECT count(*) FROM (
                SELECT sum(row_size) OVER (ORDER BY {key}) - row_size AS bytes_before
                FROM (SELECT {key}, {size} AS row_size {rows} LIMIT :limit) AS sizes
            ) AS page WHERE bytes_before < CAST(:bytes AS BIGINT)
        )
    """


@cache
def numbered(text: str, dialect: Dialect) -> Query:
    names = list(dict.fromkeys(PARAMETER.findall(text)))
    mark = "?" if dialect == "sqlite" else "$"
    return Query(PARAMETER.sub(lambda m: f"{mark}{names.index(m[1]) + 1}", text).strip(), names)


def migration(dialect: Dialect, since: int, upto: int = FORMAT) -> list[str]:
    """The statements that bring a store from one format to another. A blank one has format 0."""
    statements: list[str] = []
    tables: list[str] = []
    for format, path in enumerate(sorted(_FOLDER.glob("migrations/*.sql"))[:upto], 1):
        script = path.read_text("utf-8")
        if format > since:
            for table in tables:
                old = in_dialect(f"tarry.{table}", dialect, format - 1)
                statements.append(f"ALTER TABLE {old} RENAME TO {table_name(table, format)}")
            statements += filter(str.strip, in_dialect(script, dialect, format).split(";"))
        tables += re.findall(r"CREATE TABLE tarry\.(\w+)", script)
    return statements


def as_list(items: Iterable[Any]) -> str:
    """For `json_each`. A SQL_ASCII database cannot read the escapes of `json.dumps`."""
    return json.encode([*items]).decode()


def check_not_newer(name: str, format: int) -> None:
    if format > FORMAT:
        raise StoreError(
            f"{name} has format {format}, from a newer release of tarry; "
            f"this release reads up to format {FORMAT}. Upgrade tarry."
        )
