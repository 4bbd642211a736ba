"""Puts the application together."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache, partial

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from service.access.api_key import Key
from service.access.callers import ASSETS_PATH, RefuseForeignPages, RequireKey
from service.errors import AnswerErrors, HttpError
from service.execution import Executor
from service.jobs.runner import Jobs
from service.reference.document import openapi_document
from service.routes import chains, console, dispatch, inference, operations, status, tensors
from service.routes import jobs as job_routes
from service.routes.repeats import Repeats
from service.scheduling.opening import open_engines
from service.scheduling.scheduler import Scheduler
from service.settings import Settings
from service.store.store import Store
from service.telemetry.metrics import Metrics
from service.telemetry.observation import Observe, Observer
from service.wire.connection import Answer

HOUSEKEEPING_SECONDS = 60

log = logging.getLogger(__name__)


def create_app(
    settings: Settings, key: Key | None, stopping: asyncio.Event
) -> tuple[ASGIApp, Answer]:
    """With what answers repeated calls. Whoever runs it sets `stopping` when told to stop."""
    scheduler, store = Scheduler(settings), Store(settings)
    metrics = Metrics(scheduler)
    executor = Executor(scheduler, store, metrics)
    jobs, observer = Jobs(executor, metrics), Observer(metrics)
    repeats = Repeats(executor, observer)
    api = FastAPIOffline(
        title="gemm-service",
        redoc_url=None,
        static_url=ASSETS_PATH,
        lifespan=partial(_lifespan, scheduler, store, jobs),
        exception_handlers={HTTPException: dispatch.refuse_route},
        dependencies=[Depends(dispatch.refuse_query)],
        middleware=[Middleware(AnswerErrors)],
    )
    routers = status.router(scheduler, metrics, stopping), job_routes.router(jobs)
    for router in routers:
        api.include_router(router)
    api.routes.extend(tensors.routes(store, scheduler.budget))
    api.routes.extend(tensors.routes(store, scheduler.budget, chains.HANDLERS, chains.PARAMETERS))
    api.routes.extend(inference.routes(executor, stopping))
    api.routes.extend(console.routes())
    endpoints = operations.endpoints(executor, jobs, repeats) | inference.endpoints(executor)
    for path, endpoint in endpoints.items():  # So that the router can answer 405 for them.
        api.add_route(path, endpoint, ["POST"], include_in_schema=False)  # type: ignore[arg-type]
    keyed = key is not None
    api.openapi = cache(partial(openapi_document, api.routes, keyed))  # type: ignore[method-assign]

    app = dispatch.with_shortcuts(api, endpoints)
    app = RequireKey(app, key) if key else RefuseForeignPages(app, settings.allowed_hosts)
    routes = [route for each in (api, *routers) for route in each.routes]
    return Observe(app, observer, routes), repeats.answer


@asynccontextmanager
async def _lifespan(
    scheduler: Scheduler, store: Store, jobs: Jobs, api: FastAPI
) -> AsyncIterator[None]:
    chores = _open(scheduler), jobs.serve(), _keep_house(store, jobs), _free(store, scheduler)
    tasks = [asyncio.create_task(chore) for chore in chores]  # The port answers meanwhile.
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    scheduler.close()


async def _open(scheduler: Scheduler) -> None:
    try:
        await open_engines(scheduler)
    except Exception:
        log.exception("The engines could not be opened")
        os._exit(1)  # A graceful exit would wait for the requests that wait for the engines.


async def _free(store: Store, scheduler: Scheduler) -> None:
    """A failed request's traceback holds its tensors in a cycle, and so their disk and copies."""
    waited = 0
    while True:
        await asyncio.sleep(1)
        waited = waited + 1 if store.outdated else 0
        if waited > (HOUSEKEEPING_SECONDS if scheduler.is_busy else 1):
            gc.collect()
            waited = -HOUSEKEEPING_SECONDS if store.outdated else 0  # A download may have them.


async def _keep_house(store: Store, jobs: Jobs) -> None:
    while True:
        for chore in (store.keep_house, jobs.folder.keep_house, store.compact_all):
            try:
                with suppress(HttpError):  # It has been logged.
                    await asyncio.to_thread(chore)
            except Exception as error:  # Such as a shortage, which may be over by the next round.
                log.error("Housekeeping failed: %r", error)
        await asyncio.sleep(HOUSEKEEPING_SECONDS)
