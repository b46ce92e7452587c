# examples/mpi.c under mpirun, on this one host.
. tests/support/check.sh
. tests/external/goldens.sh
. tests/support/workers.sh
if ! command -v mpicc >/dev/null || ! command -v mpirun >/dev/null; then
    skip "the splits under mpirun" "Open MPI is missing"
    summary
    exit
fi
MODEL=models/bundled.gguf PROMPT="Once upon a time"
MPIRUN="timeout 100 mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader"

builds() { make -s BUILD="$BUILD" mpi "$BUILD/tests/mpi_logits"; }
stays_apart() { ! ldd "$INFER" | grep mpi && ! grep -q 'MPI_' infer.c; }

layers_write_the_same() {
    "$BUILD/two_nodes" "" $MODEL "$PROMPT" >"$TMP/alone" && [ "$(wc -w <"$TMP/alone")" -gt 5 ] &&
        $MPIRUN -n 3 "$BUILD/mpi" $MODEL layer "$PROMPT" | cmp - "$TMP/alone"
}

tensors_write_the_same() {
    for run in 1 2; do $MPIRUN -n 2 "$BUILD/mpi" $MODEL tensor "$PROMPT" >"$TMP/$run" || return; done
    [ "$(wc -w <"$TMP/1")" -gt 5 ] && cmp "$TMP/1" "$TMP/2"
}

# fails_with PATTERN N_RANKS ARGUMENT...: every rank ends, well before the time is up.
fails_with() {
    pattern=$1 n=$2
    shift 2
    $MPIRUN -n "$n" "$BUILD/mpi" "$@" 2>"$TMP/err"
    [ $? -eq 1 ] && grep "$pattern" "$TMP/err"
}

# mpi_goldens N_RANKS SPLIT PATTERN
mpi_goldens() {
    printf '#!/bin/sh\nexec %s -n %s "%s" %s "$@"\n' "$MPIRUN" "$1" "$BUILD/tests/mpi_logits" "$2" >"$TMP/infer"
    chmod +x "$TMP/infer" && INFER=$TMP/infer && goldens "$3"
}

check "make mpi" builds
check "the library and the command line have no MPI" stays_apart
check "a layer split writes what one machine does" layers_write_the_same
check "a tensor split writes the same twice" tensors_write_the_same
check "a split that is refused" fails_with "2 or 4 machines, not 3" 3 $MODEL tensor "$PROMPT"
[ -z "$CHECK_FULL" ] || check "a missing model" fails_with missing.gguf 2 "$TMP/missing.gguf" auto "$PROMPT"
if command -v python3 >/dev/null; then
    check "goldens by tensors on 2 ranks" mpi_goldens 2 tensor "$(tensor_split_cases minimax-m2)"
    check "goldens by tensors on 4 ranks" mpi_goldens 4 tensor "$(tensor_split_cases qwen35moe)"
    [ -z "$CHECK_FULL" ] || check "goldens by layers on 2 ranks" mpi_goldens 2 layer "$all_fixtures"
else
    skip "the goldens under mpirun" "python3 is missing"
fi
summary
