"""A folder for the PYTHONPATH of the processes that tests start. Python runs its `sitecustomize` first."""

import os
from pathlib import Path


def python_path(*folders):
    """The PYTHONPATH of a process that is to import from these folders."""
    return os.pathsep.join(str(folder) for folder in [*folders, Path(__file__).parent] if folder)
