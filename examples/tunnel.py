"""Reach a TCP server behind another agent, with a token, from a client that knows nothing of A2AL."""

import asyncio

import a2al


async def reverse(reader, writer):
    writer.write((await reader.read())[::-1])
    writer.close()


async def main():
    async with (
        await asyncio.start_server(reverse, "127.0.0.1", 0) as server,
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        gate, me = await first.agent("gate"), await second.agent("me")
        await gate.serve_tcp(*server.sockets[0].getsockname())
        await gate.access.set_token("open sesame")

        async with me.tunnel(gate.aid, token="open sesame") as tunnel:
            reader, writer = await asyncio.open_connection("127.0.0.1", tunnel.port)
            writer.write(b"lennut")
            writer.write_eof()
            print((await reader.read()).decode())
            writer.close()


asyncio.run(main())
