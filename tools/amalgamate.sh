#!/bin/sh
# amalgamate.sh infer.c|infer_chat.c FILE...: prints that library: the files named, in order, with
# the project's includes pasted in. A header is pasted where it is first included, and an .inc file
# wherever it is included.
library=$1
shift
if [ "$library" = infer.c ]; then
    root=src
    cat <<'TEXT'
// Generated from src/ by `make infer.c`. Do not edit. The API and its reference are in infer.h.
// SPDX-License-Identifier: MIT
#define INFER_PRIVATE static
TEXT
else
    root=examples
    cat <<'TEXT'
// Generated from examples/chat/ and examples/common/ by `make infer_chat.c`. Do not edit. The API
// and its reference are in infer_chat.h.
// SPDX-License-Identifier: MIT
// A few of the shared functions serve only the command line, and are unused here.
#define CHAT_PRIVATE __attribute__((unused)) static
TEXT
fi

# The chat's sources leave their macros defined, so each is undefined at the end of its file.
exec awk -v root="$root" '
function paste(path,    line, parts, status, macros) {
    if (path ~ /\.h$/ && pasted[path]++) return
    print "\n// ==== " path
    while ((status = (getline line < path)) > 0) {
        if (path ~ /^examples.*\.c$/ && split(line, parts, /[ (]/) > 1 && parts[1] == "#define")
            macros = macros "#undef " parts[2] "\n"
        split(line, parts, "\"")
        if (line !~ /^#include "/ || parts[2] ~ /(^infer\.h|infer_spirv\.inc)$/) print line
        else if (parts[2] == "chat/infer_chat.h") print "#include \"infer_chat.h\""
        else paste(root "/" parts[2])
    }
    if (status < 0) {
        print "cannot read " path | "cat >&2"
        exit 1
    }
    printf "%s", macros
    close(path)
}
BEGIN { for (i = 1; i < ARGC; i++) paste(ARGV[i]) }' "$@"
