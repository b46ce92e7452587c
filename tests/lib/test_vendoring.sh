# infer.c and infer_chat.c as users take them: current, free of warnings, and exporting only the API.
. tests/support/check.sh
CC=${CC:-cc}

is_current() { make -s "print-${1##*/}" | cmp - "$1"; }

builds_alone() {
    cp infer.h infer.c examples/hello.c "$TMP" && cd "$TMP" &&
        $CC -std=c11 -O2 -Wall -Wextra -Wshadow -Werror -c infer.c &&
        $CC -std=c11 -O2 -Wall -Wextra -Werror hello.c infer.o -pthread -lm -o hello
}

writes_the_same() {
    "$TMP/hello" models/bundled.gguf "Once upon a time" >"$TMP/vendored.txt" &&
        test "$(wc -w <"$TMP/vendored.txt")" -gt 5 &&
        "$BUILD/hello" models/bundled.gguf "Once upon a time" | cmp - "$TMP/vendored.txt"
}

# The bundled model has no template, and tells a tale whatever it is asked.
chat_builds_alone() {
    cp examples/chat/infer_chat.[ch] examples/chat.c "$TMP" && (cd "$TMP" &&
        $CC -std=c11 -O2 -Wall -Wextra -Wshadow -Werror -c infer_chat.c &&
        $CC -std=c11 -O2 -Wall -Wextra -Wshadow -Werror chat.c infer_chat.o infer.o -pthread -lm -o chat) &&
        echo "Once upon a time" | "$TMP/chat" models/bundled.gguf >"$TMP/chat.txt" &&
        test "$(wc -w <"$TMP/chat.txt")" -gt 0
}

# exports_the_api OBJECT
exports_the_api() {
    grep -v '^ *//\|^typedef' "$TMP/$(basename "$1" .o).h" | grep -o 'infer_[a-z_]*(' | tr -d '(' | sort >"$TMP/declared"
    nm -g --defined-only "$1" | awk '{ print $3 }' | sort | diff - "$TMP/declared"
}

# is_a_good_guest OBJECT. Tables of pointers are written once, by the dynamic linker, and sit in
# .data.rel.ro.
is_a_good_guest() {
    nm -u "$1" >"$TMP/used" && size -A "$1" >"$TMP/sections" &&
        ! grep -wE '_?exit|abort|raise|(__)?v?f?printf(_chk)?|f?puts|putchar|stdout|stderr|perror|signal|sigaction|__assert_fail' "$TMP/used" &&
        ! grep -E '^\.t?(data|bss)(\.rel(\.local)?)? +[1-9]' "$TMP/sections"
}

# The loader is opened at run time, so the program starts where there is none.
builds_with_vulkan() {
    mkdir "$TMP/gpu" && cp infer.h infer.c vk_kernels/infer_spirv.inc examples/hello.c "$TMP/gpu" &&
        (cd "$TMP/gpu" && $CC -std=c11 -DINFER_VULKAN -Wall -Wextra -Wshadow -Werror -c infer.c &&
            $CC hello.c infer.o -pthread -lm -ldl -o hello) &&
        grep -q vkGetInstanceProcAddr "$TMP/gpu/hello" && ! ldd "$TMP/gpu/hello" | grep vulkan
}

header_is_cxx() { c++ -x c++ -Wall -Wextra -Wpedantic -Werror -fsyntax-only -I. examples/chat/infer_chat.h; }

check "infer.c matches src/" is_current infer.c
check "infer_chat.c matches its sources" is_current examples/chat/infer_chat.c
check "the two files build alone" builds_alone
check "they write what the split build writes" writes_the_same
check "infer_chat.c builds beside them, and chats" chat_builds_alone
objects='infer.o infer_chat.o'
if $CC -fsyntax-only -include vulkan/vulkan_core.h -x c /dev/null 2>/dev/null; then
    check "with infer_spirv.inc they build for Vulkan, and link nothing of it" builds_with_vulkan
    objects="$objects gpu/infer.o"
else
    skip "the build for Vulkan" "its headers are missing"
fi
if command -v nm >/dev/null && command -v size >/dev/null; then
    for object in $objects; do
        check "$object exports only the API" exports_the_api "$TMP/$object"
        check "nothing in $object exits, prints or is global" is_a_good_guest "$TMP/$object"
    done
else
    skip "the exports" "nm or size is missing"
fi
if command -v c++ >/dev/null; then
    check "infer.h and infer_chat.h compile as C++" header_is_cxx
else
    skip "infer.h as C++" "there is no C++ compiler"
fi
summary
