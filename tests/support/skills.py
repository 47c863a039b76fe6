"""Skills written as files, and short ways to script and run them."""

import json
import subprocess
import sys

import yaml

from reyn import Fleet
from reyn.testing import ScriptedModel, phase_output
from tests.support.team import events, write

NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def skill(root, name, graph=None, phases=(), artifacts=(), files=(), **front):
    """Its phases are the graph's, or one named `a`. The first takes user_message; all else is a `note`."""
    graph = graph or {"a": []}
    entry, folder = next(iter(graph)), f"skills/{name}"
    keys = {"description": f"The {name} skill.", "entry": entry, "final_output": "note", "graph": graph}
    write(root, f"{folder}/skill.md", f"---\n{yaml.safe_dump(keys | front)}---\n")
    for node in {*graph, *(node for targets in graph.values() for node in targets)} - {"end"}:
        if not node.startswith("@"):
            keys = {"input": "user_message | note" if node == entry else "note"} | dict(phases).get(node, {})
            write(root, f"{folder}/phases/{node}.md", f"---\n{yaml.safe_dump(keys)}---\nDo step {node}.\n")
    for artifact, schema in ({"note": NOTE} | dict(artifacts)).items():
        write(root, f"{folder}/artifacts/{artifact}.yaml", schema)
    for path, text in dict(files).items():
        write(root, f"{folder}/{path}", text)


def finish(text="done", *ops):
    return phase_output("finish", "note", {"text": text}, ops=ops)


def go(to, text="on", *ops):
    return phase_output("transition", "note", {"text": text}, to=to, ops=ops)


def act(*ops):
    return phase_output("act", ops=ops)


def file(op, path, **fields):
    return {"kind": "file", "op": op, "path": path, **fields}


def frame(request):
    return json.loads(request.messages[1]["content"])


def results(request):
    """Of the ops that the phase last sent; None on the first call of a visit."""
    return json.loads(request.messages[-1]["content"]).get("op_results")


def acting(*ops):
    """A phase that sends `ops`, and finishes with their results. It keeps no state, so it may be killed."""
    return lambda request: finish(json.dumps(results(request))) if results(request) else act(*ops)


def fleet(root, script):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    return Fleet.open(root, model=model, notice=lambda line: None)


def run(root, script, name="s", given="go", **options):
    """The data of the final artifact."""
    with fleet(root, script) as team:
        return team.run(name, given, **{"interactive": False, "timeout": 60} | options).data


def run_for_real(root, name, text):
    """`reyn run` with nothing configured, so on the local model, which may first have to be downloaded."""
    write(root, "reyn.yaml", "")
    command = [sys.executable, "-m", "reyn", "run", name, text]
    done = subprocess.run(command, cwd=root, input="", capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["data"]


def attempt(root, *ops, name="s", **options):
    """The result of each op, sent from phase `a`."""
    return json.loads(run(root, {f"{name}.a": acting(*ops)}, name, **options)["text"])


def errors(reports):
    return [report.get("error") for report in reports]


def field(root, event_type, key):
    return [event[key] for event in events(root, event_type)]
