"""Orders over HTTP, from asyncio. Run: uvicorn fastapi_orders:app"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request, Response
from order import ORDER, Charge, Email, Order, Pay, Place, charge, email
from orders_http import HANDLERS, describe, request_id

import wow


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with wow.aio.open_runtime(os.environ.get("ORDERS_STORE", "orders.db")) as runtime:
        yield {"orders": await runtime.deploy(ORDER, operations={Charge: charge, Email: email})}


async def deployed_orders(request: Request) -> object:
    return request.state.orders


Orders = Annotated[wow.Entities[Order, Place, Pay], Depends(deployed_orders)]
app = FastAPI(lifespan=lifespan, exception_handlers=HANDLERS)


@app.put("/orders/{id}", status_code=201, response_class=Response)
async def place(
    id: str, cents: Annotated[int, Body(embed=True, strict=True)], orders: Orders, request: Request
) -> None:
    await orders.create(id, Place(cents), request_id=request_id(request), within=5)


@app.post("/orders/{id}/payment", status_code=202, response_class=Response)
async def pay(
    id: str, card: Annotated[str, Body(embed=True)], orders: Orders, request: Request
) -> None:
    await orders.send(id, Pay(card), request_id=request_id(request), within=5)


@app.get("/orders/{id}")
async def show(id: str, orders: Orders) -> dict[str, object]:
    return describe(await orders.read(id))
