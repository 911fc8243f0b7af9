"""A prefix that only the application knows of must not hide a path from the middleware."""

import asyncio

import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware

from ratelimitly import Limit
from ratelimitly.asgi import RateLimitMiddleware

from .helpers import Asgi, messages_from, scope_for


def assert_login_is_limited(app, cluster, path):
    def limits(request):
        return [Limit("login", "1/hour")] if request.path == "/login" else "exempt"

    client = Asgi(cluster).new_client()
    limited = RateLimitMiddleware(app, client=client, limits=limits, on_unavailable="deny")

    answers = [asyncio.run(messages_from(limited, scope_for(path))) for _ in range(2)]
    assert [each[0]["status"] for each in answers] == [200, 429]
    client.close()


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize("wrap", [lambda app: app, GZipMiddleware])
def test_fastapis_root_path(cluster, wrap):
    app = FastAPI(root_path="/api")
    app.get("/login")(lambda: "ok")
    assert_login_is_limited(wrap(app), cluster, "/api/login")


@pytest.mark.parametrize("name", ["/api", "/api/"])
def test_djangos_script_name(cluster, django_urls, name):
    from django.core.asgi import get_asgi_application
    from django.core.handlers.asgi import ASGIRequest
    from django.http import HttpResponse
    from django.test import override_settings

    django_urls(login=lambda request: HttpResponse())
    with override_settings(FORCE_SCRIPT_NAME=name):
        # Django's versions differ in whether they strip the name's last slash.
        [path] = [
            path
            for path in ("/api/login", "/api//login")
            if ASGIRequest(scope_for(path), None).path_info == "/login"
        ]
        assert_login_is_limited(get_asgi_application(), cluster, path)
