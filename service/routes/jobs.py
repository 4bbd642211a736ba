"""The routes of jobs, and how an operation's request becomes one."""

import asyncio
import math

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from engines.ops.configs import Frozen
from engines.ops.dtypes import name_of
from service.errors import HttpError, json_response
from service.jobs.record import Job
from service.jobs.runner import Jobs
from service.routes.exchange import Exchange
from service.store.conditions import Conditions
from service.store.elements import ELEMENTS
from service.store.threads import VERIFIERS
from service.wire.download import validators
from service.wire.forms import reply_form
from service.wire.reply import result_reply, stored_reply

PATH = "/v1/jobs"
MAX_LISTED = 100


class DamagedJob(Frozen):
    id: str
    code: str
    message: str


class JobList(Frozen):
    jobs: list[Job] = Field(description=f"The newest {MAX_LISTED}, the newest first.")
    damaged: list[DamagedJob] = Field(description="Those among them that cannot be read.")


async def submit(jobs: Jobs, op: str, exchange: Exchange) -> ASGIApp:
    exchange.executor.store.check_writable(None, "Prefer")
    message = await exchange.read_message()
    call = await exchange.decode(op, message)
    exchange.deadline = math.inf  # A job's time counts from its saving.
    executable = await exchange.executor.accept(call, exchange)
    conditions = Conditions() if call.store_as is None else exchange.conditions_for(call.store_as)
    exchange.reservation.check(executable.memory_bytes, "the result and scratch")
    for name, array in message.attachments.items():  # A `c` that is never read may be anything.
        if name_of(array.dtype) not in ELEMENTS:
            raise HttpError("tensor.dtype", f"a job cannot keep {array.dtype.name}", name)
    if (snapshot := exchange.snapshot).unverified:
        await VERIFIERS.run(snapshot.verify)
    versions = snapshot.tensors.values()
    job = await jobs.add(op, exchange.form.media_type, conditions, message, versions)
    headers = {"Location": f"{PATH}/{job.id}", "Preference-Applied": "respond-async"}
    return json_response(job.model_dump(mode="json"), status_code=202, headers=headers)


def router(jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix=PATH, tags=["jobs"], generate_unique_id_function=lambda x: x.name)
    folder = jobs.folder

    @routes.get("", summary="List the newest jobs, and the oldest open one")
    def list_jobs() -> JobList:
        found, damaged = [], []
        for job in sorted({*folder.ids()[-MAX_LISTED:], *folder.open_ids()[:1]}, reverse=True):
            try:
                found.append(folder.read(job).job)
            except HttpError as error:
                if error.code != "job.unknown":
                    damaged.append(DamagedJob(id=job, code=error.code, message=error.message))
        return JobList(jobs=found, damaged=damaged)

    @routes.get("/{id}", summary="Read a job's state")
    def get_job(id: str) -> Job:
        return folder.read(id).job

    @routes.post("/{id}/cancel", summary="Cancel an open job, and keep its record", status_code=204)
    def cancel_job(id: str) -> None:
        jobs.store.check_writable(None)
        if not folder.cancel(id):
            state = folder.read(id).job.state
            raise HttpError("job.ended", f"the job is already {state}, so it cannot be cancelled")

    @routes.delete("/{id}", summary="Cancel a job, or forget one that has ended", status_code=204)
    def delete_job(id: str) -> None:
        jobs.store.check_writable(None)
        if not (folder.cancel(id) or folder.forget(id)):
            folder.read(id)  # Which says that there is none.

    @routes.get("/{id}/result", summary="The reply that the operation would have given at once")
    async def get_result(id: str, request: Request) -> Response:
        record = await asyncio.to_thread(folder.read, id)
        if (job := record.job).state != "done":
            detail = f": {job.error['detail']}" if job.error else ""
            raise HttpError("job.not_done", f"the job is {job.state}, so it has no result{detail}")
        if record.stored:
            return stored_reply(record.stored, record.facts, record.seconds)
        results = await VERIFIERS.run(folder.results, record)
        accept = request.headers.get("Accept", "").encode("latin-1")
        dtypes = [name_of(array.dtype) for array in results.values()]
        media_type = reply_form(accept, record.request_type, *dtypes)
        default_type = reply_form(b"", record.request_type, *dtypes)
        conditions = Conditions.of(request.scope["headers"])
        headers, is_unmodified = validators(conditions, "the result", id, media_type, default_type)
        if is_unmodified:
            return Response(status_code=304, headers=headers)
        reply = result_reply(results, media_type, record.facts, record.seconds)
        reply.headers.update(headers)
        return reply

    return routes
