"""Where skills are looked for."""

import os
from pathlib import Path

SKILL_FILE = "skill.md"
PROJECT_FOLDERS = ("skills", "reyn/project", "reyn/local")
BUNDLED = Path(__file__).parents[2] / "builtin" / "skills"


def skill_folders(root: Path) -> dict[str, Path]:
    """Each skill's folder by its name, in lookup order. The first of a name hides the later ones."""
    found: dict[str, Path] = {}
    for parent in (*(root / name for name in PROJECT_FOLDERS), BUNDLED):
        for folder in visible(parent):
            if os.path.isfile(folder / SKILL_FILE):
                found.setdefault(folder.name, folder)
    return found


def visible(folder: Path) -> list[Path]:
    """What a folder holds, if it can be listed, without the hidden files that editors leave."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    except OSError:
        return []
