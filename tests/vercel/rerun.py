"""Runs the programs beside this file on vercel-workflow, with nothing changed but the import.

Usage, in an environment that has vercel-workflow: python tests/vercel/rerun.py [PROGRAM...]
"""

import asyncio
import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

SECONDS_EACH = 60


def copy_with_import_changed(package):
    package.mkdir()
    (package / "__init__.py").touch()
    for name in ("flows.py", "programs.py"):
        source = Path(__file__).with_name(name).read_text()
        changed = source.replace("import tarry as workflow", "from vercel import workflow")
        (package / name).write_text(changed)


async def count_differences(programs, names):
    from vercel.workflow._internal.world import get_world

    differences = 0
    try:
        for name in names or programs:
            program, expected = programs[name]
            try:
                async with asyncio.timeout(SECONDS_EACH):
                    seen = await program()
            except Exception as error:
                seen = error
            differences += seen != expected
            print(name, "same" if seen == expected else f"DIFFERS: {seen!r}", flush=True)
    finally:
        await get_world().aclose()
    return differences


def main():
    del sys.path[0]
    if importlib.util.find_spec("vercel") is None:
        sys.exit("vercel-workflow is not installed: pip install vercel-workflow")
    with tempfile.TemporaryDirectory() as folder:
        copy_with_import_changed(Path(folder, "on_vercel"))
        sys.path.insert(0, folder)
        os.environ["WORKFLOW_TARGET_WORLD"] = "local"
        os.environ["WORKFLOW_LOCAL_DATA_DIR"] = str(Path(folder, "data"))
        os.environ.pop("VERCEL_QUEUE_BASE_URL", None)
        programs = importlib.import_module("on_vercel.programs").PROGRAMS
        sys.exit(1 if asyncio.run(count_differences(programs, sys.argv[1:])) else 0)


if __name__ == "__main__":
    main()
