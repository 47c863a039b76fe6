"""What the log asks of a disk. Paths are relative, as `folder/name`, and failures are OSError."""

from abc import ABC, abstractmethod
from contextlib import closing, suppress
from typing import Protocol


class File(Protocol):
    def write(self, offset: int, data: bytes) -> None: ...
    def truncate(self, size: int) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Disk(ABC):
    place: str  # for messages
    segment_bytes: int

    @abstractmethod
    def lock(self) -> bool:
        """Become the one writer, unless there is one."""

    @abstractmethod
    def unlock(self) -> None: ...

    @abstractmethod
    def salt(self) -> bytes:
        """Four random bytes."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Sorted, and empty for a missing folder."""

    @abstractmethod
    def read(self, path: str, offset: int = 0, size: int = -1) -> bytes | None:
        """None for a missing file."""

    @abstractmethod
    def flush(self, path: str) -> None:
        """Sync a file without the right to write it."""

    @abstractmethod
    def open(self, path: str) -> File: ...

    @abstractmethod
    def create(self, path: str) -> File:
        """Open an empty file, making its folder if need be."""

    @abstractmethod
    def rename(self, path: str, to: str) -> None:
        """Atomically, within one folder."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def sync_folder(self, folder: str) -> None: ...

    def publish(self, path: str, data: bytes, *, durable: bool = True, draft: str = "new") -> None:
        """Make a file appear whole. Drafts reuse their names, so those left by crashes do not pile up."""
        folder = path.rpartition("/")[0]
        draft = f"{folder}/{draft}.tmp"
        try:
            with closing(self.create(draft)) as file:
                file.write(0, data)
                if durable:
                    file.sync()
            self.rename(draft, path)
        except OSError:
            with suppress(OSError):
                self.remove(draft)
            raise
        if durable:
            self.sync_folder(folder)
