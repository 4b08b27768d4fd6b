"""`python -m dstream` is the `dstream` command."""

import sys

from dstream.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
