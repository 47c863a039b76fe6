"""Ordered, checksummed, durable records, with blobs, snapshots and branches. See docs/log.md."""

from eventstore._copy import copy_log
from eventstore._errors import Corrupt, Locked, LogError, NewerFormat, WriteFailed
from eventstore._files import FileLog
from eventstore._log import Frame, Log
from eventstore._memory import MemoryDisk, MemoryLog
from eventstore._postgres import PostgresLog
from eventstore._repair import RepairPlan, plan_repair, repair

__all__ = [
    "Corrupt",
    "FileLog",
    "Frame",
    "Locked",
    "Log",
    "LogError",
    "MemoryDisk",
    "MemoryLog",
    "NewerFormat",
    "PostgresLog",
    "RepairPlan",
    "WriteFailed",
    "copy_log",
    "plan_repair",
    "repair",
]
