import pytest

from tests.end_to_end.stack import scripted_stack
from tests.inference.worker import JSON, TAGS


@pytest.fixture(scope="package", params=[JSON, TAGS], ids=str)
def dialect(request):
    return request.param


@pytest.fixture(scope="package")
def stack(dialect):
    with scripted_stack(dialect.template) as running:
        yield running


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"
