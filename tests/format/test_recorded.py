import json
import shutil
from pathlib import Path

import pytest

from reyn import Fleet
from reyn.testing import ScriptedModel

RECORDINGS = sorted(Path(__file__).parent.glob("v*/"))


def as_known(value, known):
    """Without the fields that a later release has added."""
    if isinstance(known, list):
        return [as_known(*pair) for pair in zip(value, known, strict=True)]
    return {key: as_known(value[key], known[key]) for key in known} if isinstance(known, dict) else value


def test_there_is_a_recording():
    assert RECORDINGS


@pytest.mark.parametrize("snapshots", [True, False])
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.name)
def test_a_recorded_project_opens_whole_replays_and_carries_on(recording, snapshots, tmp_path):
    root = shutil.copytree(recording / "project", tmp_path / "project")
    if not snapshots:
        shutil.rmtree(root / ".reyn/snapshots")
    expected = json.loads((recording / "expected.json").read_text())
    with Fleet.open(root, model=ScriptedModel({"lead": ["Carried on."]})) as fleet:
        history, last = fleet.history, expected["state"]["seq"]
        assert as_known(history.state(last), expected["state"]) == expected["state"]
        assert [event["type"] for event in history.events() if event["seq"] <= last] == expected["types"]
        assert list(history.agents()) == list(expected["state"]["agents"])
        assert len(history.branches()) > 1
        assert fleet.wait(fleet.answer(None, "no")).text == "Carried on."
        assert history.replay().identical
        assert history.replay(recording / "run.reyn").identical
        assert "お茶 🍵" in (root / ".reyn/memory/tea.md").read_text(encoding="utf-8")
        fleet.rewind(1)
    assert not (root / "out.txt").exists()
