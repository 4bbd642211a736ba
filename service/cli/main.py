"""The `gemm-service` command."""

import argparse
import gc
import os
import signal
from functools import partial
from importlib.metadata import version

from pydantic import ValidationError

from service.settings import Settings

TUNED_ALTERNATIVES = 48


def main() -> None:
    parser = _parser()
    flags = vars(parser.parse_args())
    command = flags.pop("command")
    if command == "cluster":
        from service.cli.local_cluster import run

        return run(**flags)
    alternatives = flags.pop("alternatives", 0)
    try:
        settings = Settings(**flags)
    except ValidationError as error:
        parser.error(
            "; ".join(
                f"{_source(str(each['loc'][0]), flags)} is {each['input']!r}: {each['msg']}"
                for each in error.errors()
            )
        )
    return serve(settings) if command == "serve" else tune(settings, alternatives)


def tune(settings: Settings, alternatives: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the queued builds.
    from service.cli.tune import tune_engines

    tune_engines(settings.engine_cache_dir, alternatives)


def serve(settings: Settings) -> None:
    # These apply before uvicorn starts, and when it raises the signal again once it has drained.
    # An ordinary exit would wait for any compile that is under way.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    gc.disable()  # Collections take a fifth of the imports' time, and find next to nothing.
    from service.http.server import run

    gc.freeze()
    gc.enable()
    run(settings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gemm-service", description="Matrix multiplication over HTTP."
    )
    parser.add_argument("--version", action="version", version=version("gemm-service"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command = commands.add_parser(
        "serve",
        help="start the server",
        epilog="Each flag is also a variable, such as GEMM_PORT. GEMM_API_KEY sets a key.",
        argument_default=argparse.SUPPRESS,
    )
    for name, field in Settings.model_fields.items():
        if field.annotation is bool:
            command.add_argument(_flag(name), action="store_true", help=field.description)
        elif name != "api_key":  # Any user of the machine can read a command line.
            metavar = name.rpartition("_")[2].upper()
            command.add_argument(_flag(name), metavar=metavar, help=field.description)

    command = commands.add_parser(
        "tune",
        help="find the quickest blocks for the CPU, and tiles for each OpenCL device",
        epilog="Give it the server's folders, and run it while the devices are idle.",
        argument_default=argparse.SUPPRESS,
    )
    for name in ("data_dir", "cache_dir"):
        command.add_argument(
            _flag(name), metavar="DIR", help=Settings.model_fields[name].description
        )
    command.add_argument(
        "--alternatives",
        type=partial(_count, 0, 10_000),
        default=TUNED_ALTERNATIVES,
        metavar="COUNT",
        help="Configs to try besides the shipped ones, the most similar first (%(default)s).",
    )

    command = commands.add_parser("cluster", help="start a Dask cluster on this machine, to try it")
    command.add_argument("--workers", type=partial(_count, 1, 1024), default=2, metavar="COUNT")
    command.add_argument(
        "--port", type=partial(_count, 0, 65535), default=8786, help="the scheduler's"
    )
    return parser


def _count(least: int, most: int, text: str) -> int:
    if not (text.strip().isdecimal() and least <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from {least} to {most}")
    return int(text)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _source(name: str, flags: dict[str, str]) -> str:
    return _flag(name) if name in flags else f"GEMM_{name.upper()}"
