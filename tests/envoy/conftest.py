import pytest

from tests.site import Site


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site.open()


@pytest.fixture
def site(shared_site):
    """envoy/envoy.yaml as it is. Tests share it, so they must not change or stop it."""
    shared_site.engine.take()
    return shared_site


@pytest.fixture
def own_envoy(own, shared_site):
    """The same, on the shared sidecar, which saves the time to start one."""
    own.sidecar_addresses = shared_site.sidecar_addresses
    return own
