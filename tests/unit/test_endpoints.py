import pickle

import pytest

from extproc.isolation import endpoints
from extproc.isolation.endpoints import Endpoint
from extproc.isolation.refusal import Refusal
from tests.unit.rules import admission

STOP = Endpoint("/jobs/{id}/stop", has_body=False, scoped=False)


@pytest.fixture(autouse=True)
def one_more_row(monkeypatch):
    monkeypatch.setattr(endpoints, "ENDPOINTS", (*endpoints.ENDPOINTS, STOP))
    endpoints._patterns.cache_clear()
    yield
    endpoints._patterns.cache_clear()


def test_a_row_can_state_a_path_with_an_id_and_a_post_without_a_body():
    admitted = admission("/a.b/jobs/7/stop", has_body=False, path_prefix="/a.b")
    assert admitted.endpoint is STOP
    assert admitted.path_id == "7"
    with pytest.raises(Refusal, match="unexpected_body"):
        admission("/jobs/7/stop")


@pytest.mark.parametrize("path", ["/a.b/jobs//stop", "/a.b/jobs/7/8/stop", "/a.b/jobs/7/stop/", "/aXb/jobs/7/stop"])
def test_an_id_is_one_segment_and_the_rest_is_exact(path):
    with pytest.raises(Refusal, match="closed_endpoint"):
        admission(path, has_body=False, path_prefix="/a.b")


def test_every_row_can_travel_to_a_helper_process():
    assert pickle.loads(pickle.dumps(endpoints.ENDPOINTS)) == endpoints.ENDPOINTS
