"""The `tarry` command. Exit codes: 0 for done, 1 for bad news, 2 for a request that was refused."""

import sys
from typing import Any, NoReturn

import click

from tarry.cli import (
    acting,
    checking,
    copying,
    developing,
    inspecting,
    keys,
    limits,
    migrating,
    outboxes,
    output,
    removing,
    schedules,
    serving,
    showing,
    starting,
)
from tarry.errors import TarryError

_REFUSED = 2
_INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *args: Any, **settings: Any) -> NoReturn:
        """Gives a user's mistake one line, where click would print the usage as well."""
        settings["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **settings) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
        except click.ClickException as error:
            output.error(error.format_message())
        except TarryError as error:
            output.error(str(error))
        except click.Abort:
            sys.exit(_INTERRUPTED)
        sys.exit(_REFUSED)


@click.group(
    cls=_Commands,
    commands=[
        developing.dev,
        serving.worker,
        serving.ui,
        starting.start,
        starting.resume,
        showing.show,
        inspecting.runs,
        inspecting.hooks,
        inspecting.health,
        inspecting.export,
        acting.cancel,
        acting.terminate,
        acting.retry,
        acting.pause,
        acting.unpause,
        acting.rewind,
        removing.delete,
        removing.prune,
        schedules.schedules,
        schedules.schedule,
        limits.limits,
        limits.limit,
        checking.check,
        migrating.migrate,
        copying.copy,
        keys.keys,
        outboxes.outbox,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="tarry", prog_name="tarry")
def main() -> None:
    """Run and operate durable workflows.

    APP is module:name or file.py:name. RUN is a run's id, or a unique start of it. JSON is the
    text itself, @FILE, or - for standard input.
    """
