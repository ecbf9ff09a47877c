"""SQLite databases, for the node and for sellers and coalitions. No feature's tables or queries are here.

Start at `database`, whose `Store` runs jobs and commits them. `opening` locks, checks and migrates a file,
as its `layout` describes. `checksums` and `damage` notice and repair what a disk has changed, and `vacuum`
clears up after deletions.
"""

import sys
import warnings

if (3, 12) <= sys.version_info < (3, 12, 4):
    # These take `?1` for a named parameter, and warn falsely. Under `-W error`, no agent would start.
    warnings.filterwarnings("ignore", r"Binding \d+ \('\?\d+'\)", DeprecationWarning, r"a2al\.")
