"""The script that `viewgraph-submit` passes to spark-submit, because an installed package has no jobs/ directory.

Its first argument is the job's name.
"""

import sys

from viewgraph.cli.submit import run_job

if __name__ == "__main__":
    job_name = sys.argv.pop(1)
    sys.exit(run_job(job_name))
