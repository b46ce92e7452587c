#!/bin/sh
# test_layers.sh: each folder includes only what docs/architecture.md allows it.
. tests/support/check.sh

# includes_only FOLDER ALLOWED...: prints every other include.
includes_only() {
    folder=$1
    shift
    allowed=$(echo "$*" | tr ' ' '|')
    grep -n '^ *# *include "' "$folder"/*.[chi]* >"$TMP/includes" &&
        ! grep -Ev "include \"($allowed)(/[a-z0-9_]+\.(h|inc))?\"" "$TMP/includes"
}

layer() { check "$1" includes_only "$@" "${1##*/}" infer.h; }

layer src/base
layer src/os base
layer src/model base os
layer src/tokenizer base model
layer src/plan base os model
layer src/cpu base os model plan
layer src/vulkan base os model plan vk_kernels infer_spirv.inc

layer examples
layer examples/common
layer examples/chat common
layer examples/convert common
layer examples/hub common convert
layer examples/server common chat
layer examples/cli common chat convert hub server

# The table has the names in quotes, each at the start of a row.
names_no_architecture() {
    sed -n 's/^    {\("[^"]*"\).*/\1/p' src/model/architecture.c >"$TMP/names" &&
        grep -q '"llama"' "$TMP/names" &&
        ! grep -rFf "$TMP/names" src/plan src/cpu src/vulkan src/cluster
}
check 'no device knows an architecture' names_no_architecture

summary
