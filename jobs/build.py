"""./spark-submit.sh build [spark-submit options] -- [the options of `viewgraph build`]"""

import sys

from viewgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))
