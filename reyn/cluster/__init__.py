"""Fleets on Ray, with their logs in PostgreSQL. Ray places and restarts them; the log does the rest."""

from reyn.cluster._batch import run_batch
from reyn.cluster._client import open_async_fleet, open_fleet, stop_fleet

__all__ = ["open_async_fleet", "open_fleet", "run_batch", "stop_fleet"]
