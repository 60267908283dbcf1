#!/usr/bin/env bash
# Installs the last commit outside the repository, and runs the demo and a spark-submit job with it.
#   scripts/check-install.sh wheel    # from a wheel, with the newest dependencies that setup.py allows
#   scripts/check-install.sh git      # from a git URL, with the oldest
set -euo pipefail
repository_root=$(cd "$(dirname "$0")/.." && pwd)
uv=$repository_root/.venv/bin/uv
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
export XDG_CACHE_HOME=$temporary_directory/cache # so that the installed package converts the weights itself
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} UV_CACHE_DIR=${UV_CACHE_DIR:-$HOME/.cache/uv}
unset PYTHONPATH PYSPARK_PYTHON

git clone --quiet "$repository_root" source
"$uv" venv --quiet --python "$repository_root/.venv/bin/python" env
install_command=("$uv" pip install --quiet --compile-bytecode --python env)
case ${1:-} in
wheel)
  "$uv" build --quiet --wheel source --out-dir dist
  "${install_command[@]}" dist/*.whl
  ;;
git)
  "$uv" pip compile --quiet --python env --resolution lowest-direct source/setup.py --output-file oldest.txt
  "${install_command[@]}" --constraints oldest.txt "git+file://$repository_root"
  ;;
*) echo "usage: $0 wheel|git" >&2 && exit 2 ;;
esac
rm -rf source

env/bin/viewgraph demo --out demo
env/bin/viewgraph-submit assign --master 'local[*]' -- demo/model demo/images/vehicle-000*.jpg --out result
