import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from reyn.errors import ReynError
from reyn.project.endpoints import McpEndpoint

SERVER = str(Path(__file__).parents[2] / "support" / "mcp_server.py")


def stdio(name, **fields):
    return McpEndpoint(sys.executable, ("-P", SERVER, name), **fields)


def call(project, tool, server="s", agent_id="reyn", **args):
    return project.do("mcp", server=server, tool=tool, args=args, agent_id=agent_id)


async def gone(pid):
    while True:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return await asyncio.sleep(0.1)  # a few turns of the loop, to read the end of its output
        await asyncio.sleep(0.01)


@pytest.fixture
def http(project):
    """The address of a port, and a function that starts or restarts a server on it."""
    servers = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def stop():
            for server in servers:
                server.kill()
                server.wait()

        def start(name):
            stop()
            argv = [sys.executable, "-P", SERVER, name, str(listener.fileno())]
            servers.append(subprocess.Popen(argv, pass_fds=[listener.fileno()], cwd=project.root))

        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", start
    stop()


def test_stdio_servers_are_listed_called_and_stopped(project, monkeypatch, capfd):
    monkeypatch.setenv("TOKEN", "t0ken-t0ken")
    monkeypatch.setenv("OTHER_KEY", "hush")
    project.configure(
        mcp_servers={"s": stdio("one", env={"KEY": "${TOKEN}"}), "t": stdio("two")}, secrets=["t0ken-t0ken"]
    )

    async def about(servers):
        jobs = [project.job("mcp", server=server, tool="about") for server in servers]
        return [result.value["data"] for result in await asyncio.gather(*map(project.ops, jobs))]

    one, same, two = project.wait(about("sst"))
    assert (one["name"], two["name"], same["pid"]) == ("one", "two", one["pid"])
    assert (one["cwd"], one["env"]["KEY"]) == (str(project.root), "[redacted]")
    assert "OTHER_KEY" not in one["env"]

    tools = project.wait(project.ops.mcp_tools("s")).tools
    assert [tool.name for tool in tools] == ["about", "echo", "fail", "die", "hang", "big", "picture"]
    assert call(project, "echo", text="é\0").value == {"text": "é\0"}
    assert call(project, "picture").value == {"text": "[image/png, not shown]"}
    assert call(project, "big").value["cut"]["text"]["characters"] == 5_000_000
    failed = call(project, "fail")
    assert (failed.error, failed.message) == ("tool_error", "it went wrong")

    with pytest.raises(TimeoutError):
        project.wait(asyncio.wait_for(project.ops(project.job("mcp", server="s", tool="hang")), 0.1))
    assert project.wait(about("s"))[0]["pid"] == one["pid"]

    project.wait(project.ops.close())
    with pytest.raises(ProcessLookupError):
        os.kill(one["pid"], 0)
    assert capfd.readouterr() == ("", "")


def test_a_server_that_dies_in_a_call_or_while_idle_is_started_again(project):
    project.configure(mcp_servers={"s": stdio("one", timeout_seconds=3000)})
    died = call(project, "die")
    assert died.error == "mcp_unavailable"
    assert "out of cheese" in died.message
    pid = call(project, "about").value["data"]["pid"]
    os.kill(pid, signal.SIGKILL)
    project.wait(gone(pid))
    assert call(project, "about").value["data"]["pid"] != pid


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [
        (McpEndpoint("./no-such-server"), "no-such-server"),
        (McpEndpoint("sh", ("-c", "echo bad key $0 >&2", "${TOKEN}")), r"bad key \${TOKEN}"),
        (McpEndpoint("${NOT_SET_ANYWHERE}"), "export NOT_SET_ANYWHERE"),
        (McpEndpoint("sh", ("-c", "cat >/dev/null"), timeout_seconds=0.2), "timeout_seconds"),
    ],
)
def test_a_server_that_does_not_start_is_explained(project, monkeypatch, endpoint, cause):
    monkeypatch.setenv("TOKEN", "hush")
    project.configure(mcp_servers={"s": endpoint})
    with pytest.raises(ReynError, match=cause):
        project.wait(project.ops.mcp_tools("s"))
    assert call(project, "echo", server="other").message.endswith("It has: s.")


@pytest.mark.parametrize("protocol", ["modern", "legacy"])
def test_every_http_request_names_the_agent_and_a_restart_is_survived(project, http, protocol):
    url, start = http
    start(protocol)
    agent_id = "reyn/é\r\nX-Evil: 1"
    right = McpEndpoint(url=url, headers={"Authorization": "Bearer right"}, timeout_seconds=3000)
    project.configure(mcp_servers={"s": right, "wrong": McpEndpoint(url=url)}, agent_id=agent_id)

    assert len(project.wait(project.ops.mcp_tools("s")).tools) == 7
    assert call(project, "big", agent_id=agent_id).value["cut"]["text"]["characters"] == 5_000_000
    assert "HTTP 401" in call(project, "echo", "wrong", agent_id).message
    start(protocol)
    assert call(project, "echo", agent_id=agent_id, text="again").value == {"text": "again"}
    assert call(project, "die", agent_id=agent_id).error == "mcp_unavailable"

    requests = [json.loads(line) for line in (project.root / "requests.jsonl").read_text().splitlines()]
    assert {headers["x-reyn-agent-id"] for headers in requests} == {"reyn/%C3%A9%0D%0AX-Evil:%201"}
    assert any("mcp-session-id" in headers for headers in requests) == (protocol == "legacy")
