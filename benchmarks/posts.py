"""A warm POST of 64 bytes that is echoed: us beside HTTPS, NATS and a2ald.

As a process, this module is one end of HTTPS or of NATS.
"""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import aiohttp
import httpx2
import nats
import trustme
import uvicorn

from benchmarks import theirs
from benchmarks.rounds import BACKENDS, figures_of, medians, ratio, serving
from benchmarks.workload import CALLERS, POSTED, app, check, measure_calls
from tests.support.natlab import program
from tests.support.netns import Unavailable
from tests.support.reference import free_port

BASELINE = "HTTPS: httpx2 to uvicorn"
NATS = "NATS request-reply, by a broker, with no TLS"


async def serve_https(folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(Path(folder, "authority.pem"))
    certificate = Path(folder, "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        ssl_certfile=certificate,
        timeout_keep_alive=60,
        # Our node does none of these for a request.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
        print(f"https://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        await uvicorn.Server(config).serve([listener])


def trusting(folder):
    return ssl.create_default_context(cafile=Path(folder, "authority.pem"))


async def call_with_httpx2(folder, url):
    async def post():
        check((await client.post(url, content=POSTED)).content, POSTED)

    limits = httpx2.Limits(max_keepalive_connections=CALLERS)  # by default it would keep only 20
    async with httpx2.AsyncClient(verify=trusting(folder), limits=limits, trust_env=False) as client:
        return await measure_calls([post] * CALLERS)


async def call_with_aiohttp(folder, url):
    async def post():
        async with session.post(url, data=POSTED) as response:
            check(await response.read(), POSTED)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trusting(folder))) as session:
        return await measure_calls([post] * CALLERS)


async def serve_nats(url):
    async def echo(message):
        await message.respond(message.data)

    # It tries again until the broker has started.
    async with await nats.connect(url, reconnect_time_wait=0.05, max_reconnect_attempts=200) as connection:
        await connection.subscribe("echo", cb=echo)
        await connection.flush()
        print("ready", flush=True)
        await asyncio.Future()


async def call_with_nats(url):
    async def request():
        check((await connection.request("echo", POSTED, timeout=10)).data, POSTED)

    async with await nats.connect(url) as connection:
        return await measure_calls([request] * CALLERS)


def https_round(client):
    with tempfile.TemporaryDirectory() as folder, serving(__name__, "serve-https", folder) as (_, [url]):
        return figures_of(__name__, client, folder, url)


def nats_round(nats_server):
    port = free_port()
    command = [nats_server, "--addr", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as broker:
        try:
            with serving(__name__, "serve-nats", url := f"nats://127.0.0.1:{port}"):
                return figures_of(__name__, "nats", url)
        finally:
            broker.kill()


def our_round(backend, role):
    with serving("benchmarks.ours", backend, "serve") as (_, [seed, web, _]):
        return figures_of("benchmarks.ours", backend, role, seed, web)


def report(count):
    systems = {
        BASELINE: partial(https_round, "httpx2"),
        "HTTPS: aiohttp to uvicorn": partial(https_round, "aiohttp"),
    }
    try:
        systems[NATS] = partial(nats_round, program("nats-server"))
    except Unavailable as reason:
        print(f"NATS is left out: {reason}. Debian's package has that name.\n")
    systems["a2ald, by its REST fetch"] = theirs.post_round
    for backend in BACKENDS:
        systems[f"`agent.fetch`, {backend}"] = partial(our_round, backend, "post")
    for backend in BACKENDS:
        systems[f"`agent.http_client()`, {backend}"] = partial(our_round, backend, "post-by-client")
    rounds = [{name: one_round() for name, one_round in systems.items()} for _ in range(count)]
    results = {name: medians([one[name] for one in rounds]) for name in systems}
    base = results[BASELINE]
    print(f"| Warm POST | p50, ms | ratio | A second, {CALLERS} callers | ratio |\n|---|--:|--:|--:|--:|")
    for name, figures in results.items():
        p50 = f"{figures['p50_ms']:.2f} | {ratio(figures['p50_ms'], base['p50_ms'])}"
        rate = f"{figures['per_s']:,.0f} | {ratio(figures['per_s'], base['per_s'])}"
        print(f"| {name} | {p50} | {rate} |")


if __name__ == "__main__":
    roles = {
        "serve-https": serve_https,
        "httpx2": call_with_httpx2,
        "aiohttp": call_with_aiohttp,
        "serve-nats": serve_nats,
        "nats": call_with_nats,
    }
    role, *arguments = sys.argv[1:]
    print(json.dumps(asyncio.run(roles[role](*arguments))))
