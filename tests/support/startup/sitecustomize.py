"""Makes garbage collection rarer in any Python that has this folder on its PYTHONPATH.

The tests start hundreds of processes. At Python's own threshold, collections take a quarter of their imports.
"""

import gc

gc.set_threshold(10_000)
