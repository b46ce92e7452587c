#!/bin/sh
# run.sh SUITE...: runs test programs and scripts, JOBS at a time (2 if there are two CPUs), and
# adds up their closing lines.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ -n "$JOBS" ] || JOBS=$([ "$(nproc 2>/dev/null || echo 1)" -gt 1 ] && echo 2 || echo 1)
[ "$JOBS" -ge 1 ] 2>/dev/null || { echo "JOBS is $JOBS; it must be at least 1" >&2 && exit 2; }

# The command reads llama.cpp's variables, and the user's must not reach the tests.
unset LLAMA_CHAT_TEMPLATE_KWARGS LLAMA_OFFLINE $(env | sed -n 's/^\(LLAMA_ARG_[A-Z_]*\)=.*/\1/p')

# Only Vulkan's own suites see a GPU. Drivers leak, so those count the library's allocations instead.
run() (
    case ${1##*/} in
    *vulkan*) export ASAN_OPTIONS="detect_leaks=0:$ASAN_OPTIONS" ;;
    *) export VK_DRIVER_FILES=/dev/null/none VK_ICD_FILENAMES=/dev/null/none ;;
    esac
    case $1 in
    *.sh) exec sh "$1" ;;
    *) exec $RUNNER "$1" ;;
    esac
)

# report SUITE FOLDER: runs it, prints what it had to say, and leaves its counts in the folder.
report() {
    start=$(date +%s)
    run "$1" >"$2/log" 2>&1 </dev/null 3>&-
    status=$?
    closing='^\([0-9]*\) passed, \([0-9]*\) failed, \([0-9]*\) skipped$'
    read -r ok bad left <<EOF
$(sed -n "s/$closing/\1 \2 \3/p" "$2/log")
EOF
    grep -av "$closing" "$2/log"
    # A crash, or a sanitizer's report at exit, is a failure that the suite could not count.
    if [ -z "$ok" ] || { [ "$status" -ne 0 ] && [ "$bad" -eq 0 ]; }; then
        echo "FAILED $1: exit status $status"
        ok=${ok:-0} bad=1 left=${left:-0}
    fi
    printf '%-24s %3d ok, %d not ok, %d s\n' "${1##*/}" "$ok" "$bad" $(($(date +%s) - start))
    echo "$ok $bad $left" >"$2/counts"
}

# Whichever lane makes a suite's folder runs it.
lane() {
    number=0
    for suite; do
        folder=$work/$((number += 1))
        mkdir "$folder" 2>/dev/null || continue
        report "$suite" "$folder" >"$folder/report"
        cat "$folder/report" >&3
    done
}

# The lanes are a pipeline, because jobs in the background would ignore Ctrl-C.
lanes() {
    more=$(($1 - 1))
    shift
    if [ $more -eq 0 ]; then lane "$@"; else lane "$@" | lanes $more "$@"; fi
}
lanes "$JOBS" "$@" 3>&1

passed=0 failed=0 skipped=0 number=0
for suite; do
    ok=0 bad=1 left=0 number=$((number + 1))
    read -r ok bad left <"$work/$number/counts" || echo "FAILED $suite: it did not run"
    passed=$((passed + ok)) failed=$((failed + ${bad:-1})) skipped=$((skipped + left))
done

[ "$skipped" -eq 0 ] || echo "$skipped skipped, as listed above"
echo "$passed passed, $failed failed"
[ "$failed" -eq 0 ]
