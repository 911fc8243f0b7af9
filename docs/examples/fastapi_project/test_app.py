"""The setting in pytest.ini empties the buckets before each test, so tests pass in any order."""

import pytest
from app import app
from fastapi.testclient import TestClient

from ratelimitly.local import memory


@pytest.fixture
def http():
    with TestClient(app) as http:
        yield http


def test_the_sixth_request_is_refused(http):
    assert [http.get("/search").status_code for _ in range(6)] == [200] * 5 + [429]


def test_each_user_has_one_export():
    http = TestClient(app)  # without `with`, each request runs on a loop of its own
    codes = [http.post(f"/users/{user}/export").status_code for user in ("ada", "ada", "bob")]
    assert codes == [200, 429, 200]


def test_an_export_is_possible_again_after_an_hour(http):
    assert http.post("/users/ada/export").status_code == 200
    memory.advance(3000)
    assert http.post("/users/ada/export").status_code == 429
    memory.advance(600)
    assert http.post("/users/ada/export").status_code == 200
