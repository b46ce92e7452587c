#!/bin/sh
# Prints infer.c: the files named, in order, with the project's includes pasted in. A header is
# pasted where it is first included, and an .inc file wherever it is included.
cat <<'TEXT'
// Generated from src/ by `make infer.c`. Do not edit. The API and its reference are in infer.h.
// SPDX-License-Identifier: MIT
#define INFER_PRIVATE static
TEXT
exec awk '
function paste(path,    line, parts, status) {
    if (path ~ /\.h$/ && pasted[path]++) return
    print "\n// ==== " path
    while ((status = (getline line < path)) > 0) {
        split(line, parts, "\"")
        if (line !~ /^#include "/ || parts[2] ~ /(^infer\.h|infer_spirv\.inc)$/) print line
        else paste("src/" parts[2])
    }
    if (status < 0) {
        print "cannot read " path | "cat >&2"
        exit 1
    }
    close(path)
}
BEGIN { for (i = 1; i < ARGC; i++) paste(ARGV[i]) }' "$@"
