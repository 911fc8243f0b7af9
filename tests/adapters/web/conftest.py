import pytest

from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster, memory

from .helpers import Asgi, Wsgi


@pytest.fixture
def cluster():
    with LocalCluster(1, record_charges=True) as cluster:
        yield cluster


@pytest.fixture(params=[Asgi, Wsgi])
def web(request, cluster):
    protocol = request.param(cluster)
    yield protocol
    for client in protocol.clients:
        client.close()


@pytest.fixture(scope="session")
def django_project():
    """Django's settings can be made once in a process, so they stay, and must be valid."""
    import django
    from django.conf import settings

    settings.configure(
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="test",
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
        LOGGING_CONFIG=None,
        RATELIMITLY={"ON_UNAVAILABLE": "deny", "CLIENT": "memory://"},
        REST_FRAMEWORK={
            "UNAUTHENTICATED_USER": None,
            "DEFAULT_THROTTLE_RATES": {"anon": "2/m", "user": "3/day", "up": "1/h", "free": None},
        },
    )
    django.setup()


@pytest.fixture(autouse=True)
def empty_memory():
    memory.reset()


@pytest.fixture
def django_urls(django_project):
    """A function that serves views at their keywords' paths, on memory://."""
    from django.test import override_settings
    from django.urls import path

    def serve(**views):
        Urls.urlpatterns[:0] = [path(name, view) for name, view in views.items()]

    class Urls:
        urlpatterns = []  # noqa: RUF012

    with Client("memory://") as client:
        setting = {"ON_UNAVAILABLE": "deny", "CLIENT": client, "RATE_HEADERS": True}
        with override_settings(ROOT_URLCONF=Urls, RATELIMITLY=setting):
            yield serve
