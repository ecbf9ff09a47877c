"""Echo and bulk on one stream: us beside py-libp2p and iroh.

The other libraries' environments import this file too, so it uses only the standard library.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support import netns

VERSIONS = {"libp2p": "0.8.1", "iroh": "1.2.0"}
CACHE = Path.home() / ".cache" / "a2al-peers"
ROOT = Path(__file__).parents[2]
ROUND_TIMEOUT_S = 180
ROWS = {
    "echo_ms": ("Echo of 64 bytes, p50, ms", 2),
    "mb_per_s": ("One stream, MB/s", 1),
    "bulk_mib": ("MiB sent", 0),
}


def environment(name):
    return CACHE / f"{name}-{VERSIONS[name]}"


def install():
    """Give each library an environment in the user's cache. The first time, this needs the package index."""
    for name, version in VERSIONS.items():
        folder = environment(name)
        if (done := folder / "installed").exists():
            continue
        for command in (
            [sys.executable, "-m", "venv", "--clear", folder],
            [
                folder / "bin" / "python",
                "-m",
                "pip",
                "install",
                "-q",
                "--prefer-binary",
                f"{name}=={version}",
            ],
        ):
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if result.returncode:
                raise netns.Unavailable(f"{name} {version} could not be installed: {why(result.stdout)}")
        done.touch()


def why(output):
    if "gmp.h" in output or "Failed building wheel for fastecdsa" in output:
        return "building fastecdsa needs gcc and the headers of Python and GMP (python3-dev, libgmp-dev)"
    return output.strip()[-500:]


def one_round(python, script, *variant):
    if not netns.is_sealed():
        raise RuntimeError("these libraries must run in a network namespace of their own")
    command = [python, "-m", f"{__name__}.{script}", *variant]
    # The server is killed, so its temporary files go in a folder that we remove.
    with tempfile.TemporaryDirectory() as scratch:
        options = {"cwd": ROOT, "env": {**os.environ, "TMPDIR": scratch}, "text": True}
        with subprocess.Popen([*command, "serve"], stdout=subprocess.PIPE, **options) as server:
            try:
                if not (address := server.stdout.readline().split()):
                    raise RuntimeError(f"the server of {script} did not start")
                call = [*command, "call", *address]
                return json.loads(subprocess.check_output(call, timeout=ROUND_TIMEOUT_S, **options))
            finally:
                server.kill()


def report(rounds):
    """Call it in the sealed namespace, after `install`."""
    libp2p, iroh = (environment(name) / "bin" / "python" for name in ("libp2p", "iroh"))
    systems = {
        "Ours, asyncio": (sys.executable, "ours", "asyncio"),
        "Ours, trio": (sys.executable, "ours", "trio"),
        f"py-libp2p {VERSIONS['libp2p']}, TCP": (libp2p, "with_libp2p", "tcp"),
        f"py-libp2p {VERSIONS['libp2p']}, QUIC": (libp2p, "with_libp2p", "quic"),
        f"iroh {VERSIONS['iroh']}": (iroh, "with_iroh"),
    }
    results = [[one_round(*system) for system in systems.values()] for _ in range(rounds)]
    print(f"| | {' | '.join(systems)} |\n|---|{'--:|' * len(systems)}")
    for name, (title, digits) in ROWS.items():
        cells = [median(figures[name] for figures in column) for column in zip(*results, strict=True)]
        print(f"| {title} | {' | '.join(f'{cell:,.{digits}f}' for cell in cells)} |")
