"""./spark-submit.sh refresh [spark-submit options] -- [the options of `viewgraph refresh`]"""

import sys

from viewgraph.cli.submit import run_job

if __name__ == "__main__":
    sys.exit(run_job("refresh"))
