# check.sh: the harness of the shell tests, which source it from the repository's root.
# It gives them $BUILD, $INFER and a scratch folder, $TMP.
BUILD=${BUILD:-build}
INFER=$BUILD/infer
TMP=$(mktemp -d)
trap 'rm -rf "$TMP"' EXIT
passed=0 failed=0 skipped=0

# check NAME COMMAND...: one test, which passes if the command succeeds.
check() {
    name=$1
    shift
    if ("$@") >"$TMP/check.log" 2>&1 </dev/null; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        tail -n 20 "$TMP/check.log"
        echo "FAILED $name"
    fi
}

# skip NAME REASON
skip() {
    skipped=$((skipped + 1))
    echo "skipped $1: $2"
}

summary() {
    echo "$passed passed, $failed failed, $skipped skipped"
    [ "$failed" -eq 0 ]
}
