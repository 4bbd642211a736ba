"""Runs the application under uvicorn."""

import asyncio
import ipaddress
import logging
import socket
import sys
from functools import partial
from typing import Any

import uvicorn

from service import logs
from service.app import create_app
from service.settings import Settings
from service.wire.connection import Connection

KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep an idle connection, so that they close first.
SWITCH_INTERVAL_SECONDS = 0.0005  # By default a thread that decodes JSON keeps the GIL for 5 ms.

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._has_key, self._stopping = settings.api_key is not None, asyncio.Event()
        connection: Any = partial(Connection, settings.stall_seconds)
        config = uvicorn.Config(
            create_app(settings, self._stopping),
            host=settings.host,
            port=settings.port,
            http=connection,
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.stop_notice_seconds,
            timeout_graceful_shutdown=settings.drain_seconds,
            log_config=None,
            log_level=settings.log_level,
            access_log=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        addresses = [each.getsockname()[0] for server in self.servers for each in server.sockets]
        warn_if_exposed(addresses, self._has_key)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def warn_if_exposed(addresses: list[str], has_key: bool) -> None:
    if not (has_key or all(ipaddress.ip_address(each).is_loopback for each in addresses)):
        log.warning("Anyone who can reach %s may use this server; set GEMM_API_KEY", addresses)


def run(settings: Settings) -> None:
    logs.configure(settings)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    Server(settings).run()
