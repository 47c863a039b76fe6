"""What a project's folder gives a fleet on Ray: edits for its own, and a pattern for any other."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reyn.api.fleet import to_stderr
from reyn.core.definitions import DEFAULT_AGENT, Note, Profile, Topology
from reyn.core.inputs import Import
from reyn.core.organisation import MIRRORED, definitions
from reyn.core.view import AnyDefinition, Registry
from reyn.errors import StoreError, UsageError
from reyn.history.reader import present_and_edits, reading, world_at
from reyn.project.config import CONFIG_FILE
from reyn.project.location import prepare
from reyn.project.mirror import Mirror
from reyn.project.sources import Sources


def read(root: Path, *, own: bool) -> tuple[list[AnyDefinition], Import]:
    """The definitions for the bundle, and the edits that are handed over once."""
    with _alone(root):
        view, edits = present_and_edits(root, warn=lambda line: to_stderr(f"warning: {line}"))
    if own:  # a bundle is unpacked at every restart, which would undo what was edited since
        return [], edits
    behind = unportable(view)
    if DEFAULT_AGENT in behind:  # every fleet has it
        raise UsageError(
            f"a new fleet would not restrict {DEFAULT_AGENT} as this project's log does; "
            f"name the capability profile in its profile.yaml, then `reyn agent unbind {DEFAULT_AGENT}`"
        )
    offered = [d for d in definitions(view) if d.key.startswith(MIRRORED) and behind.isdisjoint(_agents(d))]
    return [*view.capability_profiles.values(), *offered], Import(())


def catch_up(root: Path) -> None:
    """So that edits which the fleet has taken are not handed over again. The folder may be read-only."""
    with _alone(root), reading(root) as log, suppress(OSError, StoreError):
        prepare(root)
        Mirror(root, log).catch_up(Sources(root, lambda line: None), world_at(log).view)


@contextmanager
def _alone(root: Path) -> Iterator[None]:
    """Files that another caller writes from a later point of the log would look edited."""
    with (root / CONFIG_FILE).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def unportable(view: Registry) -> set[str]:
    """The agents that files alone would not restrict as this log does.

    Those were spawned, or are bound by a topology that is gone or that holds such an agent.
    """
    pending = [
        name
        for name, agent in view.agents.items()
        if agent.parent
        or any(
            t not in view.topologies or view.topologies[t].profiles.get(name) != p for t, p in agent.bindings
        )
    ]
    found, topologies = set(pending), dict(view.topologies)
    while pending:
        for name in topologies.keys() & view.agents[pending.pop()].topologies:
            bound = topologies.pop(name).profiles.keys() - found
            found |= bound
            pending += bound
    return found


def _agents(definition: AnyDefinition) -> tuple[str, ...]:
    match definition:
        case Profile(name=agent) | Note(agent=agent):
            return (agent,)
        case Topology():
            return definition.members
    return ()
