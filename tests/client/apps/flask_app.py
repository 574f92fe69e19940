import time

from flask import Flask, request

from ratekeeper import Client
from ratekeeper.wsgi import RateLimitMiddleware
from tests.client.apps.common import ADDRESS, answer_to, may_finish

limiter = Client(ADDRESS, domain="test", timeout=10)
limiter.check({})  # before gunicorn forks

app = Flask(__name__)
app.config["PROPAGATE_EXCEPTIONS"] = True
app.wsgi_app = RateLimitMiddleware(
    app.wsgi_app, limiter, attributes=lambda environ: {"app": "mine"}
)


@app.get("/stream")
def stream():
    while not may_finish():
        yield b"more\n"
        time.sleep(0.02)


@app.get("/reply")
def reply():
    status, headers = answer_to(request.args)
    if echoed := request.headers.get("ratekeeper-cost"):
        headers["Ratekeeper-Cost"] = echoed
    return "", status, headers


@app.get("/<path:path>")
def page(path):
    if path == "crash":
        raise RuntimeError("on purpose")
    return "hello"
