"""./spark-submit.sh ingest [spark-submit options] -- [the options of `viewgraph ingest`]"""

import sys

from viewgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["ingest", *sys.argv[1:]]))
