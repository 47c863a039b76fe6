"""A batch's shards keep separate books, so each gets a part of a cap, and the parts add up to it."""

import time

from eventstore import PostgresLog
from reyn.core.ledger import committed
from reyn.history.reader import world_at
from reyn.project.config import Config
from reyn.project.location import store_errors


def shared_caps(config: Config) -> dict[str, float]:
    """A chain stays in one fleet, so only its caps need no dividing."""
    budgets = config.rules.budgets
    return {name: budgets[name].hard_limit for name in budgets if not name.startswith("per_chain_")}


def rations(url: str, shards: list[str], caps: dict[str, float], agent: str) -> list[dict[str, float]]:
    """For each shard, what it has used and an equal part of what is left. None of them may be running."""
    now, used = time.time_ns() // 1_000_000, []
    for shard in shards:
        with store_errors(), PostgresLog(url, shard, write=False) as log:
            view = world_at(log).view
        used.append({name: committed(view, name, agent, now) for name in caps})
    total = {name: sum(own[name] for own in used) for name in caps}
    return [
        {name: _part(cap, own[name], total[name], len(shards)) for name, cap in caps.items()} for own in used
    ]


def _part(cap: float, own: float, total: float, shards: int) -> float:
    return cap * own / total if total > cap else own + (cap - total) / shards
