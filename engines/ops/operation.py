"""What an operation declares. Nothing above the kernels knows more of it than this."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.memo import lazy
from engines.ops.configs import Config
from engines.ops.dtypes import DTYPES, Array
from engines.ops.problem import Problem
from engines.ops.request import Arrays, Request, TensorSpec
from engines.ops.rules import Violation

SCALE_PARTS = "scale", "zero_point"

Lender = Callable[[str], str]  # From an operand's name to its dtype, which is empty if unknown.


@dataclass(frozen=True)
class LastingView:
    """Functions to apply in turn. It can be a key, so what it makes of a stored tensor is kept."""

    steps: tuple[Callable[[Array], Array], ...]

    def __call__(self, array: Array) -> Array:
        for step in self.steps:
            array = step(array)
        return array


class Recipe(NamedTuple):
    """How an input is made: `make(its bytes, the operand of its name, *others)` returns it.

    `make` can be a key, so what it makes of a stored tensor is kept.
    """

    make: Callable[..., Array]
    others: tuple[str, ...]


class Resolution(NamedTuple):
    """What an operation makes of a request.

    A request may have a problem and violations at once, where they leave its meaning clear. A
    forced kernel's rules are then checked too, and the first in the table decides.
    """

    violations: tuple[Violation, ...]
    outputs: Mapping[str, TensorSpec] = {}
    problem: Problem | None = None
    # An input of the problem is the operand or argument of its name, in C order and in the
    # input's dtype. For some, one of these first transposes or repeats it.
    views: Mapping[str, Callable[[Array], Array]] = {}
    rephrase: Callable[[Violation], Violation] = lambda violation: violation  # That of a kernel.
    # Stored operands of which the input is only some rows: these, or those that an operand lists.
    picked: Mapping[str, range | tuple[str, Callable[[Array], Array]]] = {}
    limits: Mapping[str, int] = {}  # For operands that number rows, how many there are.
    recipes: Mapping[str, Recipe] = {}  # In place of views.
    # Another way to the same results, for other kernels. The one with the quicker plan is taken.
    equivalent: "Resolution | None" = None


def dtype_of_others(operation: "Operation", lent: Lender, *_: object) -> str:
    return next((x for x in map(lent, operation.operands) if x in DTYPES), "float64")


def whole_dtype_of(values: object) -> str:
    """For bare numbers of rows, or a bare mask."""
    while isinstance(values, list) and values:
        values = values[0]
    return "bool" if isinstance(values, bool) else "int64"


class Merging:
    """How waiting requests become one, with their rows stacked. Here only their rows differ."""

    own: tuple[str, ...] = ()  # The other operands in which they may differ.

    def shared(self, config: Any) -> Config:
        """What all requests of a group have in common."""
        shared: Config = (
            config.model_copy(update={"timeout_ms": None}) if config.timeout_ms else config
        )
        return shared

    def joined(self, shared: Any, requests: Sequence[Request]) -> Request:
        """The config for them all, and the operands, a row to a row, that stand for their `own`."""
        return Request(shared, ())

    def fill(self, request: Request, own: Arrays, shares: Arrays) -> None:
        """Write one request's rows of those operands. Raises InvalidRequestError."""

    def narrowed(self, config: Any, results: Arrays) -> Arrays:
        """One request's results, from its rows of the joined one's."""
        return results


class Layer(NamedTuple):
    """How an operation multiplies rows by a stored matrix."""

    rows: str  # The operands' names.
    weights: str
    dtypes: Mapping[str, tuple[str, str]]  # Of the rows and of the result, by that of the weights.
    stacks: Callable[[Request], bool]  # Whether other callers' rows may be put below these.
    merging: Merging = Merging()


@dataclass(frozen=True)
class Operation:
    config: type[Config]
    resolve: Callable[[Request, Any], Resolution]  # It is given the request's config too.
    arguments: Callable[[Any], Arrays]  # What kernels read of a valid config: `scalars`, at least.
    required: Mapping[str, str]  # Operands, with the dtypes that `/v2` lists as usual.
    usual_result: str
    optional: tuple[str, ...] = ()
    quantizable: tuple[str, ...] = ()
    scalable: tuple[str, ...] = ()  # Each may come with a scale and a zero point.
    tensor_fields: tuple[str, ...] = ()  # Lists of the config that may also arrive as tensors.
    layer: Layer | None = None
    # For the operand of that name in that document. It may raise InvalidRequestError.
    bare_dtype: Callable[["Operation", Lender, str, Mapping[str, Any]], str] = dtype_of_others
    # Stand-ins for fields of a config whose values only `arguments` tells apart.
    stand_ins: Callable[[Any], dict[str, Any]] = lambda _: {}
    widens_bare: bool = False  # Whether bare values that do not fit a whole dtype are float64.
    is_ranked: bool = False  # Whether its results are always `values` and `indices`.

    @lazy
    def name(self) -> str:
        return self.config.op

    @lazy
    def operands(self) -> tuple[str, ...]:
        return *self.required, *self.optional

    @lazy
    def scales(self) -> tuple[str, ...]:
        """The operands that a document gives within others."""
        return tuple([f"{x}_{part}" for x in self.scalable for part in SCALE_PARTS])

    def results(self, document: Mapping[str, Any]) -> tuple[str, ...]:
        """Their names. Even a faulty document has them."""
        is_ranked = document.get("top_k") and "top_k" in self.config.model_fields
        return ("values", "indices") if is_ranked or self.is_ranked else ("out",)

    def key(self, config: Config) -> Hashable:
        """What it has in common with all configs that break the same rules, and share its plans."""
        given = {name: getattr(config, name) for name in config.model_fields_set - {"timeout_ms"}}
        return self.name, frozenset((given | self.stand_ins(config)).items())
