"""The five kinds of actor, put together."""

from hashlib import sha256

from msgspec import msgpack

from actors import Rules, World
from reyn.core import callers, events, inputs
from reyn.core.monitor import MONITOR
from reyn.core.op import OP
from reyn.core.ports import Completion, FileChange, ModelFailure, OpResult
from reyn.core.registry import REGISTRY_ACTOR
from reyn.core.run import RUN
from reyn.core.session import SESSION
from reyn.core.view import REGISTRY, Registry, observe

RULES = Rules(
    kinds={REGISTRY: REGISTRY_ACTOR, "session": SESSION, "monitor": MONITOR, "run": RUN, "op": OP},
    events=(*events.ALL, *callers.EVENTS),
    inputs=(*inputs.ALL, callers.McpRequest),
    results=Completion | ModelFailure | OpResult | FileChange,
    view=Registry,
    observers=observe,
    version=1,  # raise it when a state's shape or an `evolve` changes, so that old snapshots are ignored
)

# What only people write is not restored by a rewind, and neither is what it carries over.
_NOT_RESTORED = ("settings", "skills", "capability_profiles", "mcp_servers", "kept")


def digest(world: World[Registry]) -> str:
    """Of everything that a rewind restores."""
    view = [getattr(world.view, name) for name in Registry.__struct_fields__ if name not in _NOT_RESTORED]
    return sha256(msgpack.encode([view, world.states(), world.letters()])).hexdigest()
