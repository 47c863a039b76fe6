import os

import pytest

from reyn.effects.ops import runner


@pytest.fixture
def tree(project):
    for path in ["a.md", "docs/b.md", "docs/deep/c.txt", ".github/d.md", "../outside/e.md"]:
        project.put(path, "one\r\nneedle\r\n")
    for path in [".env", "docs/.ENV.local", ".reyn/wal/0.wal", ".reyn/agents/b/workspace/f.md"]:
        project.put(path, "needle")
    (project.root / "door").symlink_to(project.root.parent / "outside")
    (project.root / "link.md").symlink_to(".env")
    return project


@pytest.mark.parametrize(
    ("path", "pattern", "found"),
    [
        (".", "*", ["a.md", "docs/"]),
        (".", "**/*.{md,txt}", ["a.md", "docs/b.md", "docs/deep/c.txt"]),
        ("docs", "./*.md", ["docs/b.md"]),
        (".", "{**/.*,.*/**/*,door/*,{..,x}/outside/*}", [".github/", ".github/d.md"]),
    ],
)
def test_glob_stays_under_its_folder_and_skips_links_and_protected_names(tree, path, pattern, found):
    assert tree.file("glob", path, pattern=pattern).value == {"paths": found, "complete": True}


@pytest.mark.parametrize(("op", "pattern"), [("glob", "../*"), ("glob", "/*"), ("grep", "("), ("grep", "")])
def test_a_bad_pattern_is_explained(tree, op, pattern):
    assert tree.file(op, ".", pattern=pattern).error == "bad_pattern"


def test_grep_reads_only_ordinary_text_files(tree):
    tree.put("binary", b"needle\0")
    os.mkfifo(tree.root / "pipe")
    found = tree.file("grep", ".", pattern="^needle$").value
    assert [match["path"] for match in found["matches"]] == ["a.md", "docs/b.md", "docs/deep/c.txt"]
    assert (found["matches"][0], found["skipped_files"]) == ({"path": "a.md", "line": 2, "text": "needle"}, 2)


def test_paths_are_shown_as_the_caller_would_write_them(project):
    own = project.put(project.workspace / "a", "x").relative_to(project.root)
    project.put("docs/workspace/b", "x")
    project.put("c", "x")
    assert project.file("grep", str(own), pattern="x").value["matches"][0]["path"] == "workspace/a"
    assert project.file("glob", ".", pattern="**/?", base="docs").value["paths"] == ["../c", "./workspace/b"]


def test_matches_are_bounded_and_cut_between_items(project):
    project.put("f", "x\n" * 5000)
    result = project.file("grep", "f", pattern="x")
    assert result.value["complete"] is False
    assert result.value["matches"][-1]["line"] == len(result.value["matches"]) < 1000
    assert (project.root / result.changes[0].path).read_text().count("\n") == 1000


def test_a_pattern_that_backtracks_forever_is_stopped(project, monkeypatch):
    monkeypatch.setattr(runner, "SEARCH_SECONDS", 1)
    project.put("f", "a" * 100 + "!")
    assert project.file("grep", "f", pattern="(a+)+$").error == "timeout"
