"""The decoder of each operation that has routes."""

from collections.abc import Callable
from functools import partial

from engines.ops.configs import Frozen
from engines.ops.resolve import OPERATIONS
from service.wire.body import Message
from service.wire.call import Call, decode
from service.wire.chain import ChainConfig, decode_chain
from service.wire.sources import Lookup

DECODERS: dict[str, Callable[[Message, Lookup, type[Frozen] | None], Call]] = {
    **{operation.op: partial(decode, operation) for operation in OPERATIONS},
    ChainConfig.op: decode_chain,
}
