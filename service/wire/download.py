"""A stored tensor on its way out. Its pages are touched on other threads, a block at a time."""

from collections.abc import Iterator, Mapping

import numpy as np
from starlette.responses import StreamingResponse

from service.errors import HttpError
from service.store.catalog import Tensor
from service.store.elements import ELEMENTS
from service.wire import forms, json, multipart, npy, safetensors

BLOCK_BYTES = 1 << 20


def download_form(accept: bytes, dtype: str) -> str:
    """.npy where it can hold the dtype, as for a request that was sent in .npy parts."""
    media_type = forms.reply_form(accept, multipart.MEDIA_TYPE, dtype)
    if ELEMENTS[dtype].is_packed and media_type != safetensors.MEDIA_TYPE:
        raise HttpError("accept.unmet", f"{dtype} comes only as {safetensors.MEDIA_TYPE}", "Accept")
    return media_type


def download(
    tensor: Tensor, media_type: str, headers: Mapping[str, str], with_body: bool
) -> StreamingResponse:
    spec = tensor.manifest.spec
    dtype = ELEMENTS[spec.dtype].numpy
    pieces: Iterator[bytes | memoryview]
    if media_type == json.MEDIA_TYPE:
        pieces = json.write_joined(spec.shape, [each.rows for each in tensor.stored.segments])
    else:
        if media_type == npy.MEDIA_TYPE:
            header = npy.header(dtype, spec.shape)
        else:
            name = "out" if tensor.name == safetensors.METADATA else tensor.name
            header = safetensors.header((name, dtype, spec.shape))
        headers = {**headers, "Content-Length": str(len(header) + spec.nbytes)}
        pieces = _blocks(header, tensor)
    return StreamingResponse(pieces if with_body else (), headers=headers, media_type=media_type)


def _blocks(header: bytes, tensor: Tensor) -> Iterator[bytes | memoryview]:
    yield header
    for segment in tensor.stored.segments:
        data = segment.rows.reshape(-1).view(np.uint8)
        for start in range(0, len(data), BLOCK_BYTES):
            yield data[start : start + BLOCK_BYTES].copy().data  # NumPy copies without the GIL.
