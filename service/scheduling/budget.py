"""Admission by memory. Only the event loop calls this, so it needs no lock."""

from dataclasses import dataclass
from typing import Self

from service.errors import HttpError


@dataclass(slots=True)
class Budget:
    limit: int
    held: int = 0


@dataclass(slots=True)
class Reservation:
    """What one request holds. It grows as more becomes known, and ends with its `with` block."""

    budget: Budget
    held: int = 0

    def add(self, size: int, purpose: str) -> None:
        budget = self.budget
        if self.held + size > budget.limit:
            message = (
                f"with {purpose} the request needs {self.held + size} bytes of memory; "
                f"the server's budget is {budget.limit}"
            )
            raise HttpError("memory.too_large", message)
        if budget.held + size > budget.limit:
            message = (
                f"{size} bytes are needed for {purpose}, "
                f"and other requests leave {budget.limit - budget.held}; try again"
            )
            raise HttpError("server.full", message)
        budget.held += size
        self.held += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.budget.held -= self.held
