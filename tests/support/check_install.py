"""Install the project as users do, outside the checkout, and run the quickstart from each installation.

This needs the package index, so it cannot run among the tests, which are sealed off from it.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]  # ours, since a pip for each environment takes seconds to install
IS_TYPED = "import a2al, importlib.resources as r; assert (r.files(a2al) / 'py.typed').is_file()"


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


with tempfile.TemporaryDirectory() as folder:
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    shutil.copy(ROOT / "examples" / "quickstart.py", folder)
    sources = {"a wheel": next(Path(folder).glob("*.whl")), "a git URL": f"git+{ROOT.as_uri()}"}
    for number, (name, source) in enumerate(sources.items()):
        python = Path(folder, f"venv{number}", "bin", "python")
        run(sys.executable, "-m", "venv", "--without-pip", python.parents[1], cwd=folder)
        run(*PIP, "--python", python, "install", "--quiet", "--no-compile", source, cwd=folder)
        run(python, "-c", IS_TYPED, cwd=folder)
        if "says: Hello" not in (output := run(python, "quickstart.py", cwd=folder)):
            sys.exit(f"Installed from {name}, the quickstart printed {output!r}")
        print(f"Installed from {name}: {output.strip()}")
