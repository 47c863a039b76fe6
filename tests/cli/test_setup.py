import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from reyn.cli import cli
from reyn.project.config import TEMPLATE
from tests.support.model_server import ModelServer
from tests.support.served import echo, served
from tests.support.team import write

# Runs the command, and fails it if it reaches for the network or for litellm.
WATCHED = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto") or (
        event == "import" and arguments[0] == "litellm"
    ):
        print(event, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(watch)
from reyn.cli import main
main()
"""


def run(root, *args):
    return CliRunner().invoke(cli, ["--project", str(root), *args])


def problems(root):
    done = run(root, "doctor", "--json")
    report = json.loads(done.stdout)
    assert report["ok"] == (done.exit_code == 0)
    return {check["name"]: check["detail"] for check in report["checks"] if check["status"] == "error"}


def test_init_writes_the_template_and_never_overwrites(tmp_path):
    assert run(tmp_path / "new", "init").exit_code == 0
    assert (tmp_path / "new" / "reyn.yaml").read_text() == TEMPLATE
    write(tmp_path, "new/reyn.yaml", "model: mine/x")
    assert "left as it is" in run(tmp_path / "new", "init").stdout
    assert (tmp_path / "new" / "reyn.yaml").read_text() == "model: mine/x"


def test_init_inside_a_project_makes_a_project_here(tmp_path, monkeypatch):
    write(tmp_path, "reyn.yaml", "")
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    CliRunner().invoke(cli, ["init"])
    assert (tmp_path / "inner" / "reyn.yaml").exists()


def test_doctor_passes_a_sound_project_with_no_call_and_no_write(tmp_path):
    with ModelServer(echo) as server:
        assert problems(served(tmp_path, server)) == {}
    assert server.requests == [] and [path.name for path in tmp_path.iterdir()] == ["reyn.yaml"]


def test_doctor_reports_every_problem_at_once(tmp_path, monkeypatch):
    monkeypatch.delenv("TEAM_KEY", raising=False)
    with ModelServer(echo) as server:
        served(tmp_path, server)
        for _ in range(2):
            run(tmp_path, "chat", "-m", "hello")
        mcp = {"servers": {"files": {"command": "no-such-program"}}}
        served(tmp_path, server, model={"api_key_env": "TEAM_KEY"}, mcp=mcp)
    write(tmp_path, "skills/odd/skill.md", "no front matter")
    [segment] = (tmp_path / ".reyn" / "wal").glob("*.wal")
    with segment.open("r+b") as file:
        file.seek(500)
        file.write(bytes(200))
    found = problems(tmp_path)
    assert found.keys() == {"model", "keys", "log", "skills", "mcp"}
    assert "TEAM_KEY" in found["keys"] and segment.name in found["log"] and "odd" in found["skills"]


def test_doctor_names_a_key_and_never_shows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "very-secret-value")
    with ModelServer(echo) as server:
        printed = run(served(tmp_path, server, model={"api_key_env": "TEAM_KEY"}), "doctor").output
    assert "TEAM_KEY" in printed and "very-secret-value" not in printed


@pytest.mark.parametrize(
    ("args", "code"), [(["--help"], 0), (["agent", "list"], 0), (["replay"], 0), (["chat", "-m", "a"], 99)]
)
def test_commands_that_read_neither_connect_nor_import_litellm(tmp_path, args, code):
    with ModelServer(echo) as server:
        assert run(served(tmp_path, server, "a"), "chat", "-m", "hello").exit_code == 0
        done = subprocess.run([sys.executable, "-c", WATCHED, *args], cwd=tmp_path, capture_output=True)
    assert done.returncode == code, done.stderr
