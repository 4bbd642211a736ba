"""Tensors on their way to disk. A binary body is held a block at a time, whatever its size."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive

from engines.ops.dtypes import ALL_DTYPES, Array, name_of
from engines.ops.rules import one_of
from service.errors import HttpError, invalid, show, unreadable
from service.scheduling.budget import Reservation
from service.settings import Settings
from service.store import segments
from service.store.elements import ELEMENTS, Spec
from service.store.staging import Staging
from service.store.threads import WRITERS
from service.wire import checkpoints, fields, forms, json, lists, npy, safetensors
from service.wire.body import Body, parse_aside
from service.wire.operands import TypedOperand
from service.wire.reply import BINARY
from service.wire.tables import reader as tables
from service.wire.tables.layout import Hints, Layout

BLOCK_BYTES = 4 << 20
MAX_HEADER_BYTES = 16 << 20  # Of a checkpoint: some 100,000 tensors.
FORMS = (npy.MEDIA_TYPE, safetensors.MEDIA_TYPE, json.MEDIA_TYPE, *tables.MEDIA_TYPES)

_CURLS = "application/x-www-form-urlencoded"
_UNTYPED = ("", _CURLS, "application/octet-stream")

Begin = Callable[[Mapping[str, Spec]], Staging]  # It may block, and may refuse the tensors.


class Upload:
    def __init__(
        self,
        headers: Mapping[bytes, bytes],
        receive: Receive,
        settings: Settings,
        reservation: Reservation,
    ) -> None:
        self._media_type, self._options = forms.declared_type(headers)
        self._body, self._length = Body.streaming(headers, receive, settings.max_upload_bytes)
        self.renamed: dict[str, str] = {}  # A checkpoint's names that the store cannot have.
        self._settings = settings
        self._reservation = reservation
        self._ahead = bytearray()
        self._taken = 0

    @asynccontextmanager
    async def tensor(
        self, name: str, begin: Begin, bare_dtype: str, asked: str | None
    ) -> AsyncIterator[Staging]:
        """The body's one tensor, drafted as `name`. The dtype of a text table may be `asked`."""
        form, head = await self._form(FORMS), None
        bare_dtype = bare_dtype if bare_dtype in ALL_DTYPES else "float64"
        if asked is not None and form not in tables.MEDIA_TYPES:
            message = "dtype is for a text table; send one as text/csv, or leave dtype out"
            raise invalid("field.value", "dtype", message)
        if form not in BINARY:
            is_json = form == json.MEDIA_TYPE
            array = (
                await self._read_json(bare_dtype)
                if is_json
                else (await self.table(asked or bare_dtype))[0]
            )
            async with _staged(begin, {name: Spec(name_of(array.dtype), array.shape)}) as stage:
                await run_in_threadpool(stage.write_array, array)
                yield stage
            return
        if form == npy.MEDIA_TYPE:
            head = npy.read_head(await self._peek(npy.MAX_HEADER_BYTES), "the body")
            await self._take(head.size)
            if head.dtype.name not in ELEMENTS:
                message = f"the body holds {head.dtype.name}; the store takes {one_of(ELEMENTS)}"
                raise HttpError("tensor.dtype", message)
            spec = Spec(head.dtype.name, head.shape)
        else:
            specs, _ = await self._read_safetensors_header()
            if len(specs) != 1:
                message = (
                    f"the body holds {len(specs)} tensors, and this route takes one; "
                    "POST a checkpoint to /v1/tensors"
                )
                raise invalid("field.value", "", message)
            [spec] = specs.values()
        async with self._streamed(begin, {name: spec}) as stage:
            if head and (head.fortran_order or not head.dtype.isnative):
                await run_in_threadpool(stage.reorder, name, head.dtype, head.fortran_order)
            yield stage

    @asynccontextmanager
    async def checkpoint(self, prefix: str, begin: Begin) -> AsyncIterator[Staging]:
        """Every tensor of a safetensors body, drafted under its own name after `prefix`."""
        await self._form((safetensors.MEDIA_TYPE,))
        specs, metadata = await self._read_safetensors_header()
        tied = checkpoints.tied_names(specs, metadata)
        names = checkpoints.stored_names([*specs, *tied], prefix)
        self.renamed = {old: new for old, new in names.items() if new != prefix + old}
        async with self._streamed(begin, {names[x]: y for x, y in specs.items()}) as stage:
            await run_in_threadpool(stage.tie, {names[x]: names[y] for x, y in tied.items()})
            yield stage

    async def table(self, dtype: str) -> tuple[Array, Layout]:
        hints, text = Hints.of(self._options), await self._read_text(tables.EXPANSION, "a table")
        if self._media_type == _CURLS and b"\n" not in text and b"\r" not in text:
            raise unreadable(
                "the table is one line; curl's -d drops line ends, so use -T or --data-binary"
            )
        if advice := checkpoints.advice_for(text):
            raise unreadable(f"the body is not a text table{advice}")
        return await parse_aside(len(text), lambda: tables.read(text, hints, dtype))

    async def _form(self, allowed: tuple[str, ...]) -> str:
        if self._media_type not in allowed + _UNTYPED:
            message = (
                f"Content-Type is {show(self._media_type)}; "
                f"send the file itself as the body, as {one_of(allowed)}"
            )
            raise HttpError("body.type", message, "Content-Type")
        self._admit(self._length or 0)
        if self._media_type in allowed:
            return self._media_type
        start = await self._peek(safetensors.PREFIX_BYTES)
        if len(allowed) == 1 or (start[5:] == bytes(3) and not start.startswith(npy.MAGIC)):
            return safetensors.MEDIA_TYPE
        if start.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"[", b"{"):
            return json.MEDIA_TYPE
        is_binary = start.startswith((*checkpoints.MAGICS, npy.MAGIC)) or not start
        return npy.MEDIA_TYPE if is_binary else tables.MEDIA_TYPE

    async def _read_json(self, bare_dtype: str) -> Array:
        text = await self._read_text(1 + json.EXPANSION, "JSON")
        return await parse_aside(len(text), lambda: _operand(text, bare_dtype))

    async def _read_text(self, expansion: int, kind: str) -> bytes:
        blocks, limit = [], self._settings.max_body_bytes
        while block := await self._take(BLOCK_BYTES):
            if (size := max(self._length or 0, self._taken)) > limit:
                message = f"the body has at least {size} bytes; the limit for {kind} is {limit}"
                raise HttpError("body.too_large", message)
            self._reservation.add(
                len(block) * expansion, f"parsing {kind} (binary forms need less)"
            )
            blocks.append(block)
        return b"".join(blocks)

    async def _read_safetensors_header(self) -> tuple[dict[str, Spec], object]:
        start = await self._take(safetensors.PREFIX_BYTES)
        size = int.from_bytes(start, "little")
        if size > MAX_HEADER_BYTES or len(start) < safetensors.PREFIX_BYTES:
            message = (
                f"the body is not safetensors: it begins with {bytes(start)!r}, "
                f"which should be the length of a header of at most {MAX_HEADER_BYTES} bytes"
                f"{checkpoints.advice_for(bytes(start))}"
            )
            raise unreadable(message)
        self._reservation.add(size * json.EXPANSION, "the safetensors header")
        text = await self._take(size)
        if len(text) < size:
            raise unreadable(f"the body ends within its safetensors header of {size} bytes")
        return await parse_aside(size, lambda: safetensors.read_header(bytes(text)))

    @asynccontextmanager
    async def _streamed(self, begin: Begin, specs: Mapping[str, Spec]) -> AsyncIterator[Staging]:
        start, size = self._taken, sum(spec.nbytes for spec in specs.values())
        if self._length is not None and self._length != start + size:
            raise _wrong_size(size, self._length - start)
        self._admit(start + size)
        self._reservation.add(min(size, BLOCK_BYTES), "a block of the body")
        async with _staged(begin, specs) as stage:
            # Writes that end on huge pages' edges let the page cache hold a table in such pages.
            wanted = BLOCK_BYTES - len(segments.HEADER)
            while block := await self._take(wanted):
                wanted = BLOCK_BYTES
                if self._taken - start > size:
                    raise _wrong_size(size, "more")
                await run_in_threadpool(stage.write, memoryview(block))
            if self._taken - start < size:
                raise _wrong_size(size, self._taken - start)
            yield stage

    def _admit(self, size: int) -> None:
        if size > (limit := self._settings.max_upload_bytes):
            message = f"the body has {size} bytes; the limit for an upload is {limit}"
            raise HttpError("body.too_large", message)

    async def _peek(self, size: int) -> bytes:
        await self._receive(size)
        return bytes(self._ahead[:size])

    async def _take(self, size: int) -> bytearray:
        """Fewer bytes come back only if the body ends first."""
        await self._receive(size)
        block, self._ahead = self._ahead, self._ahead[size:]
        del block[size:]
        self._taken += len(block)
        return block

    async def _receive(self, size: int) -> None:
        while len(self._ahead) < size and (chunk := await self._body.read()):
            self._ahead += chunk


@asynccontextmanager
async def _staged(begin: Begin, specs: Mapping[str, Spec]) -> AsyncIterator[Staging]:
    stage = await WRITERS.run(begin, specs)
    try:
        yield stage
    finally:
        await run_in_threadpool(stage.close)


def _wrong_size(listed: int, present: int | str) -> HttpError:
    message = (
        f"the header lists {listed} bytes, but {present} follow it; "
        "send the whole file, unaltered (with curl, by -T or --data-binary)"
    )
    return unreadable(message)


def _operand(text: bytes, bare_dtype: str) -> Array:
    value = json.parse(text, "the body")
    if lists.is_bare(value):
        return lists.bare_array(value, bare_dtype, "data")
    operand = fields.validate(TypedOperand, value)
    if "data" not in value:
        raise invalid("field.missing", "data", "data is missing; a stored tensor needs values")
    return lists.to_array(operand.data, operand.dtype, "data", operand.shape)
