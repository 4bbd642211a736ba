"""An inference response."""

import asyncio
import json
from collections.abc import Iterator, Mapping

import numpy as np
from starlette.types import ASGIApp

from engines.ops.dtypes import name_of
from engines.ops.request import Arrays, TensorSpec
from engines.ops.rules import one_of
from service.errors import invalid, show
from service.scheduling.budget import Reservation
from service.wire import coding
from service.wire import json as wire_json
from service.wire.framing import Headers
from service.wire.inference.request import DATATYPE_OF, LENGTH_HEADER, NO_PARAMETERS, Head
from service.wire.movers import Pieces
from service.wire.reply import Reply, bytes_of, result_headers

VERSION = "1"  # Of every model.
TEXT_BYTES_PER_VALUE = 48  # Its digits, in their pieces and joined.


class Response:
    """It is settled before the work is done, so that no work is done in vain."""

    def __init__(
        self, model: str, head: Head, specs: Mapping[str, TensorSpec],
        headers: Mapping[bytes, bytes], reservation: Reservation,
    ) -> None:  # fmt: skip
        self._model, self._id = model, head.id
        wishes = {x.name: x.parameters and x.parameters.binary_data for x in head.outputs or ()}
        default = (head.parameters or NO_PARAMETERS).binary_data_output
        self._is_binary = {
            name: bool(default if wish is None else wish)
            for name, wish in (wishes or dict.fromkeys(specs)).items()
        }
        # Most HTTP libraries offer several codings unasked. One alone is a caller's own choice.
        offered = headers.get(b"accept-encoding", b"").strip().lower()
        self._coding = offered if offered in coding.WINDOW_BITS else None
        for name, is_binary in self._is_binary.items():
            if name not in specs:
                message = f"there is no output {show(name)}; ask for {one_of(specs)}"
                raise invalid("field.value", "outputs", message)
            if specs[name].dtype not in DATATYPE_OF:
                message = f"{name} is {specs[name].dtype}, which this protocol lacks; use /v1"
                raise invalid("field.value", "outputs", message)
            if not is_binary:
                size = int(np.prod(specs[name].shape)) * TEXT_BYTES_PER_VALUE
                reservation.add(size, "the result as JSON (binary outputs need less)")
            if self._coding:
                reservation.add(specs[name].nbytes, "the compressed result")

    async def reply(
        self, results: Arrays, facts: Mapping[str, object], seconds: Mapping[str, float]
    ) -> ASGIApp:
        headers = result_headers(facts, seconds)
        as_text = [results[name] for name, is_binary in self._is_binary.items() if not is_binary]
        if self._coding or not wire_json.is_one_piece(*as_text):
            pieces = await asyncio.to_thread(self._write, results, facts, headers)
        else:
            pieces = self._write(results, facts, headers)
        return Reply(headers, pieces)

    def _write(self, results: Arrays, facts: Mapping[str, object], headers: Headers) -> Pieces:
        text = b"".join(self._text(results, facts))
        binary = [results[name] for name, is_binary in self._is_binary.items() if is_binary]
        media_type = "application/octet-stream" if binary else wire_json.MEDIA_TYPE
        headers.append((b"content-type", media_type.encode()))
        if binary:
            text += b" " * (-len(text) % 8)  # So that the caller's tensors are aligned.
            headers.append((LENGTH_HEADER, b"%d" % len(text)))
        pieces: Pieces = [text, *map(bytes_of, binary)]
        if self._coding:
            headers.append((b"content-encoding", self._coding))
            return coding.compress(pieces, self._coding)
        return pieces

    def _text(self, results: Arrays, facts: Mapping[str, object]) -> Iterator[bytes]:
        fields = {"model_name": self._model, "model_version": VERSION, "parameters": facts}
        yield _opened(fields if self._id is None else fields | {"id": self._id}) + b'"outputs":['
        for place, (name, is_binary) in enumerate(self._is_binary.items()):
            array = results[name]
            datatype = DATATYPE_OF[name_of(array.dtype)]
            yield b"," * bool(place) + _opened(
                {"name": name, "datatype": datatype, "shape": array.shape}
            )
            if is_binary:
                yield b'"parameters":{"binary_data_size":%d}}' % array.nbytes
            else:
                yield from (b'"data":', *wire_json.write_nested(array.reshape(-1)), b"}")
        yield b"]}"


def _opened(fields: Mapping[str, object]) -> bytes:
    """An object to which more members can be added."""
    return json.dumps(fields)[:-1].encode() + b","
