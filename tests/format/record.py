"""Records a small project for the present format: `python -m tests.format.record tests/format/vN`.

A recording is never made again once its format is released: it stands for what users have stored.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from reyn import Fleet
from reyn.testing import ScriptedModel, action, delegate, phase_output, tool
from tests.support.team import project

SCRIPT = {
    "lead": [
        [
            tool("spawn_agent", name="kid", role="Helps."),
            tool("create_topology", name="pair", kind="team", members=["lead", "kid"], leader="lead"),
            tool("remember", name="tea", description="A drink", text="お茶 🍵", layer="shared"),
            tool("write_file", path="out.txt", content="kept"),
            delegate("kid", "one"),
            delegate("peer", "two"),
            action("skill__summarize", text="A long text."),
        ],
        "All three answered.",
        "This turn is rewound.",
        tool("delete_file", path="reyn.txt"),
    ],
    "kid": ["first"],
    "peer": [RuntimeError("no answer today")],
    "summarize.summarize": [phase_output("finish", "summary", {"summary": "Short."})],
}


def record(target):
    with tempfile.TemporaryDirectory() as folder:
        budget = {"daily_tokens": {"hard_limit": 10**6}}
        root = project(Path(folder), "lead", "peer", agent={"id": "reyn/tests/format"}, cost=budget)
        with Fleet.open(root, model=ScriptedModel(SCRIPT)) as fleet:
            chain_id = fleet.send("lead", "Do a bit of everything.")
            fleet.answer(fleet.wait(chain_id).questions[0].id, "always")
            fleet.wait(chain_id)
            fork = fleet.history.state()["seq"]
            fleet.ask("lead", "Forget this.")
            fleet.rewind(fork)
            fleet.wait(fleet.send("lead", "Leave a question open."))
        target.mkdir()
        fleet.history.export(target / "run.reyn", chain_id)
        expected = {"state": fleet.history.state(), "types": [e["type"] for e in fleet.history.events()]}
        del expected["state"]["digest"]  # it follows the shape of the states, which is no part of the format
        (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        views = shutil.ignore_patterns("*.jsonl", "cache", "runs", ".gitignore", "MEMORY.md")
        shutil.copytree(root, target / "project", ignore=views)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
