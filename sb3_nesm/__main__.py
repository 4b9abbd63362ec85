"""``python -m sb3_nesm`` is the ``sb3-nesm`` command."""

import sys

from sb3_nesm.cli import main

if __name__ == "__main__":
    sys.exit(main())
