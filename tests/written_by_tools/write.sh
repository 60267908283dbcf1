#!/usr/bin/env bash
# Writes the Parquet fixtures in this directory with img2dataset and Hugging Face datasets, from rendered images.
# Each tool runs in its own environment, since their pinned dependencies conflict with viewgraph's.
set -euo pipefail
fixture_directory=$(cd "$(dirname "$0")" && pwd)
bin=$fixture_directory/../../.venv/bin
temporary_directory=$(mktemp -d)
trap 'kill $(jobs -p); rm -rf "$temporary_directory"' EXIT
rm -rf "$fixture_directory"/{img2dataset,datasets}
cd "$temporary_directory"
"$bin/python" -c 'import pathlib, viewgraph.examples.render as r; r.write_vehicle_dataset(pathlib.Path(), 4)'
"$bin/python" -m http.server 18765 --bind 127.0.0.1 --directory images 2>/dev/null &
(ls images && echo gone.jpg) | sed 's#^#http://127.0.0.1:18765/#' >urls.txt

NO_ALBUMENTATIONS_UPDATE=1 "$bin/uv" run --no-project --with img2dataset img2dataset urls.txt --output_format parquet \
  --output_folder "$fixture_directory/img2dataset" --processes_count 1 --thread_count 1
HF_HUB_OFFLINE=1 "$bin/uv" run --no-project --with datasets --with pillow \
  python - "$fixture_directory/datasets" <<'PYTHON'
import sys
import datasets
from datasets.table import embed_table_storage

files = [f"images/vehicle-000{index}.jpg" for index in range(4)]
dataset = datasets.Dataset.from_dict({"image": files, "label": [0, 1, 1, 0]}).cast_column("image", datasets.Image())
dataset.to_parquet(f"{sys.argv[1]}/to_parquet.parquet")
# Embed the image bytes, as `push_to_hub` does.
dataset.with_format("arrow").map(embed_table_storage, batched=True).to_parquet(f"{sys.argv[1]}/hub.parquet")
print("datasets", datasets.__version__)
PYTHON
