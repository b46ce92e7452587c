#!/bin/sh
# run.sh SUITE...: runs test programs and scripts, and adds up their closing lines.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 failed=0 skipped=0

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

for suite; do
    run "$suite" >"$log" 2>&1 </dev/null
    status=$?
    closing='^\([0-9]*\) passed, \([0-9]*\) failed, \([0-9]*\) skipped$'
    read -r ok bad left <<EOF
$(sed -n "s/$closing/\1 \2 \3/p" "$log")
EOF
    grep -v "$closing" "$log"
    # A crash, or a sanitizer's report at exit, is a failure that the suite could not count.
    if [ -z "$ok" ] || { [ "$status" -ne 0 ] && [ "$bad" -eq 0 ]; }; then
        echo "FAILED $suite: exit status $status"
        ok=${ok:-0} bad=1 left=${left:-0}
    fi
    printf '%-24s %3d ok, %d not ok\n' "${suite##*/}" "$ok" "$bad"
    passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + left))
done

[ "$skipped" -eq 0 ] || echo "$skipped skipped, as listed above"
echo "$passed passed, $failed failed"
[ "$failed" -eq 0 ]
