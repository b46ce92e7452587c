# The command line on two hosts: network namespaces of this test's own, joined by a slow cable so
# that each phase lasts long enough to be hit. The worker is killed, frozen and cut off in each.
. tests/support/check.sh
. tests/support/workers.sh
COORDINATOR=infer-coordinator-$$ WORKER=infer-worker-$$
MODEL=models/bundled.gguf
ADDRESS=192.0.2.2:50052
SPLIT="-ts 1,1"
WORKER_PLACE="ip netns exec $WORKER"

# plug NAMESPACE HOST_NUMBER. Buffers are smaller than a step, as they are with a real model.
plug() {
    ip -n "$1" address add "192.0.2.$2/24" dev cable && ip -n "$1" link set cable up &&
        ip -n "$1" link set lo up &&
        ip netns exec "$1" sh -c 'cd /proc/sys/net/ipv4 && echo 4096 8192 16384 | tee tcp_rmem >tcp_wmem' &&
        ip netns exec "$1" tc qdisc add dev cable root tbf rate 8mbit burst 4k latency 50ms
}

trap 'ip netns delete $COORDINATOR 2>/dev/null; ip netns delete $WORKER 2>/dev/null; rm -rf "$TMP"' EXIT
if ! { ip netns add $COORDINATOR && ip netns add $WORKER &&
    ip -n $COORDINATOR link add name cable type veth peer name cable netns $WORKER &&
    plug $COORDINATOR 1 && plug $WORKER 2; } 2>"$TMP/err"; then
    skip "two hosts" "namespaces need root and iproute2: $(head -n 1 "$TMP/err")"
    summary
    exit
fi

REPLY="run -m $MODEL -f tests/fixtures/heldout.txt --seed 1 -n 800 --ignore-eos -t 1"
$INFER $REPLY >"$TMP/alone" 2>/dev/null

# start_coordinator FLAG...: a hang ends with status 137. `timeout` gives it a process group of its own.
start_coordinator() {
    : >"$TMP/out" >"$TMP/err"
    ip netns exec $COORDINATOR timeout -s KILL 60 "$INFER" $REPLY --rpc $ADDRESS $SPLIT "$@" >"$TMP/out" 2>"$TMP/err" &
    owns $((coordinator = $!))
}

tells_all() { reap $coordinator && cmp "$TMP/out" "$TMP/alone" || ! cat "$TMP/err"; }
received() { ip netns exec $WORKER cat /sys/class/net/cable/statistics/rx_bytes; }
has_received() { [ "$(received)" -gt "$1" ]; }
has_written() { [ "$(wc -c <"$TMP/out")" -gt 40 ]; }
has_loaded() { grep -q '^sampling' "$TMP/err"; }

# Each waits for its phase. The link is measured with 512 KiB before any weights are sent.
reach_loading() { eventually has_received $(($(received) + 650000)); }
reach_prefill() { eventually has_loaded && eventually has_received $(($(received) + 50000)); }
reach_decode() { eventually has_written; }
was_in_loading() { ! has_loaded; }
was_in_prefill() { has_loaded && [ ! -s "$TMP/out" ]; }
was_in_decode() { has_written; }

lend() { start_worker --host 0.0.0.0 --cache-size 0; }
do_kill() { kill -KILL $worker && ! reap $worker; }
undo_kill() { lend; }
do_freeze() { kill -STOP $worker; }
undo_freeze() { kill -CONT $worker; }

# Frames go to a card that is not there, so neither side hears of it.
do_partition() {
    ip -n $COORDINATOR neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:00 dev cable &&
        ip -n $WORKER neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:00 dev cable
}
undo_partition() {
    ip -n $COORDINATOR neighbour flush dev cable nud all && ip -n $WORKER neighbour flush dev cable nud all
}

has_let_go() { [ "$(grep -c ^serving "$TMP/worker.log")" = "$(grep -c ^finished "$TMP/worker.log")" ]; }

