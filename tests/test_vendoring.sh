# infer.h and infer.c as users take them: current, free of warnings, and exporting only the API.
. tests/check.sh
CC=${CC:-cc}

is_current() { make -s print-infer.c | cmp - infer.c; }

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

exports_the_api() {
    grep -v '^ *//\|^typedef' infer.h | grep -o 'infer_[a-z_]*(' | tr -d '(' | sort >"$TMP/declared"
    nm -g --defined-only "$TMP/infer.o" | awk '{ print $3 }' | sort | diff - "$TMP/declared"
}

# Tables of pointers are written once, by the dynamic linker, and sit in .data.rel.ro.
is_a_good_guest() {
    nm -u "$TMP/infer.o" >"$TMP/used" && size -A "$TMP/infer.o" >"$TMP/sections" &&
        ! grep -wE '_?exit|abort|raise|(__)?v?f?printf(_chk)?|f?puts|putchar|stdout|stderr|perror|signal|sigaction|__assert_fail' "$TMP/used" &&
        ! grep -E '^\.t?(data|bss)(\.rel(\.local)?)? +[1-9]' "$TMP/sections"
}

header_is_cxx() { c++ -x c++ -Wall -Wextra -Wpedantic -Werror -fsyntax-only infer.h; }

check "infer.c matches src/" is_current
check "the two files build alone" builds_alone
check "they write what the split build writes" writes_the_same
if command -v nm >/dev/null && command -v size >/dev/null; then
    check "only the API is exported" exports_the_api
    check "nothing exits, prints or is global" is_a_good_guest
else
    skip "the exports" "nm or size is missing"
fi
if command -v c++ >/dev/null; then
    check "infer.h compiles as C++" header_is_cxx
else
    skip "infer.h as C++" "there is no C++ compiler"
fi
summary
