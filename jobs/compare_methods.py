"""./spark-submit.sh compare-methods [spark-submit options] -- [the options of `viewgraph compare-methods`]"""

import sys

from viewgraph.cli.submit import run_job

if __name__ == "__main__":
    sys.exit(run_job("compare-methods"))
