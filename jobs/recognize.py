"""./spark-submit.sh recognize [spark-submit options] -- [the options of `viewgraph recognize`]"""

import sys

from viewgraph.cli.submit import run_job

if __name__ == "__main__":
    sys.exit(run_job("recognize"))
