"""Against the official TypeScript client and a real server, which `make test-node` installs."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from reyn import Fleet
from reyn.testing import ScriptedModel, action, phase_output
from tests.support.sharing import REYN, SYNTHESIS, http_server, last, skill, three_agents
from tests.support.team import events, project, reyn, write

pytestmark = pytest.mark.node
NODE = Path(__file__).parents[1] / "node"
FILESYSTEM = NODE / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"


def run_client(mode, target, token):
    command = ["node", NODE / "client.mjs", mode, *target]
    return subprocess.run(
        command, env=os.environ | {"TOKEN": token}, capture_output=True, text=True, timeout=100
    )


@pytest.mark.parametrize(("mode", "protocol"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_typescript_client_gets_a_synthesis_of_three_agents(tmp_path, transport, mode, protocol):
    with three_agents(tmp_path), ExitStack() as stack:
        target = [*REYN, "--project", tmp_path, "mcp", "serve"]
        if transport == "http":
            target = [stack.enter_context(http_server(tmp_path, token="right-token"))[1]]
            wrong = run_client(mode, target, "wrong-token")
            assert wrong.returncode and "401" in wrong.stderr
        done = run_client(mode, target, "right-token")
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["protocol"], seen["errors"], len(seen["tools"])) == (protocol, [], 5)
    assert {"name": "lead", "role": "You are lead."} in seen["agents"]
    assert (seen["answer"]["reply"], seen["answer"]["partial"]) == (SYNTHESIS, False)
    assert seen["answer"]["chain_id"] in seen["progress"][0]
    assert {e["to_agent"] for e in events(tmp_path, "agent_message_sent")} == {"lead", "tea", "coffee"}


def test_an_agent_and_a_skill_use_the_filesystem_server_and_replay_without_it(tmp_path):
    root, shelf, entry = tmp_path / "project", tmp_path / "shelf", tmp_path / "server.js"
    poem, copy = write(shelf, "poem.txt", "the kettle sings"), shelf / "copy.txt"
    entry.symlink_to(FILESYSTEM)
    servers = {"files": {"command": "node", "args": [str(entry), str(shelf)]}}
    project(root, "a", mcp={"servers": servers}, permissions={"mcp": "allow"})
    skill(root, "scribe", ops=["mcp"], permissions={"mcp": ["files"]})
    op = {
        "kind": "mcp",
        "server": "files",
        "tool": "write_file",
        "args": {"path": str(copy), "content": "copied"},
    }
    script = {
        "a": [action("mcp__files__read_text_file", path=str(poem)), last],
        "scribe.work": [
            phase_output("act", ops=[op]),
            phase_output("finish", "user_message", {"text": "done"}),
        ],
    }
    with Fleet.open(root, model=ScriptedModel(script)) as fleet:
        assert "the kettle sings" in fleet.ask("a", "read the poem").text
        assert fleet.run("scribe", "go").data == {"text": "done"}
    assert copy.read_text() == "copied" and len(events(root, "mcp_completed")) == 2

    for path in (entry, poem, copy):
        path.unlink()
    replayed = reyn(root, "replay", "--json")
    assert replayed.returncode == 0, replayed.stderr
    assert json.loads(replayed.stdout)["identical"] is True
    assert not copy.exists()
