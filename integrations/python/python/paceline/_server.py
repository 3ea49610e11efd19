"""The `paceline-server` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The server answers Ctrl-C itself, and a subcommand is simply ended by it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.server_main(["paceline-server", *sys.argv[1:]])
