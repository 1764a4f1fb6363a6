"""The `colfeed` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Let Ctrl-C end the process. Python's own handler would run only after the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(sys.argv))


if __name__ == "__main__":
    main()
