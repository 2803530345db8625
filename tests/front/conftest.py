import pytest

from tests.support.faults import Hook


@pytest.fixture(scope="module")
def hook(tmp_path_factory):
    return Hook(tmp_path_factory.mktemp("hook"))
