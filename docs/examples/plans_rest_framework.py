"""Plans on REST framework, in one file. Run:

RATELIMITLY_AUTH_KEY=redis://localhost gunicorn --workers 4 plans_rest_framework:application
"""

# ruff: noqa: E402
import os
from types import SimpleNamespace

from django.conf import settings
from django.core.wsgi import get_wsgi_application

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    INSTALLED_APPS=["rest_framework", "ratelimitly.web.django.RateLimitlyConfig"],
    RATELIMITLY={"ON_UNAVAILABLE": "local", "RATE_HEADERS": True},
    REST_FRAMEWORK={
        "DEFAULT_THROTTLE_CLASSES": ["ratelimitly.web.rest_framework.ScopedRateThrottle"],
        "DEFAULT_THROTTLE_RATES": {"free": "20/hour", "paid": "1000/hour", "search": "10/3s"},
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "UNAUTHENTICATED_USER": None,
    },
)
application = get_wsgi_application()

from django.urls import path
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

USERS = {"ada": "free", "bob": "free", "eve": "paid"}  # stands for your accounts, by API key


class ApiKey(BaseAuthentication):
    def authenticate(self, request):
        if (key := request.headers.get("X-API-Key")) not in USERS:
            return None
        return SimpleNamespace(pk=key, plan=USERS[key], is_authenticated=True), None

    def authenticate_header(self, request):
        return "X-API-Key"


class Orders(APIView):
    authentication_classes = (ApiKey,)
    permission_classes = (IsAuthenticated,)

    @property
    def throttle_scope(self):  # the plan's name picks a rate from DEFAULT_THROTTLE_RATES
        return self.request.user.plan

    def get(self, request):
        return Response([])


class Search(APIView):
    throttle_scope = "search"

    def get(self, request):
        return Response([])


class Health(APIView):
    throttle_classes = ()

    def get(self, request):
        return Response({"worker": os.getpid()})


urlpatterns = [
    path("orders", Orders.as_view()),
    path("search", Search.as_view()),
    path("health", Health.as_view()),
]
