import os
import sys
from types import SimpleNamespace

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse
from django.urls import path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from ratekeeper import AsyncClient, Client
from ratekeeper.asgi import RateLimitMiddleware as ASGIMiddleware
from ratekeeper.django import get_usage, ratelimit
from ratekeeper.wsgi import RateLimitMiddleware as WSGIMiddleware
from tests.client.apps.common import ADDRESS, answer_to

settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.sign_in", *os.environ.get("MIDDLEWARE", "").split()],
    RATEKEEPER={"address": ADDRESS, "timeout": 10},
    RATELIMIT_VIEW=f"{__name__}.too_many",
    RATELIMIT_FAIL_OPEN="FAIL_OPEN" in os.environ,
    FORCE_SCRIPT_NAME=os.environ.get("FORCED"),
    CORS_ALLOWED_ORIGINS=["https://page.example"],
)


def sign_in(get_response):
    @async_unsafe  # as the real one is, since it reads the database
    def user(request):
        name = request.headers.get("x-user")
        return SimpleNamespace(pk=name, is_authenticated=bool(name))

    def middleware(request):
        request.user = SimpleLazyObject(lambda: user(request))
        return get_response(request)

    return middleware


def too_many(request, error):
    return HttpResponse(status=429)


def hello(request):
    return HttpResponse(str(request.limited))


async def hello_async(request):
    return hello(request)


def tenant(group, request):
    return request.GET.get("tenant", "")


def plan(group, request):
    return None if "free-pass" in request.GET else (2, 86_400)


class Page(View):
    @method_decorator(ratelimit(key="user_or_ip", rate="2/d"))
    def get(self, request):
        return hello(request)


class AsyncPage(View):
    @method_decorator(ratelimit(key="user_or_ip", rate="2/d"))
    async def get(self, request):
        return hello(request)


@method_decorator([ratelimit(key="user", rate="2/d"), csrf_exempt], name="dispatch")
class AsyncDispatch(View):
    async def get(self, request):
        return hello(request)


def usage(request):
    return JsonResponse(
        get_usage(request, "usage", key="ip", rate="2/d", increment="spend" in request.GET)
    )


def reply(request):
    status, headers = answer_to(request.GET)
    return HttpResponse(status=status, headers=headers)


views = {
    "reply": reply,
    "function": ratelimit(key="user_or_ip", rate="2/d")(hello),
    "async": ratelimit(key="user", rate="2/24h")(hello_async),
    "class": Page.as_view(),
    "async-class": AsyncPage.as_view(),
    "async-dispatch": AsyncDispatch.as_view(),
    "soft": ratelimit("soft", "ip", "2/86400", block=False)(hello),
    "unsafe": ratelimit("unsafe", "post:name", "2/d", ratelimit.UNSAFE)(hello),
    "query": ratelimit("query", "get:q", "2/d")(hello),
    "header": ratelimit("header", "header:x-key", "2/d")(hello),
    "callables": ratelimit("callables", tenant, plan)(hello),
    "dotted": ratelimit("callables", f"{__name__}.tenant", f"{__name__}.plan")(hello_async),
    "usage": usage,
    "endless": ratelimit("endless", "ip", (sys.maxsize, 60))(hello),
    "forever": ratelimit("forever", "ip", (2, sys.maxsize))(hello),
    "negative": ratelimit("negative", "ip", (-1, 60))(hello),
    "stated": lambda request: JsonResponse(
        get_usage(request, "stated", key="ip", rate=(int(request.GET["count"]), 60))
    ),
    "<path:rest>": lambda request, rest: HttpResponse(),
}
urlpatterns = [path(name, view) for name, view in views.items()]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
wsgi_with_rules = WSGIMiddleware(wsgi, Client(ADDRESS, domain="test", timeout=10))
asgi_with_rules = ASGIMiddleware(asgi, AsyncClient(ADDRESS, domain="test", timeout=10))
