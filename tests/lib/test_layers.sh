#!/bin/sh
# test_layers.sh: the folders depend on each other only as docs/development.md says.
. tests/support/check.sh

# A folder of src/, and those that it may include. Each comes after those, so there is no cycle.
LAYERS='base
os base
model base os
tokenizer base model
plan base os model
cpu base os model plan
vulkan base os model plan
node base os model plan cpu vulkan
placement base model plan node
cluster base os model plan node
state base os
decode base os model plan node
engine base os model tokenizer plan node placement cluster state decode'

# These show the others only the header of their own name.
ONE_HEADER='os tokenizer cpu node placement cluster state decode'

# includes_only FOLDER ALLOWED...: prints every other include.
includes_only() {
    folder=$1
    shift
    allowed=$(echo "$*" | tr ' ' '|')
    grep -n '^ *# *include "' "$folder"/*.[chi]* >"$TMP/includes" &&
        ! grep -Ev "include \"($allowed)(/[a-z0-9_/]+\.(h|inc))?\"" "$TMP/includes"
}

layer() { check "$1" includes_only "$@" "${1##*/}" infer.h; }

# The SPIR-V is beside infer.c in a program, and in vk_kernels/ here.
while read -r name allowed; do
    [ "$name" != vulkan ] || allowed="$allowed vk_kernels infer_spirv.inc"
    layer "src/$name" $allowed
done <<EOF
$LAYERS
EOF

check examples includes_only examples infer.h infer_chat.h
layer examples/platform
layer examples/common platform
part() { check "$1" includes_only "$@" "${1#examples/}" common infer.h; }
part examples/chat/jinja
part examples/chat/reply
part examples/chat/grammar chat/reply
part examples/chat/prompt chat/jinja chat/reply chat/grammar
layer examples/chat common infer_chat.h
layer examples/convert platform common
layer examples/hub platform common convert
layer examples/server platform common chat
layer examples/router platform common server
layer examples/cli platform common chat convert hub server router

lists_every_folder() {
    echo "$LAYERS" | cut -d ' ' -f 1 | sort >"$TMP/listed" && ls src | sort | diff - "$TMP/listed"
}
check 'the table has every folder' lists_every_folder

has_no_cycle() {
    echo "$LAYERS" | awk '{ for (i = 2; i <= NF; i++) if (!seen[$i]) exit 1; seen[$1] = 1 }'
}
check 'the table has no cycle' has_no_cycle

# Calls need no include if a file declares a function itself, so the objects are checked too: each
# may use only symbols of its own folder and of those before it.
calls_only_downward() {
    for name in $(echo "$LAYERS" | cut -d ' ' -f 1); do
        for source in src/"$name"/*.c; do
            nm -g "$BUILD/${source%.c}.o" | sed "s|^|$name |" || return
        done
    done >"$TMP/symbols"
    awk '!($1 in order) { order[$1] = ++n }
        $2 == "U" { used[$1 " " $3] = 1; next }
        { owner[$4] = $1 }
        END {
            for (use in used) {
                split(use, part, " ")
                if (order[owner[part[2]]] > order[part[1]]) { print use; failed = 1 }
            }
            exit failed || !owner["infer_model_load"]
        }' "$TMP/symbols"
}
if command -v nm >/dev/null; then
    check 'no folder calls a later one' calls_only_downward
else
    skip 'the calls between folders' 'nm is missing'
fi

shows_one_header() {
    ! grep -rn "include \"$1/" src --exclude-dir="$1" | grep -v "\"$1/$1.h\""
}
for name in $ONE_HEADER; do check "src/$name has one header for the others" shows_one_header "$name"; done

only_the_engine_knows_the_handles() {
    grep -qw infer_session src/engine/engine.h &&
        ! grep -rnwE 'infer_(model|session)' src --exclude-dir=engine
}
check 'only the engine knows infer_model and infer_session' only_the_engine_knows_the_handles

# Other files reach a cursor as `cursor.` or through a pointer to const.
only_cursor_c_writes_counters() {
    ! grep -nE '[>.]cursor\.[a-z_.]+ *([-+|&]?=[^=]|\+\+|--)' src/engine/*.c &&
        ! grep -n 'session_cursor \*' src/engine/*.c | grep -v '^src/engine/cursor.c\|const session_cursor'
}
check "only cursor.c writes a session's counters" only_cursor_c_writes_counters

# includes_standard_c OTHERS FILE...: the files include only standard C and the headers that match
# OTHERS, and never ask which system they are built for.
includes_standard_c() {
    standard='assert|ctype|errno|float|inttypes|limits|math|std(align|arg|atomic|bool|def|int|io|lib)|string|time'
    allowed="<($standard$1)\.h>"
    shift
    grep -n '^ *# *include <' "$@" >"$TMP/includes" && ! grep -Ev "$allowed" "$TMP/includes" &&
        ! grep -nwE '_WIN(32|64)|__(APPLE|MACH|linux|unix|GLIBC|MINGW32|MINGW64)__' "$@"
}
check 'only src/os knows the operating system' includes_standard_c \
    '|arm_neon|cpuid|immintrin|vulkan/vulkan_core' infer.h $(ls src/*/* | grep -v '^src/os/')

# With no feature macro, the C library declares nothing of POSIX in the standard headers.
chat_needs_only_standard_c() {
    make -s print-infer_chat.c >"$TMP/infer_chat.c" && includes_standard_c '' "$TMP/infer_chat.c" &&
        ! grep -E '_(GNU|POSIX_C|XOPEN|DEFAULT)_SOURCE' "$TMP/infer_chat.c" &&
        ${CC:-cc} -std=c11 -Werror=implicit-function-declaration -fsyntax-only -I. -Iexamples/chat "$TMP/infer_chat.c"
}
check 'infer_chat.c needs only standard C' chat_needs_only_standard_c

# Each row of the table starts with its name.
names_no_architecture() {
    sed -n 's/^    {\.name = \("[^"]*"\).*/\1/p' src/model/architecture.c >"$TMP/names" &&
        grep -q '"llama"' "$TMP/names" &&
        ! grep -rFf "$TMP/names" src/plan src/cpu src/vulkan src/cluster
}
check 'no device knows an architecture' names_no_architecture

summary
