"""An exported run as a regression test."""

from pathlib import Path


def assert_replays(path: str | Path, project: str | Path | None = None) -> None:
    """Fail unless the exported chain makes the same requests and decisions in the project as it is today.

    The project is by default the nearest one at or above the file, else the nearest to the current folder.
    """
    __tracebackhide__ = True
    from reyn.history import History
    from reyn.project.config import CONFIG_FILE
    from reyn.project.location import STATE, find_project

    above = (f for f in Path(path).resolve().parents if (f / CONFIG_FILE).exists() or (f / STATE).is_dir())
    result = History(find_project(project or next(above, None))).replay(path, current=True)
    if not result.identical:
        raise AssertionError(f"{path} {result.first_difference}")
