# `infer serve` as clients meet it, and again under ThreadSanitizer.
. tests/support/check.sh
export INFER PYTHONDONTWRITEBYTECODE=1
unset INFER_KEY LLAMA_API_KEY LLAMA_ARG_API_KEY_FILE

# each NAME: one test for each function of tests/external/check_server_NAME.py.
each() {
    for test in $(sed -n 's/^def \(test_[a-z_]*\).*/\1/p' "tests/external/check_server_$1.py"); do
        check "$1: $test" python3 "tests/external/check_server_$1.py" "$test"
    done
}

# A race makes the server's exit status 66, which fails the test that stops it.
has_no_races() {
    make -s -j2 BUILD="$BUILD/tsan" VULKAN=0 CFLAGS='-O1 -g1 -fsanitize=thread' "$BUILD/tsan/infer" &&
        INFER=$BUILD/tsan/infer N_REQUESTS=$([ -n "$CHECK_FULL" ] && echo 2000 || echo 100) \
            python3 tests/external/check_server_guards.py test_mixed_load test_queue_and_termination \
            test_idle_connections &&
        INFER=$BUILD/tsan/infer python3 tests/external/check_server_routes.py test_while_busy &&
        INFER=$BUILD/tsan/infer python3 tests/external/check_server_router.py test_mixed_load
}

# It listens on every address, so it gets a network of its own, which has none but loopback.
warns_when_exposed() {
    . tests/support/workers.sh
    unshare -rn "$INFER" serve -m models/bundled.gguf --host 0.0.0.0 --port 8081 2>"$TMP/log" &
    owns $!
    eventually grep -q 'listening on http://0.0.0.0:8081' "$TMP/log" && grep 'warning: anyone' "$TMP/log"
}

if command -v python3 >/dev/null; then
    each guards
    each reuse
    each running
    each router
    each routes
    check "ThreadSanitizer" has_no_races
else
    skip "the server" "python3 is missing"
fi
if python3 -c 'import anthropic, gguf, openai' 2>/dev/null; then
    each clients
    each agents
    each dialects
    each logprobs
    each search
    check "search: ThreadSanitizer" env INFER="$BUILD/tsan/infer" \
        python3 tests/external/check_server_search.py test_requests_at_once test_leaving_and_stopping
else
    skip "the official clients" "openai, anthropic or gguf is missing"
fi
if unshare -rn true 2>/dev/null; then
    check "the warning when exposed" warns_when_exposed
else
    skip "the warning when exposed" "no network namespace can be made"
fi
summary
