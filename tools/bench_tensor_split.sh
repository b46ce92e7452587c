#!/bin/sh
# bench_tensor_split.sh MODEL [ROUNDS [DELAY_MICROSECONDS...]]: one core to each of two processes, in
# network namespaces that a veth pair joins. With no delay it compares a tensor split with one
# process on two cores and on one. For each delay, which a relay adds each way, it compares both
# splits with what `infer info` predicts. It needs root, iproute2, taskset and
# `make all build/tests/relay`. TEST holds the flags of the test.
set -e
BUILD=${BUILD:-build} TEST=${TEST:--p 0 -n 64}
model=$1 rounds=${2:-5}
shift $(($# < 2 ? $# : 2))
HEAD=infer-head-$$ WORKER=infer-worker-$$ address=192.0.2.2:50052
folder=$(mktemp -d)
trap 'kill $worker; ip netns delete $HEAD; ip netns delete $WORKER; rm -rf "$folder"' EXIT
trap 'exit 1' INT TERM
export INFER_KEY="$folder"

ip netns add $HEAD
ip netns add $WORKER
ip -n $HEAD link add name cable type veth peer name cable netns $WORKER
ip -n $HEAD address add 192.0.2.1/24 dev cable
ip -n $WORKER address add 192.0.2.2/24 dev cable
ip -n $HEAD link set lo up
for place in $HEAD $WORKER; do ip -n "$place" link set cable up; done
ip netns exec $WORKER taskset -c 1 "$BUILD/infer" worker --host 192.0.2.2 -m "$model" \
    --device cpu --cache-size 0 2>"$folder/log" &
worker=$!
until grep -q '^listening on' "$folder/log"; do kill -0 $worker && sleep 0.1; done

# on CPUS COMMAND FLAG...
on() {
    cpus=$1
    shift
    ip netns exec $HEAD taskset -c "$cpus" "$BUILD/infer" "$@" -m "$model" --device cpu 2>>"$folder/log"
}

# rate CPUS FLAG...
rate() {
    cpus=$1
    shift
    on "$cpus" bench $TEST -r 1 -o json "$@" | sed -n 's/.*"avg_ts": *\([0-9.]*\).*/\1/p'
}

# summarize NAME EXPRESSION: the median and the range of what awk makes of each round.
summarize() {
    awk "{ print $2 }" "$folder/rounds" | sort -g | awk -v name="$1" '{ x[NR] = $1 }
        END { printf "%s: %.2f (%.2f to %.2f)\n", name, x[int((NR + 1) / 2)], x[1], x[NR] }'
}

if [ $# -eq 0 ]; then
    for _ in $(seq "$rounds"); do
        echo "$(rate 0,1 -t 2) $(rate 0 --rpc $address -sm tensor) $(rate 0)"
    done >"$folder/rounds"
    summarize "tensor split, tokens a second" '$2'
    summarize "over two threads" '$2 / $1'
    summarize "over one core" '$2 / $3'
fi

mkfifo "$folder/in" "$folder/out"
for delay; do
    ip netns exec $HEAD "$BUILD/tests/relay" $address "$delay" <"$folder/in" >"$folder/out" &
    exec 3>"$folder/in" 4<"$folder/out"
    read -r slow <&4
    for _ in $(seq "$rounds"); do
        predicted=$(on 0 info -c 128 --rpc "$slow" |
            awk '/ split  / { printf "%s ", $4; if ($5) chosen = $1 } END { print chosen == "tensor" }')
        echo "$(rate 0 --rpc "$slow" -sm layer) $(rate 0 --rpc "$slow" -sm tensor) $predicted $(rate 0)"
    done >"$folder/rounds"
    exec 3>&- 4<&-
    wait $!
    echo "$delay us each way"
    summarize "  by layers, tokens a second" '$1'
    summarize "  by tensors" '$2'
    summarize "  by tensors, over one core" '$2 / $6'
    summarize "  predicted over measured, by layers" '$3 / $1'
    summarize "  predicted over measured, by tensors" '$4 / $2'
    awk '{ right += $5 == ($2 > $1) } END { print "  auto took the faster in " right " of " NR }' "$folder/rounds"
done
