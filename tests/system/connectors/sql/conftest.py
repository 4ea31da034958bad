import pytest

pytest.importorskip("psycopg", reason='needs the "postgres" extra')
from tests.testbed.postgres import MISSING, Postgres


@pytest.fixture(scope="module")
def server():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(server):
    """Its database is empty."""
    server.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server
