#!/usr/bin/env bash
# Runs jobs/JOB.py with the package's code and its JARs attached. See docs/cluster.md.
set -euo pipefail
repository_root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYSPARK_DRIVER_PYTHON:-$repository_root/.venv/bin/python}
command -v "$python" >/dev/null || python=${PYSPARK_PYTHON:-python3}
export PYTHONPATH="$repository_root${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -P -m viewgraph.cli.submit "$repository_root" "$@"
