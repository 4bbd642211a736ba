"""Everything the engines raise.

EngineError
├── InvalidRequestError   the request breaks rules; carries the violations
├── DeadlineError         `timeout_ms` passed before the work was done
└── DeviceError           a device or its driver failed
"""

from collections.abc import Sequence

from engines.ops.rules import Violation


class EngineError(Exception):
    """The root of the tree."""


class InvalidRequestError(EngineError):
    def __init__(self, violations: Sequence[Violation]) -> None:
        super().__init__("; ".join(f"{each.field}: {each.message}" for each in violations))
        self.violations = tuple(violations)


class DeadlineError(EngineError):
    pass


class DeviceError(EngineError):
    pass
