"""Runs the application under uvicorn."""

import asyncio
import logging
import resource
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from service.access.api_key import Key, NoKeyError, required_key
from service.http.app import create_app
from service.settings import Settings
from service.telemetry import logs
from service.wire.connection import Connection

CONNECTIONS_SHARE = 3 / 4  # Of the file descriptors. The rest are for the store and the compilers.
MACOS_OPEN_MAX = 10240  # File descriptors. Its soft limit begins at 256.
SWITCH_INTERVAL_SECONDS = 0.0005  # By default a thread that decodes JSON keeps the GIL for 5 ms.

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, settings: Settings, key: Key | None, descriptors: int) -> None:
        self._stopping = asyncio.Event()
        most = int(descriptors * CONNECTIONS_SHARE)
        app, answer = create_app(settings, key, self._stopping)
        connection: Any = partial(Connection, answer, settings.stall_seconds, most)
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            http=connection,
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,  # type: ignore[arg-type]
            timeout_lame_duck=settings.stop_notice_seconds,
            timeout_graceful_shutdown=settings.drain_seconds,
            log_config=None,
            log_level=settings.log_level,
            access_log=False,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def run(settings: Settings) -> None:
    logs.configure(settings)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        key = required_key(settings)
    except NoKeyError as error:
        log.error("%s", error)
        sys.exit(1)
    Server(settings, key, _raise_descriptor_limit()).run()


def _raise_descriptor_limit() -> int:
    """The usual soft limit of 1,024 is there for programs that call select(). We do not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (max(soft, MACOS_OPEN_MAX), hard):  # macOS may refuse its own hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
