"""The stored tensors of one request, all as they were at one moment.

A version that this process knew before that moment, and finds still current after it, was current
at it, since versions never come back. So a request that meets no write reads no manifest twice.
"""

import time

from engines.memo import lazy
from service.errors import HttpError
from service.store.catalog import Epoch
from service.store.store import Store, Tensor

TRIES_WITHOUT_LOCK = 3
# A larger tensor is verified while it is multiplied. Rules read the values of none that is larger.
VERIFIED_FIRST_BYTES = 4 << 20


class Snapshot:
    """Use what `get` gave only if `is_settled` is then true, or once `settle` has confirmed it."""

    def __init__(self, store: Store) -> None:
        self.is_settled = True
        self.tensors: dict[str, Tensor] = {}
        self.unverified: list[Tensor] = []  # No result may leave before `verify` has passed them.
        self._store = store
        self._moment = time.monotonic_ns()
        self._refusals: dict[str, HttpError] = {}
        self._has_later = False

    @lazy
    def epoch(self) -> Epoch | None:
        return self._store.epoch()

    def get(self, name: str, field: str = "") -> Tensor:
        if tensor := self.tensors.get(name):
            return tensor
        if refusal := self._refusals.get(name):
            raise HttpError(refusal.code, refusal.message, field)
        tensor = self.tensors[name] = self._store.get(name, field, self.epoch)
        self._has_later |= tensor.since >= self._moment
        if (self._has_later and len(self.tensors) > 1) or not tensor.is_verified:
            self.is_settled = False
        return tensor

    def settle(self) -> bool:
        """False if `get` would now answer otherwise. This may block."""
        given = dict(self.tensors)
        for _ in range(TRIES_WITHOUT_LOCK):
            if self._is_of_one_moment():
                break
            self._moment = time.monotonic_ns()
            self._read_again()
        if not self._is_of_one_moment():
            with self._store.unchanging():
                self._read_again()
                self._moment = time.monotonic_ns() + 1
        for name, tensor in list(self.tensors.items()):
            if tensor.is_doubted or tensor.manifest.spec.nbytes <= VERIFIED_FIRST_BYTES:
                try:
                    tensor.verify()
                except HttpError as error:
                    self._refuse(name, error)
        self.unverified = [each for each in self.tensors.values() if not each.is_verified]
        self.is_settled = True
        return self.tensors == given

    def verify(self) -> None:
        """This may block."""
        for tensor in self.unverified:
            tensor.verify()

    def _is_of_one_moment(self) -> bool:
        tensors = self.tensors.values()
        return len(tensors) < 2 or all(each.since < self._moment for each in tensors)

    def _read_again(self) -> None:
        for name in list(self.tensors):
            try:
                self.tensors[name] = self._store.get(name)
            except HttpError as error:
                self._refuse(name, error)

    def _refuse(self, name: str, error: HttpError) -> None:
        """The refusal is raised by `get`, which knows the field to blame."""
        del self.tensors[name]
        self._refusals[name] = error
