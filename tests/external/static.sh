# static.sh: for checks of static binaries.

# is_self_contained BINARY LIMIT: it is stripped, needs no loader or library, and is under LIMIT bytes.
is_self_contained() {
    readelf -lSdW "$1" >"$TMP/elf" && ! grep -E 'INTERP|NEEDED|\.symtab|\.debug_' "$TMP/elf" &&
        wc -c "$1" && [ "$(wc -c <"$1")" -lt "$2" ]
}
