# The libraries and the command on Windows, cross-built with zig and run under Wine. TEST_WINEPREFIX
# names a Wine prefix to use in place of a new one.
. tests/support/check.sh
. tests/external/zig.sh
if [ -z "$ZIG" ] || ! command -v wine >/dev/null || [ "$(uname -m)" != x86_64 ]; then
    skip "Windows" "it needs Python's ziglang, and wine on x86-64"
    summary
    exit
fi
export WINEPREFIX="${TEST_WINEPREFIX:-$TMP/wine}" WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree,mshtml=;winemenubuilder.exe=d' # or Wine asks to install them
[ -n "$TEST_WINEPREFIX" ] || trap 'wineserver -w; rm -rf "$TMP"' EXIT
target=x86_64-windows-gnu
vendored=$TMP/vendor
windows=$BUILD/wine/windows

suites='system machine gguf_files ngram_table guest weight_cache frames'
[ -z "$CHECK_FULL" ] || suites=$(ls tests/lib | sed -n 's/^test_\(.*\)\.c$/\1/p' | xargs)
suites="$suites platform"

# ---- As users take them

builds_alone() {
    zig_cc $target $with_vulkan -c "$vendored/infer.c" -o "$TMP/infer.o" &&
        zig_cc $target tests/external/write_logits.c "$TMP/infer.o" -lws2_32 -o "$TMP/write_logits.exe" &&
        zig_cc $target examples/chat.c "$vendored/infer_chat.c" "$TMP/infer.o" -lws2_32 -o "$TMP/chat.exe"
}

# gives_our_logits [TIER]
gives_our_logits() {
    seq 300 340 | $INFER logits -m models/bundled.gguf --tokens - -o "$TMP/linux.f32" &&
        wine "$TMP/write_logits.exe" models/bundled.gguf "$TMP/windows.f32" "$@" &&
        cmp "$TMP/linux.f32" "$TMP/windows.f32"
}

chats() {
    echo "Once upon a time" | wine "$TMP/chat.exe" models/bundled.gguf >"$TMP/chat.txt" &&
        [ "$(wc -w <"$TMP/chat.txt")" -gt 0 ]
}

# builds_with FLAG LIBRARY...: and gives the same logits.
builds_with() {
    zig_cc $target tests/external/write_logits.c "$vendored/infer.c" "$@" -o "$TMP/write_logits.exe" &&
        gives_our_logits
}

check "Wine starts" wineboot --init
check "the two libraries" vendor
check "they build alone" builds_alone
check "Linux's logits" gives_our_logits
! grep -qw avx2 /proc/cpuinfo || check "Linux's logits with AVX2" gives_our_logits avx2
if [ -n "$CHECK_FULL" ]; then
    check "a chat" chats
    check "Linux's logits with the scalar kernels" gives_our_logits scalar
    check "INFER_MINIMAL" builds_with -DINFER_MINIMAL -lws2_32
    check "INFER_NO_NET needs no Winsock" builds_with -DINFER_NO_NET
else
    skip "the other suites and builds under Wine" "CHECK_FULL is not set"
fi

# ---- The library's suites

# Each runs the spread of its matrix that `make test` does.
passes() {
    env -u CHECK_FULL wine "$windows/tests/test_$1.exe" >"$TMP/suite.log"
    status=$?
    cat "$TMP/suite.log"
    [ $status -eq 0 ] && grep -q '^[0-9]* passed, 0 failed' "$TMP/suite.log"
}

check "make windows" make -s windows ZIG="$ZIG" BUILD="$BUILD/wine" CFLAGS=-O1 VULKAN=0 WERROR=-Werror \
    WINDOWS_TESTS="$suites"
for suite in $suites; do
    check "$suite under Wine" passes "$suite"
    tr -d '\r' <"$TMP/suite.log" | sed -n "s/^skipped \([^:]*\):/skipped \1 under Wine:/p" >"$TMP/skipped"
    cat "$TMP/skipped"
    skipped=$((skipped + $(wc -l <"$TMP/skipped")))
done

# ---- The command

# on_windows SCRIPT TEST...: runs Python tests with infer.exe as $INFER.
on_windows() {
    script=tests/external/$1
    shift
    unset INFER_KEY INFER_CACHE XDG_CACHE_HOME LLAMA_API_KEY LLAMA_ARG_API_KEY_FILE
    export LINUX_INFER="$INFER" WINDOWS_CURL="$TMP/curl" PYTHONDONTWRITEBYTECODE=1
    INFER=$TMP/infer.exe python3 "$script" "$@"
}

prepares_the_command() {
    printf '#!/bin/sh\nexec wine "%s" "$@"\n' "$(realpath "$windows/infer.exe")" >"$TMP/infer.exe" &&
        chmod +x "$TMP/infer.exe" && mkdir "$TMP/curl" &&
        zig_cc $target tests/external/windows_curl.c -lws2_32 -o "$TMP/curl/curl.exe"
}

check "infer.exe and a stand-in for curl" prepares_the_command
for test in $(sed -n 's/^def \(test_[a-z_]*\).*/\1/p' tests/external/check_windows_cli.py); do
    check "infer.exe: $test" on_windows check_windows_cli.py "$test"
done
check "infer.exe: half-closed clients" on_windows check_server_running.py test_half_closed_clients
if python3 -c 'import importlib.util as u; assert u.find_spec("anthropic") and u.find_spec("openai")'; then
    check "infer.exe: the official clients" on_windows check_server_clients.py
else
    skip "the official clients under Wine" "openai or anthropic is missing"
fi
if [ -n "$CHECK_FULL" ]; then
    check "infer.exe: clients that leave" on_windows check_server_running.py test_closed_clients_stop_the_work
    check "infer.exe: idle and waiting clients" on_windows check_server_guards.py test_idle_connections \
        test_queue_and_termination
fi

summary
