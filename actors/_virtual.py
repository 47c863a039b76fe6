"""An asyncio loop on a virtual clock: when nothing is ready, time jumps to the next timer."""

import asyncio
import selectors
from typing import Any


class Stalled(RuntimeError):
    """Everything is waiting and no timer is set, so nothing will ever happen."""


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise Stalled(Stalled.__doc__)
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Deterministic as long as what runs on it uses no thread, socket or subprocess."""

    def __init__(self) -> None:
        self._virtual = _Selector()
        super().__init__(self._virtual)
        self._clock_resolution = 1e-6  # the default is lost in the rounding of a large time

    def time(self) -> float:
        return self._virtual.now
