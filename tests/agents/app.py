"""What a worker's process runs. It notes each model request and tool call in a file."""

import os
from pathlib import Path

import tarry
from tests.agents.kits import KITS


def release(kit, instructions, folder):
    wf = tarry.Workflows()

    def note(text):
        with (Path(folder) / "calls").open("a") as calls:
            print(text, file=calls)

    def lookup(order: int) -> str:
        note("lookup")
        return f"order {order} cost 30"

    async def refund(cents: int) -> str:
        note("refund")
        return f"refunded {cents}"

    answer = KITS[kit].build([lookup], [refund], instructions, note)

    @wf.workflow
    async def support(prompt: str) -> str:
        return await answer(prompt)

    return wf


if "AGENT_KIT" in os.environ:
    wf = release(os.environ["AGENT_KIT"], "Be brief.", os.environ["AGENT_FOLDER"])
