"""The entry point of the `a2al` command, whose code is in `a2al._host.cli`."""

import gc
import sys

from a2al._base.extras import needing_extra


def main() -> None:
    """Run the command, or exit with advice if the `host` extra is not installed."""
    try:
        with needing_extra("host"):  # the whole run, since commands import what they need late
            from a2al._host.cli import command

            command(prog_name="a2al")
    except ModuleNotFoundError as error:
        sys.exit(str(error))
    finally:
        gc.freeze()  # or Python walks all that was imported as it exits, which is a third of a short command


if __name__ == "__main__":
    main()
