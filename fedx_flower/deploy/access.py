"""Access control for the SuperLink's port, which every local user can connect to.

Flower's own hook, `ControlAuthnPlugin`, covers only the routes that Flower chooses, and not its
three login routes. This middleware wraps the whole application and denies by default.
"""

import hmac

import httpx
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN_FILE = "control.token"
"""In the server's state directory. It is replaced whenever the SuperLink starts."""
NODE_PATHS = (
    "/v1/fleet/activate-node",
    "/v1/fleet/deactivate-node",
    "/v1/fleet/send-node-heartbeat",
    "/v1/fleet/pull-messages",
    "/v1/fleet/push-messages",
    "/v1/fleet/get-run",
    "/v1/fleet/get-fab",
    "/v1/fleet/pull-object",
    "/v1/fleet/push-object",
    "/v1/fleet/confirm-message-received",
)
"""The calls of a registered node. Flower authenticates each by the node's key."""
_RUNTIME_PREFIX = "/v1/runtime/"
"""Flower authenticates these calls by the SuperExec's secret or by a task token."""


class TokenMiddleware:
    """Require `token` as the Bearer token of every request but those of nodes and tasks."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        if not token:
            raise ValueError("token must not be empty")
        self._app, self._authorization = app, f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_allowed(scope):
            await self._app(scope, receive, send)
        else:
            body = {"detail": "Only the deployment's owner can make this call."}
            await JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if scope["path"] in NODE_PATHS or scope["path"].startswith(_RUNTIME_PREFIX):
            return True
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(authorization, self._authorization)


class TokenInterceptor:
    """Send `token` as the Bearer token of each call of a Flower HTTP client."""

    def __init__(self, token: str) -> None:
        self._token = token

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers["Authorization"] = f"Bearer {self._token}"
        return call_next(context)
