"""Try the ends of what the project declares: `python -m tests.support.check_versions [PYTHON]`.

Like `check_install`, this needs the package index. PYTHON is the newest interpreter to try.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
PLATFORMS = ["linux", "aarch64-unknown-linux-gnu", "macos", "windows"]


def run(*command, cwd=ROOT):
    subprocess.run(command, cwd=cwd, check=True)


def resolve(folder, *options):
    pins = Path(folder, "pins.txt")
    pins.unlink(missing_ok=True)
    run(*UV, "pip", "compile", "pyproject.toml", "--extra=all", "--only-binary=:all:", "-o", pins, *options)
    return pins


def environment(folder, python, *requirements):
    run(*UV, "venv", "--seed", "--python", python, folder)
    run(*UV, "pip", "install", "--python", python := Path(folder, "bin", "python"), *requirements)
    return python


def check_wheels(folder):
    for platform in PLATFORMS:
        resolve(folder, "--python-version=3.11", f"--python-platform={platform}")
        print(f"On {platform}, every dependency has a wheel.", flush=True)


def check_installed(folder, python):
    """The examples that need another project's package have it beside `all`."""
    run(*UV, "build", "--wheel", "--out-dir", folder)
    shutil.copytree(ROOT / "examples", examples := Path(folder, "examples"))
    for number, source in enumerate([next(Path(folder).glob("*.whl")).as_uri(), f"git+{ROOT.as_uri()}"]):
        bare = environment(Path(folder, f"bare{number}"), python, f"a2al-node @ {source}")
        run(bare, "quickstart.py", cwd=examples)
        others = "fastapi", "httpx", "a2a-sdk[http-server,signing]"
        full = environment(Path(folder, f"all{number}"), python, f"a2al-node[all] @ {source}", *others)
        for example in sorted(examples.glob("*.py")):
            subprocess.run(
                [full, example], cwd=tempfile.mkdtemp(dir=folder), check=True, stdout=subprocess.PIPE
            )
        print(f"With {python}, from {source.partition(':')[0]}, the examples run.", flush=True)


def check_tests(folder, python, *options):
    python = environment(folder, python, *options, "--editable", ".[dev]")
    run(python, "-m", "pytest", "-q", "-n", "4", "--dist", "worksteal")


def check_lowest(folder):
    """The test peers have needs of their own, which are overridden so that they raise no version."""
    pins = resolve(folder, "--resolution=lowest-direct")
    check_tests(Path(folder, "lowest"), sys.executable, "--override", pins)


def main(newest=sys.executable):
    with tempfile.TemporaryDirectory() as folder:
        check_wheels(folder)
        for python in dict.fromkeys([sys.executable, newest]):
            check_installed(tempfile.mkdtemp(dir=folder), python)
        check_lowest(folder)
        if newest != sys.executable:
            check_tests(Path(folder, "newest"), newest)


if __name__ == "__main__":
    main(*sys.argv[1:])
