"""./spark-submit.sh flickr [spark-submit options] -- [the options of `viewgraph flickr`]"""

import sys

from viewgraph.cli.submit import run_job

if __name__ == "__main__":
    sys.exit(run_job("flickr"))
