"""What is known of a job: on disk, and as callers see it."""

import secrets
import time
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from engines.ops.configs import Frozen

ID_PATTERN = "[0-9a-f]{32}"

State = Literal["queued", "running", "done", "failed", "cancelled"]


def new_id() -> str:
    """Ids sort by age."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


class Job(Frozen):
    id: str
    op: str
    state: State = "queued"
    progress: float = Field(default=0, description="From 0 to 1.")
    error: dict[str, Any] | None = Field(default=None, description="If it failed, the problem.")
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Record(BaseModel, frozen=True):
    """job.json"""

    format: Literal[1] = 1
    job: Job
    request_type: str  # It decides the result's default form.
    facts: dict[str, Any] = {}  # Of a job that is done, like the next two.
    seconds: dict[str, float] = {}
    stored: dict[str, Any] | None = None

    def now(self, state: State, **changes: Any) -> "Record":
        job = self.job.model_copy(update={"state": state, **changes})
        return self.model_copy(update={"job": job})
