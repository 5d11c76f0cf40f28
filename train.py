"""The same as `paring train`. Try: python train.py prune=asp quant=qat"""

import sys

from paring.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
