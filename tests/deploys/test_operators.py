"""What the commands and the page say of a held run, and do to it."""

import tarry
from tests.support.composing import Note
from tests.support.deploys import parked, release, texts
from tests.support.page import MARKUP, Html, mounted
from tests.support.waiting import result, until_status

steps = tarry.Workflows()


@steps.step
async def audit() -> None: ...


async def old():
    return await texts(1)


async def new():
    await audit()
    return await old()


async def test_commands_say_what_diverged_between_which_builds_and_what_to_do(deploy, cli):
    run = await parked(deploy, release(old))
    async with deploy(release(new), "v2"):
        await Note("kept").resume("t")
        await until_status(run, "stalled")
        for ran in (await cli("show", run.run_id), await cli("health", code=1)):
            assert "the code now calls audit(…)" in ran.stdout
            assert "Build v1 last advanced it, and build v2 cannot" in ran.stdout
            assert f"tarry rewind {run.run_id} 2" in ran.stdout
            assert "timer" not in ran.stdout
        assert (await cli.json("health", code=1))["backlog"][0]["due"] == 0
        assert "ReplayDivergenceError" in (await cli("runs", "--status", "stalled")).stdout
        await cli("retry", run.run_id)
        await cli("pause", run.run_id, "--reason", "looking\x1b into it")
        assert "looking\\x1b into it" in (await cli("show", run.run_id)).stdout
        await cli("health")
        await cli("unpause", run.run_id)
        await until_status(run, "stalled")
        assert "no event 9" in await cli.refusal("rewind", run.run_id, "9")
        await cli("rewind", run.run_id, "2")
        assert await result(run) == ["kept"]
        assert "force" in (await cli("rewind", run.run_id, "2", code=1)).stderr


async def test_runs_are_listed_by_time_and_parent(deploy, cli):
    run = await parked(deploy, release(old))
    for since in ("1h", "2 hours ago", "2001-02-03", "2001-02-03 04:05:06Z"):
        assert len(await cli.json("runs", "--since", since)) == 1
        assert await cli.json("runs", "--until", since) == []
    assert await cli.json("runs", "--parent", run.run_id[:12]) == []
    assert "is no time" in await cli.refusal("runs", "--since", "30")


async def test_check_reports_a_slip_at_the_end_of_a_log(deploy, cli):
    async def typo():
        await Note.wait("t").get_conflict()
        return Note().txet

    await parked(deploy, release(old))
    assert "would stall" in (await cli("check", cli.app(release(typo)), code=1)).stdout


async def test_the_page_explains_a_stall_and_pauses_and_rewinds(deploy):
    run = await parked(deploy, release(old))
    here = f"/runs/{run.run_id}"
    async with deploy(release(new), MARKUP), mounted() as http:
        await Note("kept").resume("t")
        await until_status(run, "stalled")
        for path in ("/", here):
            response = await http.get(path)
            assert "the code now calls audit" in Html(response).text
            assert f"build {MARKUP} cannot go on" in Html(response).text
            assert "<script>injected" not in response.text
        assert "ReplayDivergenceError" in Html(await http.get("/runs")).text
        await http.post(f"{here}/pause", data={"reason": "an audit"})
        assert "an audit" in Html(await http.get(here)).text
        await http.post(f"{here}/unpause")
        await until_status(run, "stalled")
        form = {"seq": " 2 ", "log": "0"}
        assert (await http.post(f"{here}/rewind", data=form)).status_code == 303
        assert await result(run) == ["kept"]
        assert (await http.post(f"{here}/rewind", data=form)).status_code == 409
        assert "run_rewound" in Html(await http.get(here)).text
