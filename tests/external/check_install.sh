# `make dist`, `make install` and `make uninstall` on the last commit, used from outside the checkout.
. tests/support/check.sh
if ! command -v pkg-config >/dev/null || ! git rev-parse -q --verify HEAD:infer.h >/dev/null 2>&1; then
    skip "installing" "it needs pkg-config, git and a checkout"
    summary
    exit
fi
unset MAKEFLAGS MAKELEVEL
version=$($INFER --version | cut -d ' ' -f 2)
optimise=$([ -n "$CHECK_FULL" ] && echo -O2 || echo -O0)
mkdir "$TMP/user" && cp models/bundled.gguf examples/hello.c examples/chat.py "$TMP/user"
REPLY='run -m bundled.gguf -n 20 --seed 1 --raw -p Once'
here=$(realpath "$BUILD")

in_source() { make -s -C "$TMP/infer-$version" BUILD=build CFLAGS=$optimise WERROR=-Werror "$@"; }

# The staged files are moved into place, as a package manager would.
installs_from_the_archive() {
    make -s dist BUILD="$TMP" && tar -xzf "$TMP/infer-$version.tar.gz" -C "$TMP" && umask 077 &&
        in_source install DESTDIR="$TMP/stage" PREFIX="$TMP/archive" && [ ! -e "$TMP/archive" ] &&
        mv "$TMP/stage$TMP/archive" "$TMP" && [ -z "$(find "$TMP/stage" ! -type d)" ] &&
        [ -z "$(find "$TMP/archive" ! -perm -044)" ]
}

installs_from_a_clone() {
    git clone -q --depth 1 "file://$PWD" "$TMP/clone" &&
        make -s -C "$TMP/clone" install BUILD=build CFLAGS=$optimise VULKAN=0 PREFIX="$TMP/my clone" &&
        rm -rf "$TMP/clone"
}

# works PREFIX
works() {
    cd "$TMP/user" && export PKG_CONFIG_PATH="$1/lib/pkgconfig" &&
        "$here/infer" $REPLY >expected && [ -s expected ] && "$1/bin/infer" $REPLY | cmp - expected &&
        [ "$(pkg-config --modversion infer)" = "$version" ] &&
        eval "${CC:-cc} hello.c $(pkg-config --cflags --libs infer) -o hello" &&
        "$here/hello" bundled.gguf Once >expected && ./hello bundled.gguf Once | cmp - expected
}

is_a_good_library() {
    nm -gA --defined-only "$TMP/archive/lib/libinfer.a" >"$TMP/names" && ! grep -v ' infer_' "$TMP/names" &&
        ${CC:-cc} -shared -Wl,--whole-archive "$TMP/archive/lib/libinfer.a" -Wl,--no-whole-archive -o "$TMP/lib.so"
}

declared() { grep -hv '^ *//\|^typedef' "$TMP"/archive/include/*.h | grep -o 'infer_[a-z_]*(' | tr -d '(' | sort; }

is_a_versioned_library() {
    cd "$TMP/archive/lib" && soname=libinfer.so.${version%.*} && declared >"$TMP/declared" &&
        [ "$(readlink libinfer.so) $(readlink "$soname")" = "$soname libinfer.so.$version" ] &&
        readelf -d "$TMP/user/hello" | grep -F "[$soname]" &&
        nm -D --defined-only libinfer.so | awk '{ print $3 }' | sort | diff - "$TMP/declared" &&
        printf '#include <infer.h>\n#include <stdio.h>\nint main(void) { puts(infer_version()); }' |
        ${CC:-cc} -x c - -I../include -L. -linfer -o "$TMP/version" &&
        [ "$(LD_LIBRARY_PATH=. "$TMP/version")" = "$version" ]
}

# chat_py ARGUMENT...
chat_py() { LD_LIBRARY_PATH="$TMP/archive/lib" python3 chat.py "$@"; }

# The manual's C asks the same, and is linked statically.
python_chats() {
    settings='{"max_tokens": 40, "temperature": 0}'
    awk '/^```/ { inside = $0 == "```c"; next } inside' docs/chat.md >"$TMP/user/story.c" && cd "$TMP/user" &&
        ${CC:-cc} story.c -I../archive/include ../archive/lib/libinfer.a -pthread -lm -ldl -o story &&
        ./story bundled.gguf >story.txt && [ "$(wc -w <story.txt)" -gt 5 ] &&
        echo 'Tell me a story.' | chat_py bundled.gguf "$settings" | cmp - story.txt &&
        printf '\357\273\277Tell me a story.\r\n\r\nGo on.' | chat_py bundled.gguf "$settings" >two.txt &&
        head -c "$(wc -c <story.txt)" two.txt | cmp - story.txt && ! cmp -s two.txt story.txt &&
        ! chat_py chat.py 2>err && grep 'not a GGUF' err
}

uninstalls() {
    echo mine >"$TMP/archive/bin/other" && in_source uninstall DESTDIR="$TMP" PREFIX=/archive &&
        [ "$(find "$TMP/archive" ! -type d)" = "$TMP/archive/bin/other" ]
}

refuses_a_relative_prefix() {
    ! in_source install PREFIX='~/.local' 2>"$TMP/err" && grep 'must begin with /' "$TMP/err"
}

# It has every command, and no flag that the program lacks.
manual_is_true() {
    sed 's/\\-/-/g; s/\\f[BIR]/ /g' docs/infer.1 >"$TMP/page" && : >"$TMP/help" || return
    for command in $($INFER --help | sed -n 's/^  \([a-z]*\) .*/\1/p'); do
        grep "^\.B $command\$" "$TMP/page" && $INFER "$command" --help >>"$TMP/help" || return
    done
    for flag in $(grep -oE '[ "[]--?[a-z][a-z-]*' "$TMP/page" | cut -c 2- | sort -u); do
        grep -qE -e " $flag([ ,]|\$)" "$TMP/help" || { echo "there is no $flag" && return 1; }
    done
}

manual_is_valid() { groff -man -ww -z docs/infer.1 2>"$TMP/remarks" && ! grep . "$TMP/remarks"; }

check "it installs from the archive" installs_from_the_archive
check "that infer and its library run a model" works "$TMP/archive"
check "the library exports only the API, and fits in a shared one" is_a_good_library
check "the shared library has its version, and exports both APIs" is_a_versioned_library
if command -v python3 >/dev/null; then
    check "Python chats through it" python_chats
else
    skip "examples/chat.py" "Python is missing"
fi
check "uninstall removes its own files only" uninstalls
check "a relative prefix is refused" refuses_a_relative_prefix
check "it installs from a clone" installs_from_a_clone
check "those run a model too" works "$TMP/my clone"
check "the man page is true" manual_is_true
if command -v groff >/dev/null; then
    check "the man page is valid" manual_is_valid
else
    skip "the man page's syntax" "groff is missing"
fi
summary
