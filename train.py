"""The same as `anytune train`."""

import sys

from anytune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
