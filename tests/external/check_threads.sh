# The pool, two models on two threads, and workers, under ThreadSanitizer. A race makes a test's
# exit status 66.
. tests/support/check.sh
tests='test_machine test_session test_guest test_split'
[ -z "$CHECK_FULL" ] ||
    tests="$tests test_tensor_split test_split_choice test_weight_cache test_faults test_many_cores"

check "the build" make -s tsan BUILD="$BUILD" TSAN_TESTS="$tests"
unset CHECK_FULL # whole matrices add time here, but no other use of threads
export FIXTURE_STRIDE=7
for test in $tests; do
    check "$test under ThreadSanitizer" "$BUILD/tsan/tests/$test"
done
summary
