import json
from dataclasses import dataclass

import pydantic
import pytest
from pydantic import SecretBytes, SecretStr
from pydantic.alias_generators import to_camel

import tarry
import tarry.testing
from tests.support.waiting import result, until_logged


class Login(tarry.BaseHook, pydantic.BaseModel, alias_generator=to_camel):
    user_name: str = "nobody"
    passwords: list[SecretStr | None] = []


@dataclass
class Unmarked(tarry.BaseHook):
    passwords: list[str]


def logging_in(wf, suffix=""):
    @wf.step
    async def sign(keys: dict[str, SecretBytes]) -> SecretStr:
        return SecretStr("sesame 2")

    @wf.workflow
    async def log_in(first: Login) -> list[Login]:
        await sign({"key" + suffix: SecretBytes(b"sesame 3")})
        hook = Login.wait("login", metadata={"hint": SecretStr("sesame 4")})
        return [first, await hook, await hook]

    return log_in


async def test_json_is_read_under_aliases_and_its_secrets_are_never_shown(
    wf, worker, cli, tmp_path
):
    log_in, given = logging_in(wf), {"userName": "ann", "passwords": ["sesame 1", None]}
    async with worker():
        started = await cli.json("start", cli.app(wf), "log_in", json.dumps({"first": given}))
        run = tarry.get_run(started["run_id"], list[Login])
        await until_logged(run, "hook_created")
        shown = [await cli("hooks"), await cli("hooks", "--json")]
        await cli("resume", "login", json.dumps(given))
        await Unmarked(["sesame 5"]).resume("login")
        assert await result(run) == [Login(**given), Login(**given), Login(passwords=["sesame 5"])]
    shown += [await cli("show", run.run_id), await cli("show", run.run_id, "--json")]
    assert all("sesame" not in each.output for each in shown)
    assert "ann" in shown[-1].output and "**********" in shown[-1].output

    (tmp_path / "runs.jsonl").write_text((await cli("export", run.run_id)).stdout)
    await tarry.testing.replay(wf, tmp_path / "runs.jsonl")
    logging_in(changed := tarry.Workflows(), "s")
    with pytest.raises(tarry.ReplayDivergenceError, match=r"'key': '\*+'") as diverged:
        await tarry.testing.replay(changed, tmp_path / "runs.jsonl")
    assert "sesame" not in str(diverged.value)
    assert log_in.name in await cli.refusal(
        "start", cli.app(wf), "log_in", '{"first": {"name": 1}}'
    )


async def test_a_secret_in_json_is_masked_though_the_run_never_takes_it(wf, store, cli):
    log_in = logging_in(wf)
    async with tarry.Worker(wf, store):
        await until_logged(run := await tarry.start(log_in, Login()), "hook_created")
    await cli("resume", "login", '{"passwords": ["sesame"]}')
    await cli("terminate", run.run_id)
    shown = (await cli("show", run.run_id)).output
    assert "hook_received" in shown and "sesame" not in shown
