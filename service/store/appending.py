"""Which rows a tensor takes, and how its segments stay few as they arrive."""

from service.errors import HttpError
from service.store import segments
from service.store.catalog import Tensor
from service.store.elements import Spec
from service.store.manifest import Manifest, Run
from service.store.staging import Staging

MERGED_BYTES = 8 << 20  # The largest segment that merging writes, so that no append is slow.


def extended(tensor: Manifest, rows: Spec) -> Spec:
    name, shape = tensor.name, tensor.shape
    if not shape:
        raise HttpError("rows.mismatch", f"{name} is a scalar, so it has no axis to append along")
    if rows.dtype != tensor.dtype or not rows.shape or rows.shape[1:] != shape[1:]:
        wanted = ", ".join(["n", *map(str, shape[1:])])
        message = (
            f"the rows are {rows.dtype} {list(rows.shape)}, but {name} is {tensor.dtype} "
            f"{list(shape)}; send {tensor.dtype} [{wanted}]"
        )
        raise HttpError("rows.mismatch", message)
    return Spec(tensor.dtype, (shape[0] + rows.shape[0], *shape[1:])).checked(name)


def merge_tail(tensor: Tensor, stage: Staging) -> tuple[Run, ...]:
    """Fold small last segments into the draft, as a binary counter carries. Returns all runs."""
    draft = stage.drafts[tensor.name]
    runs, parts = list(tensor.manifest.segments), [each.rows for each in tensor.stored.segments]
    rows, size = draft.run.rows, draft.spec.nbytes
    while runs and runs[-1].rows < 2 * rows:
        size += parts[len(runs) - 1].nbytes
        if size > MERGED_BYTES and runs[-1].rows:  # An empty segment goes at no cost.
            break
        rows += runs.pop().rows
    if rows > draft.run.rows:
        stage.expect({tensor.name: Spec(draft.spec.dtype, (rows, *draft.spec.shape[1:]))})
        for part in (*parts[len(runs) :], segments.mapped(draft.path)):
            stage.write_array(part)
    return (*runs, stage.drafts[tensor.name].run)
