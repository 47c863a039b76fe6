import uuid
from contextlib import ExitStack
from functools import partial

import pytest

from eventstore import FileLog, MemoryDisk, MemoryLog, PostgresLog
from eventstore._files import OsDisk
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def server():
    with Postgres() as server:
        yield server


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(OsDisk, "segment_bytes", 1000)


@pytest.fixture(params=["file", "memory", pytest.param("postgres", marks=pytest.mark.cluster)])
def open_log(request, root, name, small_segments):
    """Opens the same log at each call, in each kind of store."""
    if request.param == "file":
        opener = partial(FileLog, root)
    elif request.param == "memory":
        opener = partial(MemoryLog, MemoryDisk(segment_bytes=1000))
    else:
        opener = partial(PostgresLog, request.getfixturevalue("server").url, name)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(opener(**options))
