"""A log in PostgreSQL can go on without this folder. The files left behind must not pass for edits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from actors import load, read_steps
from eventstore import Log, PostgresLog
from reyn.core import events as ev
from reyn.core.organisation import lookup
from reyn.core.rules import RULES
from reyn.core.view import AnyDefinition, Registry, Write
from reyn.project.location import STATE
from reyn.project.sources import Sources


class Mirror:
    """Knows up to which event of which log the folder's definitions have been written."""

    def __init__(self, root: Path, log: Log) -> None:
        self._file, self._log = root / STATE / "mirrored", log
        self._shared = isinstance(log, PostgresLog)

    @cached_property
    def _identity(self) -> bytes:
        """The same in every copy of the log."""
        return sha256(next(iter(self._log.frames())).body).hexdigest().encode()

    def position(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            identity, seq = self._file.read_bytes().split()
            if 0 < self._log.last >= int(seq) and identity == self._identity:
                return int(seq)
        return 0 if self._shared else self._log.last

    def record(self, seq: int) -> None:
        """In place and unsynced: if it is lost, only more of the log is searched."""
        if self._log.last:
            with suppress(OSError), open(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(b"%s %020d\n" % (self._identity, seq))

    def advance(self, seq: int) -> None:
        if self._shared:
            self.record(seq)

    def caught_up(self) -> None:
        """A file log cannot leave its folder behind, so it needs no record."""
        if self._shared:
            self.record(self._log.last)
        else:
            self._file.unlink(missing_ok=True)

    def overdue(self, sources: Sources, view: Registry) -> dict[str, Write]:
        """The writes for each file that differs from `view` only because the log has moved on since."""
        base = self.position()
        if base == self._log.last:
            return {}
        edits = sources.edits(view, strict=False, skills=False, quiet=True)
        files: dict[str, AnyDefinition | None] = dict.fromkeys(edits.removed)
        files |= {definition.key: definition for definition in edits.changed}
        if not files:
            return {}
        stale = {key for key, said in self._versions(base, files) if key in files and files[key] == said}
        # In reverse, an agent's notes go before its folder does.
        return {key: Write(base, [files[key]], lookup(view, key)) for key in sorted(stale, reverse=True)}

    def _versions(
        self, base: int, files: dict[str, AnyDefinition | None]
    ) -> Iterator[tuple[str, AnyDefinition | None]]:
        """What those files said at `base`, and all that the log has said of them since, on any branch."""
        then = load(RULES, self._log, base).view if base else Registry()
        yield from ((key, lookup(then, key)) for key in files)
        yield from ((key, known) for key, write in then.kept.unwritten.items() for known in write.known)
        for step in read_steps(RULES, self._log, [range(base + 1, self._log.last + 1)]):
            for event in step.events:
                if type(event) is ev.DefinitionChanged:
                    yield event.definition.key, event.definition
                elif type(event) is ev.DefinitionRemoved:
                    yield event.key, None
                elif type(event) is ev.Rewound:
                    yield from ((key, write.wanted) for key, write in event.kept.unwritten.items())
                elif type(event) is ev.AgentSpawned or type(event) is ev.TopologyCreated:
                    key = f"{'agent' if type(event) is ev.AgentSpawned else 'topology'}/{event.name}"
                    if files.get(key):
                        yield key, lookup(load(RULES, self._log, step.seq).view, key)
