"""The job that tells the store each workflow's parameters, for the web page's form."""

from collections.abc import Mapping
from typing import Any

import anyio

from tarry.codec import shapes
from tarry.runtime.definitions import Workflow
from tarry.store.rules.names import Describe
from tarry.store.store import Store


async def publish(store: Store, workflows: Mapping[str, Workflow[..., Any]]) -> None:
    stored: dict[str, str] = dict(await store.read("signatures"))
    changed = {}
    for name, workflow in [*workflows.items()]:
        await anyio.lowlevel.checkpoint()
        if (schema := shapes.of_parameters(workflow.signature)) != stored.get(name):
            changed[name] = schema
    if changed:
        await store.call(Describe(changed))
