"""What every side shares. Standard library only, since the peers run in an environment of their own."""

import itertools
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

TEXT_BYTES = 200
_random = random.Random(0)
_WORDS = ["".join(_random.choices("etaoinshrdlucmfwypvbgk", k=_random.randint(2, 9))) for _ in range(5000)]
_texts = itertools.cycle([" ".join(_random.choices(_WORDS, k=80))[:TEXT_BYTES] for _ in range(5003)])

Figures = dict[str, float]


def text() -> str:
    """Different each time, so that no side gains from storing a text once."""
    return next(_texts)


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"wrong result: {what} is {found!r}, not {expected!r}")


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    """Of one run, after one that is not timed. There are `repeats` runs, in five blocks.

    The figure is the median of the blocks' means, so work that a side puts off until later still counts.
    """
    run()
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats // 5):
            run()
        times.append((time.perf_counter() - start) / (repeats // 5))
    return statistics.median(times)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def serve(workloads: Mapping[str, Callable[..., Figures]]) -> None:
    """Runs the workload that the command line names, in the folder and with the arguments that it gives."""
    name, folder, arguments = sys.argv[1:]
    figures: dict[str, Any] = workloads[name](Path(folder), **json.loads(arguments))
    # A workload that is measured in a child process brings that one's peak.
    print(json.dumps({"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024} | figures))
