#!/usr/bin/env bash
# Spark's resource discovery script: prints the NVIDIA GPUs that this process may use.
set -euo pipefail
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  addresses=$(tr -d ' ' <<<"$CUDA_VISIBLE_DEVICES" | tr , '\n')
else
  # UUIDs, since CUDA and nvidia-smi may number the GPUs differently. A GPU with MIG instances is replaced by them.
  addresses=$(nvidia-smi -L | grep -oE '(GPU|MIG)-[0-9a-f-]+' |
    awk '/^GPU/ { if (gpu) print gpu; gpu = $0 } /^MIG/ { gpu = ""; print } END { if (gpu) print gpu }')
fi
echo "{\"name\": \"gpu\", \"addresses\": [$(sed '/^$/d; /^-1$/d; s/.*/"&"/' <<<"$addresses" | paste -sd,)]}"
