import stat

import pytest

from reyn import Fleet, StoreError, UsageError
from reyn.history.reader import present
from reyn.project.location import find_project, prepare
from tests.support import team


@pytest.mark.parametrize("marker", ["reyn.yaml", ".reyn/.gitignore"])
def test_the_project_is_the_nearest_marked_folder_upward(tmp_path, monkeypatch, marker):
    team.write(tmp_path, "reyn.yaml", "")
    team.write(tmp_path, f"inner/{marker}", "")
    monkeypatch.chdir(team.write(tmp_path, "inner/a/b/file", "").parent)
    assert find_project() == tmp_path / "inner"
    assert find_project("..") == tmp_path / "inner/a"


def test_without_a_marker_it_is_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_project() == tmp_path


def test_a_config_in_an_agents_workspace_is_not_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(team.write(tmp_path, ".reyn/agents/a/runs/run-1/reyn.yaml", "").parent)
    assert find_project() == tmp_path


def test_a_file_is_not_a_project(tmp_path):
    with pytest.raises(UsageError, match="is not a folder"):
        find_project(team.write(tmp_path, "reyn.yaml", ""))


@pytest.mark.parametrize("agents", [(), ("written-by-hand",)])
def test_the_state_folder_is_private_and_ignored_by_git(tmp_path, agents):
    Fleet.open(team.project(tmp_path, *agents)).close()
    assert stat.S_IMODE((tmp_path / ".reyn").stat().st_mode) == 0o700
    assert (tmp_path / ".reyn/.gitignore").read_text() == "*\n"


def test_reading_makes_no_folder(tmp_path):
    assert present(tmp_path).agents == {}
    assert list(tmp_path.iterdir()) == []


def test_a_state_folder_that_cannot_be_made_is_named(tmp_path):
    team.write(tmp_path, ".reyn", "a file")
    with pytest.raises(StoreError, match=r"cannot write to .*\.reyn"):
        Fleet.open(tmp_path)


def test_a_gitignore_that_a_full_disk_left_empty_is_written_again(tmp_path):
    (tmp_path / ".reyn").mkdir()
    (tmp_path / ".reyn" / ".gitignore").touch()
    prepare(tmp_path)
    assert (tmp_path / ".reyn" / ".gitignore").read_text() == "*\n"
