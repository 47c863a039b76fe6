"""The same rules hold in all four ways to compose. In each, `outer` hands work to `inner`."""

import pytest

from reyn.testing import ScriptedModel, delegate, phase_output, tool
from tests.support.sharing import last, served, skill
from tests.support.team import assert_sound, events, project

pytestmark = pytest.mark.anyio
TEXT = ("user_message", {"text": "go"})
WRITE = {"path": "out.txt", "content": "x"}
MAY_WRITE = {"file.write": [{"path": "out.txt", "scope": "just_path"}]}


class Embedded:
    refusal, why = "validation_error", "not an exit"

    def __init__(self, root):
        self.root = root
        skill(root, "inner", ops=["file"], permissions=MAY_WRITE)
        self.write_outer()

    def write_outer(self):
        skill(self.root, "outer", graph={"work": ["@inner"], "@inner": []}, permissions=MAY_WRITE)

    def hand_over(self, name):
        return phase_output("transition", *TEXT, to=f"@{name}")

    async def go(self, names, inner):
        """`outer` tries each name in turn. `inner` writes a file and ends, or else fails."""
        finish = phase_output("finish", *TEXT)
        writing = [phase_output("act", ops=[{"kind": "file", "op": "write", **WRITE}]), finish]
        script = {
            "outer.work": [*map(self.hand_over, names), finish],
            "inner.work": writing if inner == "writes" else [],
        }
        async with served(self.root, ScriptedModel(script)) as (_, fleet):
            await fleet.wait(await fleet.start("outer", "go", interactive=False))

    def logged(self):
        found = events(self.root, "skill_started", "skill_completed", "skill_failed")
        return [event["type"].removeprefix("skill_") for event in found if event["skill"] == "inner"]


class RunSkill(Embedded):
    refusal, why = "run_skill_completed", "there is no skill"

    def write_outer(self):
        skill(self.root, "outer", ops=["run_skill"], permissions=MAY_WRITE)

    def hand_over(self, name):
        return phase_output("act", ops=[{"kind": "run_skill", "skill": name, "input": "go"}])


class Delegation:
    refusal, why = "choice_refused", "there is no action"

    def __init__(self, root):
        self.root = root

    def script(self, inner):
        return {"inner": [tool("write_file", **WRITE), last] if inner == "writes" else []}

    async def go(self, names, inner):
        script = self.script(inner) | {"outer": [*(delegate(name, "go") for name in names), "done"]}
        async with served(self.root, ScriptedModel(script)) as (_, fleet):
            await fleet.wait(await fleet.send("outer", "go", interactive=False))

    def logged(self):
        sent = events(self.root, "agent_message_sent")
        return [
            "started" if e["kind"] == "request" else "failed" if e["error"] else "completed" for e in sent
        ]


class Mcp(Delegation):
    refusal, why = "mcp_request_failed", "there is no agent"

    async def go(self, names, inner):
        async with served(self.root, ScriptedModel(self.script(inner))) as (client, _):
            for name in names:
                await client.call_tool("send_to_agent", {"agent_name": name, "message": "go"})

    def logged(self):
        found = events(self.root, "mcp_request_started", "mcp_request_completed", "mcp_request_failed")
        return [event["type"].removeprefix("mcp_request_") for event in found if event["agent"] == "inner"]


@pytest.fixture(params=[Embedded, RunSkill, Delegation, Mcp])
def way(request, tmp_path):
    project(tmp_path, "outer", "inner", permissions={"file.write": "allow"})
    yield request.param(tmp_path)
    assert_sound(tmp_path)


async def test_a_choice_outside_the_catalogue_is_refused_and_a_listed_one_is_logged(way):
    await way.go(["invented", "inner"], "writes")
    refused = events(way.root, way.refusal)[0]
    assert way.why in str(refused) and "inner" in str(refused)  # it lists the valid choices
    assert way.logged() == ["started", "completed"]
    assert (way.root / "out.txt").read_text() == "x"


async def test_a_failure_is_logged(way):
    await way.go(["inner"], "fails")
    assert way.logged() == ["started", "failed"]


async def test_a_denied_op_stays_denied(way):
    project(way.root, permissions={"file.write": "deny"})
    await way.go(["inner"], "writes")
    assert way.logged() == ["started", "completed"]
    assert len(events(way.root, "permission_denied")) == 1
    assert not (way.root / "out.txt").exists()
