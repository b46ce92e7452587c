# workers.sh: for shell tests that start `infer worker`. Source it after check.sh.
unset INFER_KEY INFER_CACHE
export XDG_CACHE_HOME="$TMP/cache" XDG_CONFIG_HOME="$TMP/config"

# eventually COMMAND...: succeeds once the command does, given ample time.
eventually() {
    tries=3000
    until "$@" 2>/dev/null; do
        [ $((tries -= 1)) -gt 0 ] || { echo "never came about: $*" && return 1; }
        sleep 0.01
    done
}

# owns PID: the process is killed when this shell or test ends, unless it is reaped first.
owns() {
    owned="$owned $1 "
    trap 'kill -9 $owned 2>/dev/null' EXIT
}

# reap PID: waits for an owned process, and returns its status.
reap() {
    owned=$(echo "$owned" | sed "s/ $1 //")
    wait "$1"
}

# start_worker FLAG...: sets $worker to its process id and $address to where it listens.
# $WORKER_PLACE may hold a command to run it under. Call it inside a test.
start_worker() {
    : >"$TMP/worker.log"
    $WORKER_PLACE "$INFER" worker -t 1 "$@" 2>>"$TMP/worker.log" &
    owns $((worker = $!))
    eventually grep -q '^listening on' "$TMP/worker.log" || ! cat "$TMP/worker.log" || return
    address=$(sed -n 's/^listening on //p' "$TMP/worker.log")
}

# start_workers N FLAG...: sets $workers to their list. The first keeps no weights.
start_workers() {
    n_more=$(($1 - 1))
    shift
    start_worker -p 0 --cache-size 0 "$@" && workers=$address || return
    for _ in $(seq $n_more); do
        start_worker -p 0 "$@" && workers=$workers,$address || return
    done
}
