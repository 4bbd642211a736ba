"""From a message to a call, for each route. A document that comes again is not read again."""

from collections.abc import Callable
from functools import partial

import orjson

from engines.memo import Memo
from engines.ops.configs import Frozen
from engines.ops.request import Arrays
from engines.ops.table import OPERATIONS
from service.store.store import Tensor
from service.wire import saved_chains
from service.wire.body import INLINE_TEXT_BYTES, Message
from service.wire.call import Call, read_call
from service.wire.chain import ChainConfig, read_chain
from service.wire.sources import Finder, Input, Lookup, Sources

Reader = Callable[[Message, Lookup, type[Frozen] | None], tuple[Call, Sources]]

REMEMBERED_BYTES = 16 << 20
CALL_BYTES, EXPANSION = 4 << 10, 64  # A call takes the first, and the second for each byte of text.
LONGEST_SAVED = REMEMBERED_BYTES // EXPANSION // 2  # Of a saved chain that is remembered.

_READERS: dict[str, Reader] = {
    **{name: partial(read_call, operation) for name, operation in OPERATIONS.items()},
    ChainConfig.op: read_chain,
}
ROUTES = tuple(_READERS)

_known = Memo[Call](REMEMBERED_BYTES)


def decode(op: str, message: Message, lookup: Lookup, options: type[Frozen] | None = None) -> Call:
    """`options` is a model of fields that the route takes besides the operation's."""
    if op == ChainConfig.op and saved_chains.may_unfold(message):
        return _decode_unfolded(message, lookup, options)
    return _decode(op, message, lookup, options, INLINE_TEXT_BYTES)


def _decode_unfolded(message: Message, lookup: Lookup, options: type[Frozen] | None) -> Call:
    """The plain chain's finders serve later messages only if its inputs are just the attached."""
    etags: dict[str, str] = {}

    def noting(name: str, field: str) -> Tensor:
        etags[name] = (tensor := lookup(name, field)).etag
        return tensor

    plain = saved_chains.unfolded(message, noting)
    call = _decode(ChainConfig.op, plain, lookup, options, LONGEST_SAVED)
    is_same = all(x is message.attachments.get(name) for name, x in plain.attachments.items())
    if not (is_same and call.finders):
        return call._replace(finders=None)
    name, find = next(iter(call.finders.items()))
    return call._replace(finders={**call.finders, name: partial(_if_unchanged, etags, find)})


def _if_unchanged(etags: dict[str, str], find: Finder, attached: Arrays, lookup: Lookup) -> Input:
    if any(lookup(name, "chain").etag != etag for name, etag in etags.items()):
        raise LookupError("the saved chain has been replaced")
    return find(attached, lookup)


def _decode(
    op: str, message: Message, lookup: Lookup, options: type[Frozen] | None, longest: int
) -> Call:
    document, attachments, implied = message
    is_short, more = len(document or b"") <= longest, orjson.dumps(implied) if implied else None
    key = is_short and (op, document, options, more, *attachments)
    if call := _known.get(key):
        return call.on(call.find(attachments, lookup))
    call, sources = _READERS[op](message, lookup, options)
    if is_short and sources.is_repeatable:
        text = len(document or b"") + sum(map(len, attachments))
        call = _known.keep(
            key, call._replace(finders=sources.finders), CALL_BYTES + EXPANSION * text
        )
    return call.on(sources.inputs)
