import pytest

from support.servers import FEWER_SERVICES, prefect_server


@pytest.fixture(scope="module")
def prefect_url(tmp_path_factory):
    """Not the shared server: on SQLite, other tests' writes can make a deploy fail for minutes."""
    with prefect_server(
        *FEWER_SERVICES, f"PREFECT_HOME={tmp_path_factory.mktemp('prefect')}"
    ) as url:
        yield url
