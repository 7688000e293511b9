"""`python -m kithara_lite` is `kithara-lite`."""

import sys

from kithara_lite.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
