"""The name of the code that a worker runs."""

import importlib.util
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

from tarry.errors import UsageError
from tarry.model import limits
from tarry.runtime import sites
from tarry.runtime.specs import WorkflowSpec

_DIGEST_BYTES = 6
_IMPORT = re.compile(rb"^[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))", re.MULTILINE)


def name_of(given: str | None, workflows: Iterable[WorkflowSpec]) -> str:
    name = os.environ.get("TARRY_BUILD", "").strip() if given is None else given
    if given is None and not name:
        return _digest_of_source(workflows)
    if not (name := limits.check_name("build", name).strip()) or not name.isprintable():
        raise UsageError(f"The build {name!r:.80} must be printable text, and not blank.")
    return name


def _digest_of_source(workflows: Iterable[WorkflowSpec]) -> str:
    """Of the workflows' packages, and of all that those import which is not an installed library.

    It goes by the text, and not by what happens to be loaded, so that every process agrees.
    """
    digests, roots = set(), set()
    for function in (inspect.unwrap(each.function) for each in workflows):
        if found := _roots_of_module(getattr(function, "__globals__", {})):
            roots |= found
        else:
            with suppress(OSError, TypeError):  # a notebook has the source of its cells
                digests.add(inspect.getsource(function).encode())
    unread, looked_up = [*roots], {__name__.partition(".")[0]}
    for root in unread:
        for path in _files_in(root):
            with suppress(OSError):  # such as an editor's dangling link
                status = path.stat()
                digest, imports = _read(path, status.st_mtime_ns, status.st_size)
                digests.add(os.fsencode(path.relative_to(root.parent)) + digest)
                for name in imports - looked_up:
                    looked_up.add(name)
                    more = {each for each in _roots_of(name) if not sites.is_library(f"{each}/")}
                    unread += more - roots
                    roots |= more
    return blake2b(b"".join(sorted(digests)), digest_size=_DIGEST_BYTES).hexdigest()


def _roots_of_module(variables: dict[str, Any]) -> set[Path]:
    if package := variables.get("__package__"):
        return _roots_of(package.partition(".")[0])
    return {Path(variables["__file__"])} if "__file__" in variables else set()


def _roots_of(name: str) -> set[Path]:
    """The file or the folders of a top-level module. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return set()
    if spec is None:
        return set()
    return {*map(Path, spec.submodule_search_locations or [spec.origin or ""] * spec.has_location)}


def _files_in(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, inner, names in os.walk(root):
        inner[:] = [each for each in inner if each.isidentifier() and each != "__pycache__"]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


@lru_cache(maxsize=4096)
def _read(path: Path, *version: int) -> tuple[bytes, frozenset[str]]:
    source = path.read_bytes()
    listed = b",".join(one or several for one, several in _IMPORT.findall(source)).decode()
    imports = frozenset(re.findall(r"(?:^|,) *(\w+)", listed))
    return blake2b(source, digest_size=16).digest(), imports
