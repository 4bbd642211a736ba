"""`gemm run` and `gemm chain`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from gemm_client._command import files, views
from gemm_client._command.flags import (
    AsJson,
    OperationFlags,
    Output,
    StoreAs,
    Url,
    with_operation_flags,
)
from gemm_client._command.progress import connect
from gemm_client._command.terminal import notes, print_json
from gemm_client._documents import describe
from gemm_client._operands import Step
from gemm_client._options import OPERANDS
from gemm_client._replies import Result
from gemm_client._text import duration

Operand = Annotated[str, Argument(help="A .npy or .safetensors file, or @NAME of a stored tensor.")]


@with_operation_flags
def run(
    a: Operand,
    b: Operand,
    flags: OperationFlags,
    output: Output = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run an operation, and print, save or store its result."""
    arguments = flags.arguments(a, b, files.read_operand)
    _check_destination(arguments, output, as_json)
    with connect(url) as client:
        result = client.run(flags.operation, **arguments)
    _deliver(result, output, as_json)


def chain(
    document: Annotated[Path, Argument(help="The chain as JSON, as /v1/chain takes it.")],
    attached: Annotated[
        list[str] | None, Argument(metavar="[NAME=FILE]...", help='For {"attached": "NAME"}.')
    ] = None,
    store_as: StoreAs = None,
    output: Output = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run several operations, whose intermediates stay on the server."""
    operands = dict(map(_attachment, attached or ()))
    with files.blaming(document):
        match json.loads(document.read_bytes()):
            case {"steps": list(given), **options}:
                steps = [_step(each, operands) for each in given]
            case _:
                raise ValueError('not a chain; write {"steps": [{"id": "y", "op": "gemm", …}]}')
    options |= {"store_as": store_as} if store_as is not None else {}
    _check_destination(options, output, as_json)
    with connect(url) as client:
        result = client.chain(*steps, **options)
    _deliver(result, output, as_json)


def _attachment(text: str) -> tuple[str, object]:
    name, _, file = text.partition("=")
    if not (name and file):
        raise files.UsageError(f"{text}: write NAME=FILE, such as x=input.npy")
    return name, files.read_operand(file)


def _step(fields: Any, operands: dict[str, object]) -> Step:
    if not isinstance(fields, dict) or "self" in fields:
        raise ValueError("each step is an object with id, op and that operation's fields")
    for name in OPERANDS:
        match fields.get(name):
            case {"attached": str(source)} if source in operands:
                fields[name] = operands[source]
    implied: dict[str, Any] = {
        "id": None,
        "op": None,
        "a": operands.get("a"),
        "b": operands.get("b"),
    }
    return Step(**implied | fields)  # The server says what is missing.


def _check_destination(options: dict[str, Any], output: Path | None, as_json: bool) -> None:
    is_stored = options.get("store_as") is not None
    if output and is_stored:
        raise files.UsageError("a stored result stays on the server; fetch it with gemm get")
    if output:
        files.check_output(
            output, (".safetensors",) if options.get("top_k") else files.ARRAY_SUFFIXES
        )
    elif as_json and not is_stored:
        raise files.UsageError("--json describes the result, so give its values a file with -o")


def _deliver(result: Result, output: Path | None, as_json: bool) -> None:
    outputs = result.outputs
    if output:
        files.write_arrays(output, outputs)
    else:
        for name, array in outputs.items():
            print(array if len(outputs) == 1 else f"{name}\n{array}")
    described: dict[str, Any] = {name: describe(array) for name, array in outputs.items()}
    described = described or {"stored": result.stored}
    if as_json:
        how = {"engine": result.engine, "kernel": result.kernel, "merged": result.merged}
        print_json(described | how | {"seconds": result.seconds})
        return
    what = " and ".join(views.tensor(each["dtype"], each["shape"]) for each in described.values())
    took, where = duration(result.seconds["compute"]), f"{result.engine}, kernel {result.kernel}"
    kept = f"; stored as {result.stored['name']}" if result.stored else ""
    notes.print(f"{what} in {took} on {where}{kept}")
