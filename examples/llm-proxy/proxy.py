"""A streaming proxy for an OpenAI-style chat API, which keeps each user within a budget.

docs/budgets.md says how to run it.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from decimal import Decimal
from typing import Annotated, Any

import httpx
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from ratekeeper import AsyncClient, Decision, RateLimited, Unavailable, Usage

MODEL = os.environ["VENDOR_MODEL"]  # The prices are this model's, so a user cannot choose another.
USD_PER_INPUT_TOKEN = Decimal("3.00") / 1_000_000
USD_PER_OUTPUT_TOKEN = Decimal("15.00") / 1_000_000
USERS_BY_KEY: dict[str, str] = json.loads(os.environ["USERS_BY_KEY"])

app = FastAPI()
# Calls cost money, so none is made while the budget cannot be checked.
limiter = AsyncClient(
    os.environ.get("RATEKEEPER", "127.0.0.1:8081"),
    domain="llm-proxy",
    on_failure="closed",
    timeout=5,
)
vendor = httpx.AsyncClient(
    base_url=os.environ["VENDOR_URL"],
    headers={"Authorization": f"Bearer {os.environ['VENDOR_KEY']}"},
    timeout=httpx.Timeout(120, connect=5),
)


class Message(BaseModel):
    role: str
    content: str


class Chat(BaseModel):
    """The part of a chat request that is passed on. Other fields could raise its cost."""

    messages: list[Message] = Field(min_length=1)
    max_tokens: int = Field(default=1024, gt=0, le=8192)

    def most_input_tokens(self) -> int:
        """Return a bound that needs no tokenizer, since a token has at least one byte."""
        return len(json.dumps(self.model_dump()["messages"], ensure_ascii=False).encode())


def costs(input_tokens: int, output_tokens: int) -> dict[str, int | Decimal]:
    usd = input_tokens * USD_PER_INPUT_TOKEN + output_tokens * USD_PER_OUTPUT_TOKEN
    return {"input": input_tokens, "output": output_tokens, "usd": usd}


async def caller(
    key: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> dict[str, str]:
    """Return the attributes that name a budget. A made-up key must not get a fresh one."""
    if key.credentials not in USERS_BY_KEY:
        raise HTTPException(401, "This API key is unknown.")
    return {"user": USERS_BY_KEY[key.credentials]}


Caller = Annotated[dict[str, str], Depends(caller)]


async def budget(who: Caller, chat: Chat) -> AsyncIterator[Decision]:
    """Reserve the most that a call can cost, so that parallel calls cannot overspend.

    FastAPI ends a dependency after its response, however that ends, and the hold then settles.
    """
    most = costs(chat.most_input_tokens(), chat.max_tokens)
    async with limiter.hold(who, most, estimate=True) as decision:
        yield decision


Budget = Annotated[Decision, Depends(budget)]


async def vendor_reply(chat: Chat, decision: Budget) -> AsyncIterator[httpx.Response]:
    """Open the vendor's stream. It is closed with the response, which stops the spending."""
    options = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    request = vendor.build_request("POST", "/chat/completions", json=chat.model_dump() | options)
    try:
        reply = await vendor.send(request, stream=True)
    except httpx.TransportError as error:
        # After any later failure the vendor may still bill the call, so the estimate stands.
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout):
            decision.used_so_far(costs(0, 0))
        raise HTTPException(502, "The vendor does not answer.") from None
    async with aclosing(reply):
        if not reply.is_success:
            decision.used_so_far(costs(0, 0))
            raise HTTPException(502, f"The vendor answered {reply.status_code}.")
        decision.used_so_far(costs(chat.most_input_tokens(), 0))
        yield reply


async def relay(reply: httpx.Response, chat: Chat, decision: Decision) -> AsyncIterator[str]:
    """Pass the events on. Until the vendor's own count comes last, each one counts as a token."""
    input_tokens, output_tokens = chat.most_input_tokens(), 0
    async for line in reply.aiter_lines():
        if line.startswith("data:") and line[5:].strip() != "[DONE]":
            event: dict[str, Any] = json.loads(line[5:])
            if counted := event.get("usage"):
                input_tokens, output_tokens = counted["prompt_tokens"], counted["completion_tokens"]
            elif any(each["delta"].get("content") for each in event.get("choices", ())):
                output_tokens += 1
            decision.used_so_far(costs(input_tokens, output_tokens))
        yield line + "\n"


@app.post("/v1/chat/completions")
async def complete(
    chat: Chat, decision: Budget, reply: Annotated[httpx.Response, Depends(vendor_reply)]
) -> StreamingResponse:
    events = relay(reply, chat, decision)
    return StreamingResponse(events, headers=decision.headers(), media_type="text/event-stream")


@app.get("/v1/usage")
async def usage(who: Caller) -> list[Usage]:
    try:
        return await limiter.usage(who)
    except Unavailable:
        raise HTTPException(503, "Usage cannot be read at the moment.") from None


@app.exception_handler(RequestValidationError)
async def reject(request: Request, invalid: RequestValidationError) -> JSONResponse:
    """Name the faults without the input, since FastAPI's own handler cannot echo a NaN."""
    faults = [{"loc": each["loc"], "msg": each["msg"]} for each in invalid.errors()]
    return JSONResponse({"detail": faults}, 422)


@app.exception_handler(RateLimited)
async def refuse(request: Request, refusal: RateLimited) -> JSONResponse:
    decision = refusal.decision
    status = decision.response.status if decision.response else 429
    return JSONResponse({"detail": str(refusal)}, status, decision.headers())
