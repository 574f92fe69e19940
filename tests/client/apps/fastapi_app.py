import asyncio
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import StreamingResponse

from ratekeeper import AsyncClient, Decision, Limit
from ratekeeper.asgi import RateLimitMiddleware, ReportMiddleware
from ratekeeper.fastapi import rate_limit
from tests.client.apps.common import ADDRESS, answer_to, may_finish

limiter = AsyncClient(ADDRESS, domain="test", timeout=10)


def build(*dependencies):
    app = FastAPI(dependencies=dependencies)

    @app.get("/stream")
    async def stream():
        async def chunks():
            while not may_finish():
                yield b"more\n"
                await asyncio.sleep(0.02)

        return StreamingResponse(chunks())

    @app.get("/reply")
    async def reply(request: Request):
        status, headers = answer_to(request.query_params)
        if "raised" in request.query_params:
            raise HTTPException(status)
        if echoed := request.headers.get("ratekeeper-cost"):
            headers["Ratekeeper-Cost"] = echoed
        return Response(status_code=status, headers=headers)

    @app.get("/inline")
    async def inline(
        decision: Annotated[Decision, Depends(rate_limit(limiter, limit=Limit("2/d")))],
    ):
        return decision.remaining

    @app.get("/{path:path}")
    async def page(path: str):
        if path == "crash":
            raise RuntimeError("on purpose")
        return "hello"

    return app


with_dependency = build(Depends(rate_limit(limiter, lambda request: {"app": "mine"})))
with_reports = build(Depends(rate_limit(limiter)))
with_reports.add_middleware(ReportMiddleware)
with_middleware = build()
with_middleware.add_middleware(
    RateLimitMiddleware, client=limiter, attributes=lambda scope: {"app": "mine"}
)


@with_middleware.websocket("/api/socket")
async def talk(socket: WebSocket):
    await socket.accept()
    await socket.send_text("hello")
