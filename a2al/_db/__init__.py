"""One SQLite file: the database and its schema, and a module of queries for each feature."""

import sys
import warnings

if (3, 12) <= sys.version_info < (3, 12, 4):
    # These take `?1` for a named parameter, and warn falsely. Under `-W error`, no agent would start.
    warnings.filterwarnings("ignore", r"Binding \d+ \('\?\d+'\)", DeprecationWarning, r"a2al\.")
