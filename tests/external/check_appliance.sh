# `make static` and examples/appliance.c in an empty root, on old CPUs, and the systemd units.
. tests/support/check.sh
. tests/external/static.sh
. tests/support/workers.sh
MODEL=models/bundled.gguf
PROMPT='Once upon a time'
REPLY='run -n 40 --seed 1 -c 256 --raw -p Once -m'
root=$TMP/root

# ---- Static binaries

# builds COMPILER: leaves /infer and /appliance in an empty root.
builds() {
    rm -rf "$root" && mkdir "$root" &&
        make -s static CC="$1" BUILD="$BUILD/appliances" WERROR=-Werror &&
        cp "$BUILD/appliances/infer-static" "$root/infer" &&
        $1 -static -O2 -I. examples/appliance.c "$BUILD/appliances/static-$1-$($1 -dumpmachine)/libinfer.a" \
            -pthread -lm -o "$root/appliance"
}

# alone PROGRAM ARGUMENT...: with no /proc, /sys, /dev, home folder or environment.
alone() { env -i $enter "$root" $emulator "$@"; }

appliance_writes() {
    "$BUILD/hello" $MODEL "$PROMPT" >"$TMP/one" && [ "$(wc -w <"$TMP/one")" -gt 5 ] &&
        printf '%s\r\n\n%s' "$PROMPT" "$PROMPT" | alone /appliance >"$TMP/two" &&
        cat "$TMP/one" "$TMP/one" | cmp - "$TMP/two"
}

refuses_a_long_line() { ! seq 2000 | xargs | alone /appliance 2>"$TMP/err" && grep 'too long' "$TMP/err"; }

infer_writes() {
    cp $MODEL "$root/model.gguf" && $INFER $REPLY $MODEL >"$TMP/usual" && [ -s "$TMP/usual" ] &&
        alone /infer $REPLY /model.gguf | cmp - "$TMP/usual"
}

infer_lends() {
    WORKER_PLACE="env -i $enter $root $emulator" INFER=/infer start_worker -p 0 &&
        alone /infer $REPLY /model.gguf --rpc "$address" -ts 1,1 | cmp - "$TMP/usual"
}

enter=$(command -v chroot || echo /usr/sbin/chroot)
$enter / true 2>/dev/null || enter="$(command -v unshare) -r $enter"

# static COMPILER LIMIT [EMULATOR]
static() {
    if ! command -v "$1" >/dev/null; then
        skip "the static build with $1" "it is missing"
        return
    fi
    check "the static build with $1" builds "$1"
    check "with $1 it is small and needs no library" is_self_contained "$root/infer" "$2"
    emulator=${3:+/$3}
    if ! $enter / true 2>/dev/null; then
        skip "an empty root with $1" "chroot is not allowed"
    elif [ -n "$3" ] && ! cp "$(command -v "$3")" "$root" 2>/dev/null; then
        skip "an empty root with $1" "$3 is missing"
    else
        check "with $1 the appliance runs alone" appliance_writes
        check "with $1 the appliance refuses a long line" refuses_a_long_line
        check "with $1 infer runs alone" infer_writes
        check "with $1 a worker runs alone" infer_lends
    fi
}

static musl-gcc 1500000
if [ -n "$CHECK_FULL" ]; then
    static gcc 2500000
    static aarch64-linux-musl-gcc 1500000 qemu-aarch64-static
    static aarch64-linux-gnu-gcc 2500000 qemu-aarch64-static
else
    skip "the other static builds" "CHECK_FULL is not set"
fi

# ---- The usual build on CPUs without AVX-512, and without AVX2

# runs_on CPU TIER
runs_on() {
    seq 300 320 >"$TMP/tokens"
    logits="logits -m $MODEL --device cpu --tokens $TMP/tokens -o"
    qemu-x86_64 -cpu "$1" "$INFER" $logits "$TMP/old.f32" 2>"$TMP/err" && grep " $2 kernels" "$TMP/err" &&
        $INFER $logits "$TMP/here.f32" && cmp "$TMP/old.f32" "$TMP/here.f32"
}

passes_on() { make -s BUILD="$BUILD" "$BUILD/tests/$2" && CHECK_FULL= qemu-x86_64 -cpu "$1" "$BUILD/tests/$2"; }

for pair in Haswell:avx2 SandyBridge:scalar qemu64:scalar; do
    if [ "$(uname -m)" = x86_64 ] && command -v qemu-x86_64 >/dev/null; then
        check "the same bits on ${pair%:*}" runs_on "${pair%:*}" "${pair#*:}"
        [ -z "$CHECK_FULL" ] || check "the kernels on ${pair%:*}" passes_on "${pair%:*}" test_kernels
    else
        skip "${pair%:*}" "it needs qemu-x86_64 on x86-64"
    fi
done

# ---- The units

unit_is_valid() {
    sed "s|/usr/local/bin/infer|$(realpath "$INFER")|" "examples/systemd/$1" >"$TMP/$1" &&
        systemd-analyze verify --man=no "$TMP/$1" >"$TMP/remarks" 2>&1 && ! grep -F "$1" "$TMP/remarks"
}

# Runs a unit's command with the variables that systemd would set, and stops it as systemd would.
unit_starts() {
    export CACHE_DIRECTORY="$TMP/cache" CREDENTIALS_DIRECTORY="$TMP" MODEL FLAGS='--port 0'
    mkdir -p "$CACHE_DIRECTORY" && echo key >"$TMP/api-keys" && : >"$TMP/log" || return
    sh -c "exec $INFER $(sed -n 's|^ExecStart=/usr/local/bin/infer ||p' "examples/systemd/$1")" 2>>"$TMP/log" &
    owns $((unit = $!))
    eventually grep -q '^listening on .*127\.0\.0\.1' "$TMP/log" || ! cat "$TMP/log" || return
    kill $unit && reap $unit
}

for unit in infer-worker.service infer-server.service; do
    check "$unit starts and stops" unit_starts $unit
    if command -v systemd-analyze >/dev/null; then
        check "$unit is valid" unit_is_valid $unit
    else
        skip "the syntax of $unit" "systemd-analyze is missing"
    fi
done
summary
