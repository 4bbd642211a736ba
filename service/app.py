"""Puts the application together."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache, partial

from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from service.access import ASSETS_PATH, RequireKey
from service.errors import HttpError, problem, show
from service.reference.document import openapi_document
from service.routes import operations, status, tensors
from service.scheduling.scheduler import Scheduler
from service.settings import Settings
from service.store.store import Store

HOUSEKEEPING_SECONDS = 60

log = logging.getLogger(__name__)


def create_app(settings: Settings) -> ASGIApp:
    scheduler = Scheduler(settings)
    store = Store(settings)
    api = FastAPIOffline(
        title="gemm-service",
        redoc_url=None,
        static_url=ASSETS_PATH,
        lifespan=partial(_lifespan, scheduler, store),
        exception_handlers={HttpError: _refuse, HTTPException: _refuse_route},
    )
    api.include_router(status.router(scheduler))
    api.routes.extend(tensors.routes(store, scheduler.budget))
    api.add_route("/", lambda request: RedirectResponse("docs"), include_in_schema=False)
    endpoints = operations.endpoints(scheduler, store)
    for path, endpoint in endpoints.items():  # So that the router can answer 405 for them.
        api.add_route(path, endpoint, ["POST"], include_in_schema=False)  # type: ignore[arg-type]
    keyed = settings.api_key is not None
    api.openapi = cache(partial(openapi_document, api.routes, keyed))  # type: ignore[method-assign]

    app = _with_shortcuts(api, endpoints)
    return RequireKey(app, settings.api_key.get_secret_value()) if settings.api_key else app


def _with_shortcuts(api: FastAPI, endpoints: Mapping[str, ASGIApp]) -> ASGIApp:
    """Take a POST to one of `endpoints` straight there, past FastAPI's middleware and router."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        target = endpoints.get(scope["path"], api) if scope.get("method") == "POST" else api
        await target(scope, receive, send)

    return app


@asynccontextmanager
async def _lifespan(scheduler: Scheduler, store: Store, api: FastAPI) -> AsyncIterator[None]:
    opening = asyncio.create_task(_open(scheduler))  # The port answers meanwhile.
    housekeeping = asyncio.create_task(_keep_house(store))
    yield
    housekeeping.cancel()
    opening.cancel()
    scheduler.close()


async def _open(scheduler: Scheduler) -> None:
    try:
        await scheduler.open()
    except Exception:
        log.exception("The engines could not be opened")
        os._exit(1)  # A graceful exit would wait for the requests that wait for the engines.


async def _keep_house(store: Store) -> None:
    while True:
        with suppress(HttpError):  # The store has logged it.
            await asyncio.to_thread(store.keep_house)
        await asyncio.sleep(HOUSEKEEPING_SECONDS)


async def _refuse(request: Request, error: Exception) -> Response:
    return problem(error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    path = show(request.scope["path"])
    if error.status_code != 405:
        return problem(HttpError("route.unknown", f"there is no route {path}; /docs lists them"))
    allowed = (error.headers or {}).get("Allow", "GET")
    response = problem(HttpError("route.method", f"{path} takes {allowed}, not {request.method}"))
    response.headers["Allow"] = allowed
    return response
