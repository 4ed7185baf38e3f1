"""Importing the application that APP names."""

import importlib
import importlib.util
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from tarry.errors import UsageError
from tarry.runtime.definitions import Workflows, as_list


def split(app: str) -> tuple[str, str]:
    source, _, name = app.rpartition(":")
    if not source or not name:
        raise UsageError(f"APP is module:name or file.py:name, such as app.py:wf, not {app!r:.80}.")
    if source.endswith(".py") and not os.path.isfile(source):
        raise UsageError(f"There is no file {source}.")
    return source, name


def load(app: str) -> list[Workflows]:
    source, name = split(app)
    is_file = source.endswith(".py")
    try:
        with redirect_stdout(sys.stderr):  # standard output is the command's own
            module = _import_file(Path(source).resolve()) if is_file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {source}: {_cause(error)}") from None
    found = getattr(module, name, None)
    if not isinstance(found, Workflows | list | tuple):
        others = [key for key, value in vars(module).items() if isinstance(value, Workflows)]
        hint = f"Did you mean {source}:{others[0]}?" if others else "It defines none."
        raise UsageError(f"{source} has no tarry.Workflows named {name!r}. {hint}")
    return as_list(found)  # type: ignore[arg-type]


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """As `python FILE` would, but under the file's own name, so that its main block stays out."""
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_app" if path.stem in sys.modules else path.stem  # such as signal.py
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cause(error: BaseException) -> str:
    """The error on one line, with the last place in the application's own modules."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" at {each.filename}:{each.lineno}" for each in frames if each.name == "<module>"]
    if isinstance(error, SyntaxError):
        return f"SyntaxError at {error.filename}:{error.lineno}: {error.msg}"
    return f"{type(error).__name__}{places[-1] if places else ''}: {' '.join(str(error).split())}"
