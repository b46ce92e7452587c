#!/bin/sh
# bench_split.sh MODEL [ROUNDS [DELAY_MICROSECONDS]]: one core to each side of a layer split, against
# one core alone, in turns. With a delay, the link is a relay that adds it each way.
# It needs `make all build/tests/relay` and taskset.
set -e
BUILD=${BUILD:-build}
model=$1 rounds=${2:-3} delay=$3
folder=$(mktemp -d)
trap 'kill $worker; rm -rf "$folder"' EXIT

taskset -c 1 "$BUILD/infer" worker -p 0 -m "$model" --cache-size 0 2>"$folder/log" &
worker=$!
until address=$(sed -n 's/^listening on //p' "$folder/log") && [ "$address" ]; do
    kill -0 $worker && sleep 0.1
done
if [ "$delay" ]; then
    mkfifo "$folder/in" "$folder/out"
    "$BUILD/tests/relay" "$address" "$delay" <"$folder/in" >"$folder/out" &
    exec 3>"$folder/in" 4<"$folder/out"
    read -r address <&4
fi

rate() {
    taskset -c 0 "$BUILD/infer" bench -m "$model" -r 1 -o json "$@" 2>/dev/null |
        sed -n 's/.*"avg_ts": *\([0-9.]*\).*/\1/p'
}

# compare NAME N_ROUNDS FLAG...
compare() {
    name=$1 n=$2
    shift 2
    for _ in $(seq "$n"); do echo "$(rate "$@") $(rate "$@" --rpc "$address")"; done |
        awk '{ printf "%.3f (%.1f against %.1f)\n", $2 / $1, $2, $1 }' | sort -n >"$folder/ratios"
    echo "$name: median $(sed -n "$(((n + 1) / 2))p" "$folder/ratios") of $(cut -d' ' -f1 "$folder/ratios" | xargs)"
}

compare pp8192 "$rounds" -p 8192 -n 0
compare tg64 $((2 * rounds + 1)) -p 0 -n 64
