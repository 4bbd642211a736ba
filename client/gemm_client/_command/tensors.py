"""`gemm put`, `import`, `ls`, `get` and `rm`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gemm_client._command import files, scales, views
from gemm_client._command.flags import AsJson, Etag, Output, Overwrite, Url, row_numbers
from gemm_client._command.progress import connect
from gemm_client._command.terminal import notes, noting_warnings, print_array, print_json
from gemm_client._replies import TensorInfo

Name = Annotated[str, Argument(help="The stored tensor.")]
Rows = Annotated[str | None, Option(metavar="3,7,10:20", help="Only these rows.")]


def put(
    name: Name,
    file: Annotated[str, Argument(help="A file with one array or table, or FILE:MEMBER.")],
    append: Annotated[bool, Option("--append", help="Add the rows to those stored.")] = False,
    rows: Rows = None,
    etag: Etag = None,
    overwrite: Overwrite = True,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Store a tensor, append rows to one, or overwrite some."""
    if append and rows is not None:
        raise files.UsageError("give --append or --rows, not both")
    path, options = files.split_options(file)
    with connect(url) as client, files.blaming(path), files.advising(path):
        values: Any = files.read_array(file, client) if options or rows is not None else path
        if append:
            stored: TensorInfo = client.append(name, values, etag=etag)
        elif rows is not None:
            stored = client.update(name, row_numbers(rows), values, etag=etag)
        else:
            stored = client.put(name, values, etag=etag, overwrite=overwrite)
    if as_json:
        print_json(stored)
    else:
        views.tensors([stored])


def import_checkpoint(
    file: Annotated[
        Path, Argument(help="A .safetensors or .npz file, an index of shards, or a folder.")
    ],
    prefix: Annotated[str, Option(help="Put before each name, such as gpt2.")] = "",
    overwrite: Overwrite = True,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Store every tensor of a checkpoint, or none."""
    with connect(url) as client, files.blaming(file), noting_warnings():
        stored = client.import_checkpoint(file, prefix, overwrite=overwrite)
    _show(stored, as_json)
    for line in scales.advice(stored):
        notes.print(line)


def ls(
    prefix: Annotated[str, Argument(help="What the names begin with.")] = "",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the stored tensors."""
    with connect(url) as client, noting_warnings():
        stored = client.tensors(prefix)
    _show(stored, as_json)


def get(
    name: Name, output: Output = None, rows: Rows = None, etag: Etag = None, url: Url = None
) -> None:
    """Print or save a stored tensor."""
    if output:
        files.check_output(output, files.ARRAY_SUFFIXES)
    with connect(url) as client:
        array = client.get(name, rows=None if rows is None else row_numbers(rows), etag=etag)
    if output:
        key = "tensor" if name == "__metadata__" else name  # Safetensors reserves that one.
        files.write_arrays(output, {key: array})
    else:
        print_array(array)


def rm(
    name: Annotated[str | None, Argument(help="The stored tensor.")] = None,
    prefix: Annotated[str | None, Option(help="Delete all whose names begin so.")] = None,
    rows: Rows = None,
    etag: Etag = None,
    url: Url = None,
) -> None:
    """Delete a stored tensor, some of its rows, or many tensors."""
    with connect(url) as client:
        if name is not None and prefix is None and rows is not None:
            client.delete_rows(name, row_numbers(rows), etag=etag)
        elif name is not None and prefix is None:
            client.delete(name, etag=etag)
        elif prefix is not None and name is None and etag is None and rows is None:
            client.delete_all(prefix)
        else:
            raise files.UsageError("give a name, or else --prefix without --etag or --rows")


def _show(stored: list[TensorInfo], as_json: bool) -> None:
    if as_json:
        print_json({"tensors": stored})
    else:
        views.tensors(stored)
