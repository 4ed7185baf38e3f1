"""The SQL in this folder, in each store's dialect."""

import re
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from tarry.errors import StoreError

Dialect = Literal["sqlite", "postgres"]
_FOLDER = Path(__file__).parent
_SPELLINGS = {
    "sqlite": {"tarry.": "", ' COLLATE "C"': "", " BYTEA": " BLOB"},
    "postgres": {" WITHOUT ROWID": "", "json_each(": "json_array_elements_text("},
}


class Query(NamedTuple):
    text: str
    parameters: list[str]


def _in_dialect(text: str, dialect: Dialect) -> str:
    text = re.sub(r"^\s*--.*\n", "", text, flags=re.MULTILINE)
    for portable, own in _SPELLINGS[dialect].items():
        text = text.replace(portable, own)
    return text


@cache
def queries(dialect: Dialect) -> dict[str, Query]:
    found = {}
    for path in sorted(_FOLDER.glob("*.sql")):
        for section in path.read_text("utf-8").split("-- name: ")[1:]:
            title, _, text = section.partition("\n")
            name, _, only = title.partition(".")
            if only in ("", dialect):
                found[name] = _number_parameters(_in_dialect(text, dialect), dialect)
    return found


def _number_parameters(text: str, dialect: Dialect) -> Query:
    pattern = re.compile(r"(?<![:\w]):([a-z_]+)")
    names = list(dict.fromkeys(pattern.findall(text)))
    mark = "?" if dialect == "sqlite" else "$"
    return Query(pattern.sub(lambda m: f"{mark}{names.index(m[1]) + 1}", text).strip(), names)


def migrations(dialect: Dialect) -> list[list[str]]:
    """The statements that lead to each version of the schema, from version 1."""
    paths = sorted(_FOLDER.glob("migrations/*.sql"))
    scripts = [_in_dialect(path.read_text("utf-8"), dialect) for path in paths]
    return [[each for each in script.split(";") if each.strip()] for script in scripts]


def check_version(name: str, version: int, known: int) -> None:
    if version > known:
        raise StoreError(
            f"{name} has format {version}, from a newer release of tarry; "
            f"this release reads up to format {known}. Upgrade tarry."
        )
