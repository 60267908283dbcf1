"""./spark-submit.sh demo [spark-submit options] -- [the options of `viewgraph demo`]"""

import sys

from viewgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["demo", *sys.argv[1:]]))
