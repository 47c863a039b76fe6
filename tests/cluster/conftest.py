import uuid

import pytest

from tests.support.postgres import Postgres
from tests.support.ray_cluster import RayCluster


@pytest.fixture(scope="session")
def database():
    with Postgres() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("REYN_DATABASE_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def ray_cluster(database):
    with RayCluster() as started:
        yield started


@pytest.fixture
def store(database):
    """The `store:` of a project with a log of its own."""
    return {"url": "${REYN_DATABASE_URL}", "fleet": uuid.uuid4().hex}
