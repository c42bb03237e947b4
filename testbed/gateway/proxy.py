"""Carries the switch's OpenFlow connection to the controller, under mutual TLS.

The switch's namespace has no route out. Unlike Open vSwitch, this checks the controller's name.
"""

import asyncio
import ssl
from collections.abc import Callable
from pathlib import Path

from flcommon.credentials import AUTHORITY, CERTIFICATE, PRIVATE_KEY
from mininet_topos.linux import join
from mininet_topos.sandbox import OUTSIDE

CONNECT_S = 10.0


def _tls_context(keys: Path) -> ssl.SSLContext:
    """The client's side of TLS, from a site's folder of keys."""
    context = ssl.create_default_context(cafile=keys / AUTHORITY)
    context.load_cert_chain(keys / CERTIFICATE, keys / PRIVATE_KEY)
    return context


def serve(listen: Path, controller: tuple[str, int], keys: Path, check: Callable[[], None]) -> None:
    """Pass on each connection to the Unix socket `listen`, until `check` raises."""
    join(OUTSIDE)
    asyncio.run(_Proxy(controller, _tls_context(keys)).serve(listen, check))


class _Proxy:
    def __init__(self, controller: tuple[str, int], context: ssl.SSLContext) -> None:
        self._controller, self._context = controller, context
        self._status = ""

    async def serve(self, listen: Path, check: Callable[[], None]) -> None:
        async with await asyncio.start_unix_server(self._forward, listen):
            while True:
                check()
                await asyncio.sleep(1)

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers = [writer]
        try:
            async with asyncio.timeout(CONNECT_S):
                far_reader, far_writer = await asyncio.open_connection(
                    *self._controller, ssl=self._context
                )
                writers.append(far_writer)
                # TLS 1.3 tells a client that its certificate was refused only at the first read.
                writer.write(await far_reader.readexactly(1))
            self._report("connected")
            async with asyncio.TaskGroup() as both:
                both.create_task(_copy(reader, far_writer))
                both.create_task(_copy(far_reader, writer))
        except* (OSError, EOFError) as errors:
            cause = str(errors.exceptions[0]) or "no answer"
            self._report(f"not connected, trying again: {cause}")
        finally:
            for each in writers:
                each.transport.abort()

    def _report(self, status: str) -> None:
        if status != self._status:
            self._status = status
            print("controller {}:{}:".format(*self._controller), status, flush=True)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(2**16):
        writer.write(data)
        await writer.drain()
    raise EOFError("the connection was closed")