# gives_up FAULT PHASE: an error that names the worker, after no wrong text; then a new run works.
gives_up() {
    undo_partition && lend && start_coordinator --rpc-timeout 1 && reach_$2 && do_$1 || return
    reap $coordinator
    [ $? -eq 1 ] && was_in_$2 && grep "^infer: worker $ADDRESS: " "$TMP/err" || ! cat "$TMP/err" || return
    size=$(($(wc -c <"$TMP/out") - 1)) # less the line end
    [ $size -lt 0 ] || cmp -n $size "$TMP/out" "$TMP/alone" || return
    undo_$1 && eventually has_let_go && start_coordinator && tells_all
}

# goes_on FAULT PHASE: the same process finishes the same text.
goes_on() {
    undo_partition && lend && start_coordinator --rpc-timeout 1 --rpc-wait 50 && reach_$2 && do_$1 &&
        eventually grep -q "worker $ADDRESS: .*waiting" "$TMP/err" && was_in_$2 && undo_$1 && tells_all
}

makes_a_key() {
    lend && key=$(sed -n 's/.*INFER_KEY=\([0-9a-f]\{32\}\) .*/\1/p' "$TMP/worker.log") &&
        [ "$key" = "$(cat "$TMP/config/infer/key")" ] &&
        [ "$(stat -c %a "$TMP/config/infer/key")" = 600 ] && start_coordinator && ! reap $coordinator &&
        grep "needs a key" "$TMP/err"
}

outlives_its_coordinator() {
    lend && start_coordinator --rpc-timeout 1 && reach_decode && do_partition &&
        eventually grep -q '^finished.*silent for 1 s' "$TMP/worker.log" && ! reap $coordinator &&
        undo_partition && start_coordinator && tells_all
}

# The first worker's answers are as large as its steps, so both directions fill up.
takes_three() {
    undo_partition && lend && start_worker --host 0.0.0.0 -p 50053 &&
        start_coordinator --rpc 192.0.2.2:50053 -ts 0,3,1 && tells_all
}

# As with Ctrl-Z: the worker gives the coordinator up, and the coordinator reconnects without an error.
coordinator_is_suspended() {
    lend && start_coordinator --rpc-timeout 1 && reach_decode && kill -STOP -$coordinator &&
        eventually grep -q '^finished.*silent' "$TMP/worker.log" && kill -CONT -$coordinator && tells_all
}

is_unreachable() {
    do_partition && start_coordinator --rpc-timeout 1 && ! reap $coordinator &&
        grep "worker $ADDRESS: cannot connect: .*timed out" "$TMP/err"
}

check "a worker on an open address makes a key" makes_a_key
INFER_KEY=$(cat "$TMP/config/infer/key")
export INFER_KEY
check "a worker frees what a vanished coordinator held" outlives_its_coordinator
check "three machines and full streams" takes_three
check "a coordinator that is suspended" coordinator_is_suspended
check "an unreachable worker" is_unreachable
for fault in kill freeze partition; do
    for phase in loading prefill decode; do
        check "$fault during $phase: an error" gives_up $fault $phase
        check "$fault during $phase: the same text" goes_on $fault $phase
    done
done

# From here on the text to match is that of a tensor split with no fault.
sets_the_text() { undo_partition && lend && start_coordinator && reap $coordinator && [ -s "$TMP/out" ] && cp "$TMP/out" "$TMP/alone"; }

SPLIT="-sm tensor"
[ -n "$CHECK_FULL" ] || REPLY="$REPLY -n 200"
check "a tensor split" sets_the_text
if [ -n "$CHECK_FULL" ]; then
    check "by tensors, a worker frees what a vanished coordinator held" outlives_its_coordinator
    check "by tensors, a coordinator that is suspended" coordinator_is_suspended
    check "by tensors, an unreachable worker" is_unreachable
    for fault in kill freeze partition; do
        for phase in loading prefill decode; do
            check "by tensors, $fault during $phase: an error" gives_up $fault $phase
            check "by tensors, $fault during $phase: the same text" goes_on $fault $phase
        done
    done
else
    check "by tensors, freeze during prefill: the same text" goes_on freeze prefill
fi
summary
