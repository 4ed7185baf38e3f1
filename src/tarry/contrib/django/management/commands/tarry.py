"""`manage.py tarry ...`: the `tarry` command, with Django set up and its database as the outbox."""

import argparse
import sys
from typing import Any
from urllib.parse import quote, urlencode

from django.core.management.base import BaseCommand
from django.db import connection

from tarry import cli

_SETTINGS = {
    "host": "HOST",
    "port": "PORT",
    "user": "USER",
    "password": "PASSWORD",
    "dbname": "NAME",
}
_DJANGOS_OWN = (
    "isolation_level",
    "server_side_binding",
    "assume_role",
    "pool",
    "prepare_threshold",
)


class Command(BaseCommand):
    help = "Run and operate durable workflows. See `manage.py tarry --help`."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's own parser would take --help, and refuse tarry's options."""
        _run(_without_djangos_options(argv[2:]))

    def handle(self, *args: str, **options: Any) -> None:
        try:
            _run(list(args))
        except SystemExit as exit:
            if exit.code:
                raise


def _without_djangos_options(arguments: list[str]) -> list[str]:
    """`manage.py` has already obeyed them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--settings")
    parser.add_argument("--pythonpath")
    return parser.parse_known_args(arguments)[1]


def _run(arguments: list[str]) -> None:
    ours = {"outboxes": _outboxes()}
    defaults = {
        **dict.fromkeys(("worker", "prune", "delete"), ours),
        "keys": {"rotate": ours},
        "outbox": dict.fromkeys(("refused", "retry", "drop"), ours),
    }
    cli.main(arguments, prog_name=f"{sys.argv[0]} tarry", default_map=defaults)


def _outboxes() -> list[str]:
    settings = connection.settings_dict
    if connection.vendor == "sqlite":
        return [str(settings["NAME"])]
    if connection.vendor != "postgresql":
        return []
    options = {name: settings[key] for name, key in _SETTINGS.items() if settings[key]}
    for name, value in settings["OPTIONS"].items():
        if name not in _DJANGOS_OWN and not callable(value):
            options[name] = int(value) if isinstance(value, bool) else value
    if role := settings["OPTIONS"].get("assume_role"):
        options["role"] = role
    return [f"postgresql://?{urlencode(options, quote_via=quote)}"]
