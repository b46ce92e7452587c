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

# rate CPU FLAG...
rate() {
    cpu=$1
    shift
    taskset -c "$cpu" "$BUILD/infer" bench -m "$model" -r 1 -o json "$@" 2>/dev/null |
        sed -n 's/.*"avg_ts": *\([0-9.]*\).*/\1/p'
}

# summarize NAME COLUMN: that column of the rounds, over the first.
summarize() {
    awk -v n="$2" '{ printf "%.3f (%.1f against %.1f)\n", $n / $1, $n, $1 }' "$folder/rounds" |
        sort -n >"$folder/ratios"
    middle=$((($(wc -l <"$folder/ratios") + 1) / 2))
    echo "$1: median $(sed -n ${middle}p "$folder/ratios") of $(cut -d' ' -f1 "$folder/ratios" | xargs)"
}

# Two cores may share their hardware, so two separate runs at once show the most that a split could give.
for _ in $(seq "$rounds"); do
    set -- -p 8192 -n 0
    echo "$(rate 0 "$@") $(rate 0 "$@" --rpc "$address" -sm layer)" \
        "$({ rate 0 "$@" & rate 1 "$@"; } | awk '{ sum += $1 } END { print sum }')"
done >"$folder/rounds"
summarize "pp8192, split" 2
summarize "pp8192, two separate runs" 3

for _ in $(seq $((3 * rounds))); do
    echo "$(rate 0 -p 0 -n 64) $(rate 0 -p 0 -n 64 --rpc "$address" -sm layer)"
done >"$folder/rounds"
summarize "tg64, split" 2
