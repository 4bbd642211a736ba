"""Rescoring a table of which the device has only the screen. The host sends the rows that it needs.

`rescore` runs three times. The first asks for the rows that set the bar, and the second for all
that reach it. The third can only raise the bar, and so finds every row that it scores.
"""

from collections.abc import Callable

import numpy as np
import pyopencl as cl

from engines import memory
from engines.opencl.device import arguments
from engines.opencl.device.device_copies import bytes_of
from engines.opencl.device.pipeline import Buffer, Pipeline
from engines.ops.dtypes import Array

FETCHES = 2
GATHERED_BYTES_PER_SECOND = 2e9  # Rows from all over a mapped file, on one thread.
ALL_THERE = arguments.longs(0, 0), None, None  # The last arguments, for a table on the device.


def rescore_fetching(pipeline: Pipeline, rescore: Callable[..., None], rows: Array) -> None:
    """`rescore` launches it, with the last of its arguments."""
    queue, row_bytes = pipeline.device.launches, rows[0].nbytes
    places, asked = pipeline.scratch(4 * len(rows)), pipeline.scratch(4 + 4 * len(rows))
    cl.enqueue_fill_buffer(queue, places, np.full(1, -1, np.int32), 0, 4 * len(rows))
    cl.enqueue_fill_buffer(queue, asked, np.zeros(1, np.int32), 0, 4)
    table: Buffer | None = None
    count, found = 0, np.zeros(1, np.uint32)
    for fetch in range(FETCHES):
        rescore(table, arguments.longs(count, fetch == 0), places, asked)
        cl.enqueue_copy(queue, found, asked)
        if (total := int(found[0])) == count:
            continue
        cl.enqueue_copy(queue, numbers := np.empty(1 + total, np.uint32), asked)
        gathered, longer = memory.empty((total, rows.shape[1]), rows.dtype), total * row_bytes
        rows.take(numbers[1 + count :], 0, gathered[count:], "clip")  # Else it would copy twice.
        earlier, table = table, pipeline.scratch(longer)
        if earlier:
            pipeline.copy(table, earlier, count * row_bytes)
        pipeline.upload(table, bytes_of(gathered), count * row_bytes, longer)
        count = total
    rescore(table, arguments.longs(count, 0), places, asked)
