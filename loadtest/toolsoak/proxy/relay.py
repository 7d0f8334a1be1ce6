"""The proxy's HTTP side. Bytes go on to the agent before they are judged."""

import asyncio
import re
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from toolsoak.target.access import Access, proxy_for

from .recorder import Recorder, Watch

MAX_REQUEST_BYTES = 256 << 20
_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"}
_HOP_BY_HOP |= {"transfer-encoding", "upgrade", "host", "expect"}


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP)


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": f"toolsoak proxy: {message}", "code": status}}, status=status)


def _from_a_web_page(request: web.Request) -> bool:
    """Any site that the user has open can make the browser post to a loopback port."""
    origin = request.headers.get("origin", "")
    return origin == "null" or (origin.startswith("http") and not _LOCAL_ORIGIN.fullmatch(origin))


class Relay:
    """The proxy's /v1 stands for `api`, and its other paths for those beside that."""

    def __init__(self, api: str, access: Access) -> None:
        self._api, self._access, self._proxy = api, access, proxy_for(api)
        self.recorder: Recorder | None = None
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=2, ssl=access.tls if api.startswith("https") else True
        )
        self.session = aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("user-agent", "accept", "accept-encoding", "content-type"),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
        )

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._relay)
        return app

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        recorder, body, headers = self.recorder, await request.read(), _end_to_end(request.headers)
        assert recorder is not None
        if (self._access.headers or self._access.query) and _from_a_web_page(request):
            return _error(403, "a web page may not use the credentials that the proxy adds")
        path, query = request.rel_url.raw_path, request.rel_url.raw_query_string
        is_chat = request.method == "POST" and path.rstrip("/").endswith("/chat/completions")
        watch = recorder.watch(body, request.headers, query) if is_chat else None
        if watch:
            headers["accept-encoding"] = "identity"  # so that the answer can be read on its way
        else:
            recorder.counts["not_judged"] += 1
        headers.update(self._access.headers)
        query = "&".join(filter(None, (query, self._access.query)))
        in_api = path.startswith("/v1/") or path == "/chat/completions"
        target = self._api + path.removeprefix("/v1") if in_api else self._api.removesuffix("/v1") + path
        url = URL(f"{target}{'?' * bool(query)}{query}", encoded=True)
        response = web.StreamResponse()
        try:
            async with self.session.request(
                request.method, url, headers=headers, data=body or None, allow_redirects=False, proxy=self._proxy
            ) as upstream:
                if watch and upstream.headers.get("content-encoding", "identity").lower() != "identity":
                    watch = None
                    recorder.counts["not_judged"] += 1
                await self._pass_on(request, upstream, response, watch)
        except (asyncio.CancelledError, aiohttp.ClientError, OSError) as error:
            agent_left = (
                isinstance(error, asyncio.CancelledError) or not request.transport or request.transport.is_closing()
            )
            if watch:
                ending = "aborted" if agent_left else "cut-stream" if response.prepared else "connection-failed"
                recorder.finish(watch, ending, "" if agent_left else type(error).__name__)  # type: ignore[arg-type]
            if isinstance(error, asyncio.CancelledError):
                raise
            if not response.prepared:
                return _error(502, f"the server cannot be reached ({type(error).__name__})")
            if request.transport:
                request.transport.close()  # the agent sees the cut as the proxy did
            return response
        if watch:
            recorder.finish(watch, None)
        return response

    @staticmethod
    async def _pass_on(
        request: web.Request, upstream: aiohttp.ClientResponse, response: web.StreamResponse, watch: Watch | None
    ) -> None:
        response.set_status(upstream.status, upstream.reason)
        response.headers.extend(_end_to_end(upstream.headers))
        if watch:
            watch.respond(upstream.status, upstream.headers.get("content-type"))
        await response.prepare(request)
        async for data in upstream.content.iter_any():
            try:
                await response.write(data)
            finally:
                if watch:
                    watch.feed(data)
