"""Keeping Python's cycle collector out of bursts of work."""

import gc


class Uncollected:
    """A burst makes many objects and no cycles, yet collections during it took a third of its time.

    The collector runs as usual afterwards. It is left alone if the program has turned it off.
    """

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._was_enabled:
            gc.enable()
