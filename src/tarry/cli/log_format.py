"""The logging set-up of `tarry worker`: one format for tarry, structlog and standard logging."""

import logging
import os
import sys
from collections.abc import MutableMapping
from typing import Any, TextIO

from tarry.cli import output


def configure(log_format: str | None, level: str) -> None:
    """Without a format, a set-up that the application made at import stays."""
    import structlog
    from structlog import dev, processors, stdlib

    before: list[Any] = [
        structlog.contextvars.merge_contextvars,
        processors.add_log_level,
        processors.TimeStamper(fmt="iso"),
    ]
    # structlog's richer tracebacks show local variables, which hold payloads and secrets.
    render: list[Any] = [processors.format_exc_info, processors.JSONRenderer()]
    if log_format != "json":
        colours = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        console = dev.ConsoleRenderer(colors=colours, exception_formatter=_plain_traceback)
        render = [_escape, console]
    if log_format is not None or not structlog.is_configured():
        structlog.configure(
            processors=[*before, *render],
            wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        )
    handler = logging.StreamHandler()
    handler.setFormatter(
        stdlib.ProcessorFormatter(
            foreign_pre_chain=[*before, stdlib.add_logger_name],
            processors=[stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=log_format is not None)
    logging.getLogger("aiosqlite").setLevel(logging.WARNING)  # below that it quotes its calls


def _escape(logger: Any, method: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    fields["event"] = str(fields.get("event"))
    return {
        output.escape(key): output.escape(value) if isinstance(value, str) else value
        for key, value in fields.items()
    }


def _plain_traceback(into: TextIO, exc_info: Any) -> None:
    for text in output.escape_lines(logging.Formatter().formatException(exc_info)):
        into.write(f"\n    {text}")
