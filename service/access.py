"""Who may call what."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from service.errors import HttpError, problem

PROBES = "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"
OPEN_PATHS = frozenset({"/", "/docs", "/openapi.json", *PROBES})
ASSETS_PATH, CONSOLE_PATH = "/docs/assets", "/console"
OPEN_FOLDERS = f"{ASSETS_PATH}/", f"{CONSOLE_PATH}/"


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()  # A key from a file often ends in a newline.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            app = problem(HttpError("key.invalid", message, "Authorization"))
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in OPEN_PATHS or scope["path"].startswith(OPEN_FOLDERS):
            return True
        match dict(scope["headers"]).get(b"authorization", b"").split(maxsplit=1):
            case [scheme, token] if scheme.lower() == b"bearer":
                return hmac.compare_digest(token, self._key)
        return False
