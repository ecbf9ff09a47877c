"""A local chain: anvil, a token on it, and the x402 SDK's facilitator behind HTTP.

vyper needs an older cbor2 than ours, so it is kept out of the environment, in the cache with anvil.
"""

import hashlib
import json
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.netns import Unavailable, is_sealed

CACHE = Path.home() / ".cache" / "a2al-reference" / "chain"
ANVIL = CACHE / "anvil-1.7.1"
SOURCE = Path(__file__).with_name("token.vy")
COMPILED = CACHE / f"token-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.json"
CHAIN_ID = 84532  # one that has a name in x402's version 1


def install():
    """The first time, this needs the package indexes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        if not ANVIL.exists():
            machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
            _run("anvil", ["npm", "pack", f"@foundry-rs/anvil-linux-{machine}@1.7.1"], cwd=folder)
            with tarfile.open(next(Path(folder).glob("*.tgz"))) as package:
                (draft := Path(folder, "anvil")).write_bytes(package.extractfile("package/bin/anvil").read())
            draft.chmod(0o755)
            draft.replace(ANVIL)
        if not COMPILED.exists():
            _run(
                "vyper",
                [sys.executable, "-m", "pip", "install", "--no-compile", "-t", folder, "vyper==0.4.3"],
            )
            command = [sys.executable, "-m", "vyper", "-f", "abi,bytecode", SOURCE]
            abi, code = _run("vyper", command, env={**os.environ, "PYTHONPATH": folder}).splitlines()
            (draft := Path(folder, "token")).write_text(
                json.dumps({"abi": json.loads(abi), "bytecode": code})
            )
            draft.replace(COMPILED)


def _run(name, command, **options):
    if not shutil.which(command[0]):
        raise Unavailable(f"{command[0]} is not on PATH, and {name} comes from it")
    if (done := subprocess.run(command, capture_output=True, text=True, **options)).returncode:
        raise Unavailable(f"{name} could not be set up: {done.stderr[-300:]}")
    return done.stdout


class Chain:
    """`meddle(step, request)` is called before and after each step of the facilitator, and may block."""

    def __init__(self, rpc_url):
        from web3 import Web3
        from x402 import x402FacilitatorSync
        from x402.mechanisms.evm.exact.register import register_exact_evm_facilitator
        from x402.mechanisms.evm.signers import FacilitatorWeb3Signer

        from a2al.tasks import Token

        self._web3 = web3 = Web3(Web3.HTTPProvider(rpc_url))
        web3.eth.default_account = web3.eth.accounts[0]
        made = web3.eth.contract(**(compiled := json.loads(COMPILED.read_text()))).constructor().transact()
        address = web3.eth.wait_for_transaction_receipt(made).contractAddress
        self._contract = web3.eth.contract(address, abi=compiled["abi"]).functions
        self.token = Token(CHAIN_ID, address, "Test Coin", "1", 6)
        signer = FacilitatorWeb3Signer(secrets.token_hex(32), rpc_url)
        web3.provider.make_request("anvil_setBalance", [signer.address, hex(10**20)])
        self._facilitator = register_exact_evm_facilitator(
            x402FacilitatorSync(), signer, f"eip155:{CHAIN_ID}"
        )
        self._one_at_a_time = threading.Lock()  # as its transactions are numbered
        self.meddle = lambda step, request: None

    def fund(self, address, units):
        self._web3.eth.wait_for_transaction_receipt(
            self._contract.mint(address, units).transact(), poll_latency=0.01
        )

    def balance(self, address):
        return self._contract.balanceOf(address).call()

    def facilitate(self, step, request):
        from x402.schemas import parse_payment_payload, parse_payment_requirements

        payload = parse_payment_payload(request["paymentPayload"])
        asked = parse_payment_requirements(request["x402Version"], request["paymentRequirements"])
        self.meddle(f"before {step}", request)
        with self._one_at_a_time:
            answer = getattr(self._facilitator, step)(payload, asked)
        self.meddle(f"after {step}", request)
        return answer.model_dump_json(by_alias=True, exclude_none=True).encode()


@contextmanager
def running():
    """Yield a `Chain` whose `facilitator` is a URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with suppress(ConnectionError):
                answer = chain.facilitate(self.path.strip("/"), request)
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(answer), answer))

    assert is_sealed()
    command = [ANVIL, "--host", "127.0.0.1", "--port", "0", "--chain-id", str(CHAIN_ID)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as anvil,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            place = next(line for line in anvil.stdout if line.startswith("Listening on")).split()[-1]
            threading.Thread(target=anvil.stdout.read, daemon=True).start()
            chain = Chain(f"http://{place}")
            chain.facilitator = f"http://127.0.0.1:{server.server_port}"
            yield chain
        finally:
            anvil.kill()
            server.shutdown()
