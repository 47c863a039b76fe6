"""From a log and a bundle to the folder that the fleet last had."""

from collections import defaultdict
from pathlib import Path

from actors import load, read_steps
from eventstore import Log
from reyn.cluster._bundle import Bundle, put
from reyn.core import events as ev
from reyn.core.paths import within
from reyn.core.ports import FileChange
from reyn.core.rules import RULES
from reyn.core.view import AnyDefinition
from reyn.effects.ops import apply_change, file_hash
from reyn.project import formats
from reyn.project.mirror import Mirror
from reyn.project.sources import Sources, path_of


def rebuild(root: Path, log: Log, bundle: Bundle) -> None:
    """`root` holds the unpacked bundle. Afterwards a host finds no edits there but the bundle's own."""
    past = Past(log, bundle.offered)
    # First, because only a folder without .reyn/agents is taken for a new home.
    Sources(root, lambda line: None).restore(load(RULES, log).view)
    for definition in past.news.values():
        put(root / path_of(definition.key), formats.render(definition).encode())
    for path in past.latest:
        past.put_back(root, path)
    Mirror(root, log).caught_up()


class Past:
    """Reads all branches in the order written: the disk went through each, and a rewind lists its writes."""

    def __init__(self, log: Log, offered: list[AnyDefinition]) -> None:
        self._log = log
        self.latest: dict[str, str | None] = {}
        self.versions: defaultdict[str, set[str | None]] = defaultdict(set)
        planned: dict[int, FileChange] = {}
        wanted = {definition.key: definition for definition in offered}
        last_edits: dict[str, AnyDefinition] = {}
        for step in read_steps(RULES, log, [range(1, log.last + 1)]):
            for event in step.events:
                if type(event) is ev.OpStarted and event.change:
                    planned[int(step.actor.rpartition("/")[2])] = event.change
                elif type(event) is ev.OpCompleted:
                    # A change with no result yet is left out: its op makes it again on resuming.
                    change = planned.pop(event.task, None)
                    if change and not event.result.error:
                        self._made(change)
                    self._made(*event.result.changes)
                elif type(event) is ev.Rewound:
                    self._made(*event.kept.restores)
                elif type(event) is ev.DefinitionChanged and (key := event.definition.key) in wanted:
                    if event.edited:
                        last_edits[key] = event.definition
                    elif event.definition == wanted[key]:
                        del wanted[key]  # a copy of what the fleet once wrote itself
        # What has been taken in once must not undo, at every restart, what the fleet has done since.
        self.news = {key: value for key, value in wanted.items() if last_edits.get(key) != value}

    def put_back(self, root: Path, path: str) -> bool:
        """False if the file there is one that this log never knew, which is then left alone."""
        found = file_hash(root, path)
        ours = found is None or found in self.versions[path]
        return ours and apply_change(root, self._log, FileChange(path, found, self.latest[path]))

    def _made(self, *changes: FileChange) -> None:
        for change in changes:
            if within(change.path, "."):
                self.latest[change.path] = change.after
                self.versions[change.path] |= {change.before, change.after}
