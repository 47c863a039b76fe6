"""The files that define a project. People's edits are found here, and the runtime's own are written."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from msgspec import DecodeError, msgpack

from reyn.core.definitions import DEFAULT_AGENT, Topology
from reyn.core.inputs import Import
from reyn.core.organisation import MIRRORED, definitions, lookup
from reyn.core.rules import RULES
from reyn.core.view import AnyDefinition, Registry
from reyn.errors import FileError, ReynError
from reyn.project import formats
from reyn.project.location import STATE
from reyn.project.skills.lookup import BUNDLED, PROJECT_FOLDERS, skill_folders

INDEX = "MEMORY.md"
_CACHE = f"{STATE}/cache/sources-{RULES.version}"
_Signature = tuple[int, int, int]
_Parsed = dict[str, tuple[_Signature, AnyDefinition]]


def path_of(key: str) -> str:
    kind, _, name = key.partition("/")
    if kind == "note":
        agent, _, name = name.partition("/")
        return f"{memory_folder(agent)}/{name}.md"
    return {
        "agent": f"{STATE}/agents/{name}/profile.yaml",
        "topology": f"{STATE}/topologies/{name}.yaml",
        "capability_profile": f"{STATE}/capability_profiles/{name}.yaml",
        "approvals": f"{STATE}/approvals.yaml",
    }[kind]


def memory_folder(agent: str) -> str:
    return f"{STATE}/agents/{agent}/memory" if agent else f"{STATE}/memory"


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _signature(path: str) -> _Signature | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _tree_signature(folder: str) -> int:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sum(hash(_signature(path) or ()) for path in paths) % 2**63


class Sources:
    """Parsed files are remembered by signature, on disk too: the parsers are slow to import."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self.root, self._prefix, self._warn = root, f"{root}/", warn
        self._parsed: _Parsed = {}
        self.parses = 0  # since the cache was read
        self._warned: set[str] = set()
        self._bundled: int | None = None
        self._skills_seen: _Signature | None = None
        self.broken_skills: dict[str, str] = {}
        with suppress(OSError, DecodeError):
            self._parsed = msgpack.decode((root / _CACHE).read_bytes(), type=_Parsed)

    def save(self) -> None:
        if self.parses:
            with suppress(OSError):
                (self.root / _CACHE).parent.mkdir(exist_ok=True)
                (self.root / _CACHE).write_bytes(msgpack.encode(self._parsed))

    def _keys(self) -> Iterator[str]:
        state = self._prefix + STATE
        yield "approvals/"
        for kind, folder in (("topology", "topologies"), ("capability_profile", "capability_profiles")):
            for name in _names(f"{state}/{folder}"):
                stem, _, suffix = name.rpartition(".")
                if suffix == "yaml":
                    yield f"{kind}/{stem}"
                elif suffix.lower() in ("yml", "yaml"):
                    raise FileError(
                        f"{STATE}/{folder}/{name}", None, f"rename it to {stem}.yaml, or it is not read"
                    )
        for agent in ("", *_names(f"{state}/agents")):
            if agent:
                yield f"agent/{agent}"
            for name in _names(self._prefix + memory_folder(agent)):
                if name.endswith(".md") and name.casefold() != INDEX.casefold():
                    yield f"note/{agent}/{name[:-3]}"

    def _read(self, key: str, *likely: AnyDefinition | None) -> AnyDefinition | None:
        path = path_of(key)
        signature = _signature(self._prefix + path)
        if signature is None:
            return None
        known = self._parsed.get(key)
        if known and known[0] == signature:
            return known[1]
        from reyn.project.yamlfile import read_bytes

        data = read_bytes(self.root / path, path)
        found = next((d for d in likely if d and formats.render(d).encode() == data), None)
        found = found or cast(AnyDefinition, formats.parse(key, data, path))
        self._parsed[key] = signature, found
        self.parses += 1
        return found

    def _skills(self) -> dict[str, AnyDefinition]:
        """One skill may embed another, so any change has them all checked again."""
        if self._bundled is None:
            self._bundled = _tree_signature(str(BUNDLED))
        own = sum(_tree_signature(self._prefix + folder) for folder in PROJECT_FOLDERS) % 2**63
        signature = (self._bundled, own, 0)
        if signature != self._skills_seen:
            self._skills_seen, self.broken_skills = signature, {}
            folders = {f"skill/{name}": folder for name, folder in skill_folders(self.root).items()}
            self._parsed = {
                k: v for k, v in self._parsed.items() if not k.startswith("skill/") or v[0] == signature
            }
            for key in folders.keys() - self._parsed.keys():
                from reyn.project.skills import check_skill

                report = check_skill(folders[key], self.root)
                if report.skill:
                    self._parsed[key] = signature, report.skill
                    self.parses += 1
                else:
                    self.broken_skills[key] = str(report.errors[0])
        return {key: self._parsed[key][1] for key in sorted(self._parsed) if key.startswith("skill/")}

    def edits(self, view: Registry, *, strict: bool, skills: bool = True, quiet: bool = False) -> Import:
        """How the files differ from `view`. A bad one raises if `strict`, and is otherwise left as it was."""
        found: dict[str, AnyDefinition | None] = {}
        problems: list[ReynError] = []
        pending = view.kept.unwritten
        mirrored = os.path.isdir(f"{self._prefix}{STATE}/agents")
        try:
            keys = list(self._keys())
        except FileError as error:
            keys, mirrored = [], False
            problems.append(error)
        for key in keys:
            logged = lookup(view, key)
            try:
                found[key] = logged if key in pending else self._read(key, logged)
            except ReynError as error:
                found[key] = logged
                problems.append(error)
        changed = {key: value for key, value in found.items() if value and value != lookup(view, key)}
        for key, value in list(changed.items()):
            owner = key.split("/")[1]
            if key.startswith("note/") and owner and not found.get(f"agent/{owner}"):
                del changed[key]  # left over from an agent that is gone
            elif isinstance(value, Topology):
                absent = [m for m in value.members if m != DEFAULT_AGENT and not found.get(f"agent/{m}")]
                if absent:
                    del changed[key]
                    fix = f"take it out, or add {path_of(f'agent/{absent[0]}')}"
                    problems.append(
                        FileError(path_of(key), None, f"the member {absent[0]} is not an agent; {fix}")
                    )
        if problems and strict:
            raise problems[0]
        notices = [f"{problem} (the last good version stays in use)" for problem in problems]
        # Without .reyn/agents the folder is a fresh home for an old log, not one where all was deleted.
        watched = (*(MIRRORED if mirrored else ()), *(("capability_profile/",) if keys else ()))
        if skills:
            usable = self._skills()
            changed |= {key: skill for key, skill in usable.items() if skill != lookup(view, key)}
            found |= usable | ({} if strict else {key: lookup(view, key) for key in self.broken_skills})
            notices += [
                f"{key.replace('/', ' ')} is broken: {why}" for key, why in self.broken_skills.items()
            ]
            watched += ("skill/",)
        for notice in () if quiet else notices:
            if notice not in self._warned:
                self._warned.add(notice)
                self._warn(notice)
        keys = [definition.key for definition in definitions(view) if getattr(definition, "listed", True)]
        gone = (key for key in keys if key.startswith(watched) and not found.get(key) and key not in pending)
        return Import(tuple(changed.values()), tuple(key for key in gone if key != f"agent/{DEFAULT_AGENT}"))

    def restore(self, view: Registry) -> None:
        """Write the files that cannot have been deleted on purpose."""
        everything = not os.path.isdir(f"{self._prefix}{STATE}/agents")
        default = lookup(view, f"agent/{DEFAULT_AGENT}")
        wanted = [d for d in definitions(view) if d.key.startswith(MIRRORED)] if everything else [default]
        if everything and wanted:
            # Profiles appear all at once, or a crash here would make the missing ones look deleted.
            staged = Sources(self.root / STATE / "cache" / "restore", self._warn)
            for definition in filter(None, wanted):
                inside = path_of(definition.key).startswith(f"{STATE}/agents/")
                if inside or _signature(self._prefix + path_of(definition.key)) is None:
                    (staged if inside else self)._write(definition.key, definition)
            if view.agents:
                os.rename(staged.root / STATE / "agents", self.root / STATE / "agents")
        elif default and _signature(self._prefix + path_of(default.key)) is None:
            self._write(default.key, default)

    def write_pending(self, view: Registry) -> None:
        """Make the files say what the log does, durably, except where a person has edited one."""
        for key, write in view.kept.unwritten.items():
            try:
                current = self._read(key, write.wanted, *write.known)
            except ReynError:
                continue
            if current in write.known or current == write.wanted:
                self._write(key, write.wanted)

    def _write(self, key: str, definition: AnyDefinition | None) -> None:
        path = self.root / path_of(key)
        folders = [path.parent]
        if definition is None:
            if not path.parent.exists():
                return
            path.unlink(missing_ok=True)
        else:
            while not folders[-1].exists():
                folders.append(folders[-1].parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(".draft")
            with open(draft, "wb") as file:
                file.write(formats.render(definition).encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        for folder in folders:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
