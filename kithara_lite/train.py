"""`python -m kithara_lite.train ARGS` is `kithara-lite train ARGS`."""

import sys

from kithara_lite.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
