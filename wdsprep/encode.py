"""`python -m wdsprep.encode` and `torchrun -m wdsprep.encode`: the same as `wdsprep encode`."""

import sys

from wdsprep.commands import main

if __name__ == "__main__":
    main(["encode", *sys.argv[1:]])
