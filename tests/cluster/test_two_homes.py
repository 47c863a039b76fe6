"""One log in PostgreSQL, written now from one folder and now from another."""

import shutil

import pytest

from reyn import Fleet
from reyn.errors import FileError
from reyn.history import History
from reyn.testing import ScriptedModel, tool
from tests.support.team import assert_sound, events, project, reyn, write

pytestmark = pytest.mark.cluster

LEAD = ".reyn/agents/lead/profile.yaml"


def opened(root, *turns):
    return Fleet.open(root, model=ScriptedModel({"lead": list(turns)}))


def definitions(root):
    past = History(root)
    return past.agents(), past.topologies(), past.notes()


@pytest.fixture
def here(tmp_path, store):
    root = project(tmp_path / "here", "lead", "old", store=store)
    opened(root).close()
    return root


@pytest.fixture
def there(tmp_path, store, here):
    return project(tmp_path / "there", store=store)


def reorganise(root):
    with opened(root, tool("spawn_agent", name="kid", role="Helps."), "done") as fleet:
        fleet.ask("lead", "go")
        fleet.create_agent("fresh")
        fleet.remove_agent("old")
        fleet.create_topology("pair", "network", ["lead", "fresh"])
        fleet.remember("taste", "tea", agent="fresh")
    assert definitions(root)[0].keys() - {"default"} == {"lead", "kid", "fresh"}
    return definitions(root)


def assert_catches_up(root, wanted):
    before = events(root)
    assert definitions(root) == wanted
    opened(root).close()
    assert events(root) == before
    assert (root / ".reyn/agents/fresh/memory/taste.md").exists()
    assert not (root / ".reyn/agents/old/profile.yaml").exists()


@pytest.mark.parametrize("recorded", [True, False])
def test_a_folder_left_behind_catches_up_and_undoes_nothing(here, there, recorded):
    wanted = reorganise(there)
    if not recorded:
        (here / ".reyn/mirrored").unlink()
    assert_catches_up(here, wanted)
    assert_sound(here)


def test_so_does_one_that_the_log_is_copied_back_to(here, there):
    wanted = reorganise(there)
    (here / ".reyn/mirrored").unlink()
    assert reyn(here, "log", "copy", "--to-dir", here).returncode == 0
    project(here)  # without `store`
    assert_catches_up(here, wanted)
    assert not (here / ".reyn/mirrored").exists()


def test_a_persons_edits_still_count(here, there):
    write(here, LEAD, {"role": "Edited."})
    with opened(there) as fleet:
        fleet.create_agent("fresh")
    shutil.rmtree(here / ".reyn/agents/old")
    opened(here).close()
    agents = History(here).state()["agents"]
    assert agents.keys() - {"default"} == {"lead", "fresh"} and agents["lead"]["role"] == "Edited."


def test_going_back_to_an_earlier_version_is_an_edit(here):
    for role in ("First.", "Second.", "First."):
        with opened(here, "hello") as fleet:
            write(here, LEAD, {"role": role})
            fleet.ask("lead", "hi")
        assert History(here).agents()["lead"]["role"] == role
    write(here, LEAD, {"role": "Second."})
    opened(here).close()
    assert History(here).state()["agents"]["lead"]["role"] == "Second."


def test_an_edit_counts_though_another_folder_made_and_undid_the_same(here, there):
    narrow = {"role": "Leads.", "capability_profile": "read_only"}
    opened(there).close()
    original = (there / LEAD).read_text()
    for version in (narrow, original):
        write(there, LEAD, version)
        opened(there).close()
    write(here, LEAD, narrow)
    opened(here).close()
    assert "read_only" in (here / LEAD).read_text()


def test_an_edit_that_equals_a_version_which_the_fleet_passed_through_is_not_overwritten(here, there):
    path = ".reyn/topologies/desk.yaml"
    write(here, path, {"kind": "network", "members": ["lead", "old"]})
    opened(here).close()
    with opened(there) as fleet:
        fleet.remove_member("desk", "old")
        fleet.add_member("desk", "old")
    write(here, path, {"kind": "network", "members": ["lead"]})
    with pytest.raises(FileError, match=r"desk\.yaml: it was edited here while"):
        opened(here)
    assert "old" not in (here / path).read_text()


def test_an_edit_that_was_handed_over_before_a_crash_is_not_made_twice(here, there, capsys):
    path, record = ".reyn/topologies/desk.yaml", here / ".reyn/mirrored"
    before = record.read_bytes()
    write(here, path, {"kind": "network", "members": ["lead", "old"]})
    opened(here).close()
    record.write_bytes(before)
    with opened(there) as fleet:
        fleet.remove_member("desk", "old")
    opened(here).close()
    assert "old" not in (here / path).read_text()
    assert f"warning: {path} is replaced" in capsys.readouterr().err


def test_a_spawned_agent_that_was_undone_elsewhere_does_not_come_back(here, there):
    start = events(here)[-1]["seq"]
    reorganise(here)
    (here / ".reyn/mirrored").unlink()
    with opened(there) as fleet:
        fleet.rewind(start)
    opened(here).close()
    assert History(here).state()["agents"].keys() - {"default"} == {"lead", "old"}


def test_a_file_changed_on_both_sides_is_refused_until_it_is_moved_away(here, there):
    opened(there).close()
    write(there, LEAD, {"role": "Theirs.", "capability_profile": "read_only"})
    opened(there).close()
    write(here, LEAD, {"role": "Mine."})
    before = events(here)
    with pytest.raises(FileError, match=r"lead/profile\.yaml: it was edited here while"):
        opened(here)
    assert "Mine." in (here / LEAD).read_text()
    (here / LEAD).unlink()
    opened(here).close()
    assert "read_only" in (here / LEAD).read_text() and events(here) == before


@pytest.mark.parametrize("recorded", [True, False])
def test_an_edit_does_not_revive_a_spawned_agent_without_its_parent(here, there, recorded):
    reorganise(here)
    write(here, ".reyn/agents/kid/profile.yaml", {"role": "Edited."})
    if not recorded:
        (here / ".reyn/mirrored").unlink()
    with opened(there) as fleet:
        fleet.remove_agent("kid")
    with pytest.raises(FileError, match=r"kid/profile\.yaml"):
        opened(here)


def test_a_new_checkout_may_go_back_to_an_earlier_version(tmp_path, store, capsys):
    for number, role in enumerate(("First.", "Second.", "First.")):
        root = project(tmp_path / str(number), store=store)
        write(root, LEAD, {"role": role})
        opened(root).close()
        assert History(root).state()["agents"]["lead"]["role"] == role
        assert capsys.readouterr().err.count(f"warning: {LEAD} replaces the log's version") == bool(number)


def test_a_topology_may_name_an_agent_that_was_made_elsewhere(here, there):
    reorganise(there)
    write(here, ".reyn/topologies/new.yaml", {"kind": "network", "members": ["lead", "fresh"]})
    assert History(here).topologies().keys() == {"pair", "new"}


def test_a_copy_into_an_earlier_home_is_not_undone_by_its_files(tmp_path):
    first, second = project(tmp_path / "first", "lead", "old"), project(tmp_path / "second")
    opened(first).close()
    assert reyn(first, "log", "copy", "--to-dir", second).returncode == 0
    wanted = reorganise(second)
    assert reyn(second, "log", "copy", "--to-dir", first).returncode == 0
    assert_catches_up(first, wanted)
