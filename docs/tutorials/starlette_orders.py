"""Orders over HTTP, all in Trio. Run: hypercorn --worker-class trio starlette_orders:app"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from order import ORDER, Charge, Email, Pay, Place, charge, email
from orders_http import HANDLERS, describe, request_id
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import wow

T = TypeVar("T")


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, object]]:
    async with wow.open_runtime(os.environ.get("ORDERS_STORE", "orders.db")) as runtime:
        yield {"orders": await runtime.deploy(ORDER, operations={Charge: charge, Email: email})}


async def parse(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.body(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(422, str(error)) from None


async def place(request: Request) -> Response:
    id, flags = request.path_params["id"], await parse(request, Place)
    await request.state.orders.create(id, flags, request_id=request_id(request), within=5)
    return Response(status_code=201)


async def pay(request: Request) -> Response:
    id, message = request.path_params["id"], await parse(request, Pay)
    await request.state.orders.send(id, message, request_id=request_id(request), within=5)
    return Response(status_code=202)


async def show(request: Request) -> Response:
    return JSONResponse(describe(await request.state.orders.read(request.path_params["id"])))


app = Starlette(
    routes=[
        Route("/orders/{id}", place, methods=["PUT"]),
        Route("/orders/{id}/payment", pay, methods=["POST"]),
        Route("/orders/{id}", show),
    ],
    exception_handlers=HANDLERS,
    lifespan=lifespan,
)
