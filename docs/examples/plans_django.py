"""Plans on Django, in one file. Run:

RATELIMITLY_AUTH_KEY=redis://localhost gunicorn --workers 4 --threads 4 plans_django:application
"""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from django.views import View

from ratelimitly.web.django import limit

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    RATELIMITLY={"ON_UNAVAILABLE": "local", "RATE_HEADERS": True},
)
application = get_wsgi_application()

USERS = {"ada": "free", "bob": "free", "eve": "paid"}  # stands for your accounts, by API key
PLANS = {"free": "20/hour", "paid": "1000/hour"}


@limit("5000/hour")  # for each address, checked before dispatch() signs the caller in
class Orders(View):
    def dispatch(self, request):
        request.plan = USERS.get(request.headers.get("X-API-Key"))
        return super().dispatch(request) if request.plan else JsonResponse({}, status=401)

    @limit(lambda request: PLANS[request.plan], key="header:X-API-Key")
    def get(self, request):
        return JsonResponse({"orders": []})


@limit("10 per 3 seconds")
async def search(request):
    return JsonResponse({"results": []})


def health(request):  # exempt, as it has no decorator
    return JsonResponse({"worker": os.getpid()})


urlpatterns = [path("orders", Orders.as_view()), path("search", search), path("health", health)]
