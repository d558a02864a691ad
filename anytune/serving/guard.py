"""Who may ask, and turning whatever is refused into an error body that the client gets to read."""

import asyncio
import hmac
from contextlib import suppress
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anytune.errors import AnytuneError
from anytune.serving.errors import ApiError

_DRAINING_SECONDS = 10


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, api_key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        has_more = "expect" not in headers  # such a client sends its body only once it is asked to

        async def watched() -> Message:
            nonlocal has_more
            has_more = (message := await receive()).get("more_body", False)
            return message

        try:
            self._admit(scope["path"], headers)
            await self._app(scope, watched, send)
        except (ApiError, AnytuneError) as error:
            # A client that is still sending would see a broken connection, and not the error.
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAINING_SECONDS):
                    while has_more:
                        await watched()
            await ApiError.of(error).response()(scope, receive, send)

    def _admit(self, path: str, headers: Headers) -> None:
        if self._key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._key.encode())
            if path.startswith("/v1") and not (is_right and scheme.lower() == "bearer"):
                raise ApiError(
                    "the API key is wrong or missing; send Authorization: Bearer KEY", 401, "invalid_api_key"
                )
            return
        # Any web page that the operator opens can reach loopback, directly or under a name of its own.
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = host if host.endswith("]") else host.rpartition(":")[0] or host
        if (self._is_local and not is_loopback(name)) or (origin and origin.partition("://")[2] != host):
            raise ApiError("without --api_key, this server answers only at its own address, and to its own page", 403)
