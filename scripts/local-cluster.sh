#!/usr/bin/env bash
# Starts a Spark standalone master, two workers and an S3 server, as separate processes on this machine.
# Runs until it is stopped. Once it is ready, DIRECTORY/env contains the environment variables that a job needs.
set -euo pipefail
[[ $# -ge 1 ]] || { echo "usage: $0 DIRECTORY [FIRST_PORT]" >&2 && exit 2; }
command -v weed >/dev/null || { echo "$0 needs SeaweedFS: conda install -c conda-forge seaweedfs" >&2 && exit 2; }
repository_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYSPARK_DRIVER_PYTHON:-$repository_root/.venv/bin/python}
mkdir -p "$1" && cd "$1" && rm -f env
port=${2:-17070}
host=127.0.0.1
master_url=spark://$host:$port
endpoint=http://$host:$((port + 1))
access_key=viewgraph
secret_key=$("$python" -c 'import secrets; print(secrets.token_hex(16))')
spark_home=$("$python" -c 'import pyspark; print(pyspark.__path__[0])')
trap 'trap "" TERM; kill $(jobs -p) 2>/dev/null; wait' EXIT

mkdir -p s3
AWS_ACCESS_KEY_ID=$access_key AWS_SECRET_ACCESS_KEY=$secret_key \
  weed server -dir=s3 -ip=$host -master.telemetry=false \
  -s3 -s3.port=$((port + 1)) -s3.port.iceberg=0 -master.port=$((port + 2)) -volume.port=$((port + 3)) \
  -filer.port=$((port + 4)) -volume.max=100 -master.volumeSizeLimitMB=1000 -volume.preStopSeconds=0 >s3.log 2>&1 &

# Each daemon gets its own HOME and an empty environment, so it has no credentials, no cache and no model hub access.
start_daemon() {
  local name=$1 class=$2
  shift 2
  mkdir -p "$name/scratch"
  env -i PATH="$PATH" ${JAVA_HOME:+JAVA_HOME="$JAVA_HOME"} HOME="$PWD/$name" HF_HUB_OFFLINE=1 \
    AWS_EC2_METADATA_DISABLED=true SPARK_HOME="$spark_home" SPARK_SCALA_VERSION=2.13 SPARK_LOCAL_IP=$host \
    SPARK_LOCAL_DIRS="$PWD/$name/scratch" SPARK_WORKER_DIR="$PWD/$name/work" \
    SPARK_DAEMON_JAVA_OPTS="-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false" \
    "$spark_home/bin/spark-class" "org.apache.spark.deploy.$class" --host $host --webui-port 0 "$@" >"$name.log" 2>&1 &
  echo $! >"$name.pid"
}
start_daemon master master.Master --port "$port"
for worker in worker-1 worker-2; do
  start_daemon $worker worker.Worker --cores 1 --memory 2g "$master_url"
done

is_ready() {
  [[ $(grep -c "Registering worker" master.log) -ge 2 ]] &&
    curl -fs -X PUT --aws-sigv4 aws:amz:us-east-1:s3 --user "$access_key:$secret_key" -o /dev/null -w '%{http_code}' \
      "$endpoint/viewgraph" | cat >bucket.status
  [[ $(cat bucket.status 2>/dev/null) =~ ^(200|409)$ ]]
}
rm -f bucket.status
until is_ready; do
  ((SECONDS < 120)) || { echo "$0: not ready after two minutes. The logs are in $PWD." >&2 && exit 1; }
  sleep 0.5
done
(umask 077 && cat >env.tmp) <<ENV
export MASTER=$master_url
export SPARK_LOCAL_IP=$host
export AWS_ENDPOINT_URL=$endpoint
export AWS_ACCESS_KEY_ID=$access_key
export AWS_SECRET_ACCESS_KEY=$secret_key
export AWS_REGION=us-east-1
export AWS_EC2_METADATA_DISABLED=true
ENV
mv env.tmp env
echo "Ready. In another shell: source $PWD/env. The bucket is s3a://viewgraph." >&2
wait
