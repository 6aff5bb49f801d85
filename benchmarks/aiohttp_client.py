"""The router with aiohttp's client in place of our own, for `router_cost.py --aiohttp-client`."""

import aiohttp

from warmturn.cli.main import main
from warmturn.gateway import server


class Reply:
    def __init__(self, response):
        self.status = response.status
        self.content_type = response.content_type
        self.passed_headers = {}
        self.read = response.read
        self.read_some = response.content.readany
        self._response = response

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._response.release()

    async def stream_to(self, sink, relay):
        while content := await self.read_some():
            if not sink(content):
                return False
        return True

    async def unless_broken(self, waiting):
        await waiting


class HttpClient:
    def __init__(self, headers, tls, silence_s):
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)

    def close(self):
        self._http.detach()

    async def post(self, url, path, headers, body, on_sent):
        reply = Reply(await self._http.post(url + path, data=b"".join(body), headers=headers))
        on_sent(reply)
        return reply


if __name__ == "__main__":
    server.HttpClient = HttpClient
    main()
