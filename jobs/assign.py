"""./spark-submit.sh assign [spark-submit options] -- [the options of `viewgraph assign`]"""

import sys

from viewgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["assign", *sys.argv[1:]]))
