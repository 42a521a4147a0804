import pytest

pytest.register_assert_rewrite("proxying")

from proxying import Proxies


@pytest.fixture(scope="module")
def new_proxies(tmp_path_factory):
    return lambda: Proxies(tmp_path_factory.mktemp("proxies"))
