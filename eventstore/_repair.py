"""Cutting a corrupt file log back to its last good frame, in two steps so that a person can agree."""

from contextlib import closing
from itertools import count, zip_longest
from pathlib import Path

import msgspec

from eventstore._errors import Corrupt, LogError
from eventstore._files import OsDisk
from eventstore._log import write_failed
from eventstore._segment import count_frames
from eventstore._segmented import check_start, lock, numbered, read_segment, reading, segment_path


class RepairPlan(msgspec.Struct, frozen=True):
    file: Path  # is cut at `offset`, and all later segments are dropped
    offset: int
    last_kept: int  # the highest sequence number that stays
    dropped_bytes: int
    dropped_frames: int  # those with an intact header: the damage may hide more


def plan_repair(root: Path) -> RepairPlan | None:
    """What `repair` would drop, or None if no frame is corrupt. Changes nothing."""
    disk = OsDisk(root)
    # Beside a live writer one read can look damaged, so only damage that stays in place counts.
    plan = _plan(disk, root)
    return plan and _plan(disk, root)


def _plan(disk: OsDisk, root: Path) -> RepairPlan | None:
    starts = numbered(disk, "wal", "wal")
    last_kept = 0
    for first, following in zip_longest(starts, starts[1:]):
        offset = 0
        try:
            check_start(disk, starts)
            segment, rest = read_segment(disk, first)
            offset, last_kept = segment.end, segment.next - 1
            if following is None:
                segment.check_torn(rest)
            else:
                segment.check_sealed(rest, following)
        except Corrupt:
            dropped_bytes = dropped_frames = 0
            for dropped in starts[starts.index(first) :]:
                with reading(disk):
                    data = disk.read(segment_path(dropped)) or b""
                start = offset if dropped <= last_kept else 0  # a segment that keeps no frame goes whole
                dropped_bytes += len(data) - start
                dropped_frames += count_frames(data, start)
            return RepairPlan(root / segment_path(first), offset, last_kept, dropped_bytes, dropped_frames)
    return None


def repair(root: Path, plan: RepairPlan) -> Path:
    """Copy all segments to a new folder, cut the log as planned, and return that folder."""
    disk = OsDisk(root)
    try:
        lock(disk)
        if _plan(disk, root) != plan:
            raise LogError(
                f"{root} has changed since the repair was planned. Nothing was cut. Plan it again."
            )
        copy = next(name for n in count(1) if not (root / (name := f"damaged/repair-{n}")).exists())
        starts = numbered(disk, "wal", "wal")
        for first in starts:
            disk.publish(f"{copy}/{segment_path(first)}", disk.read(segment_path(first)) or b"")
        # Newest first, so that a crash here leaves a log that is cut less far, and never one with a hole.
        for first in reversed(starts):
            if first <= plan.last_kept:
                break
            disk.remove(segment_path(first))
            disk.sync_folder("wal")
        if plan.file.exists():
            with closing(disk.open(f"wal/{plan.file.name}")) as file:
                file.truncate(plan.offset)
                file.sync()
    except OSError as error:
        raise write_failed(str(root), error) from error
    finally:
        disk.unlock()
    return root / copy
