# infer.c and infer_chat.c under other compilers, libraries and standards, beside llama.cpp, and as
# the manual shows them.
. tests/support/check.sh
STRICT='-Wall -Wextra -Wshadow -Werror'
MODEL=models/bundled.gguf

# ---- No warnings

# compiler NAME ARCHITECTURE LIBC
compiler() {
    case $1-$2-$3 in
    gcc-x86_64-musl) echo musl-gcc ;;
    gcc-*) echo "$2-linux-$3-gcc" ;;
    clang-*-gnu) echo "clang --target=$2-linux-gnu" ;;
    clang-*-musl) echo "clang --target=$2-linux-musl -nostdlibinc -isystem /usr/include/$2-linux-musl" ;;
    esac
}

# is_quiet COMPILER ARCHITECTURE LIBC FLAG...
is_quiet() {
    cc=$(compiler "$1" "$2" "$3") title="$*"
    shift 3
    if echo '#include <stdio.h>' | $cc -fsyntax-only -x c - 2>/dev/null; then
        for source in infer.c examples/chat/infer_chat.c; do
            check "$title ${source##*/}" $cc $STRICT -I. "$@" $source -o "$TMP/quiet.o"
        done
    else
        skip "$title" "that compiler or library is missing"
    fi
}

if [ -n "$CHECK_FULL" ]; then
    for target in 'x86_64 gnu' 'x86_64 musl' 'aarch64 gnu' 'aarch64 musl'; do
        for family in gcc clang; do
            for flags in '-O0 -std=c17' '-O1 -std=c2x' '-O2 -std=c11' '-O3 -std=gnu17'; do
                is_quiet $family $target -c $flags
            done
            for standard in c11 gnu11 c17 c2x gnu2x; do
                is_quiet $family $target -fsyntax-only -std=$standard
            done
            is_quiet $family $target -c -DINFER_NO_NET
            is_quiet $family $target -c -O2 -DINFER_MINIMAL
        done
    done
else
    is_quiet gcc aarch64 gnu -c -O3 -std=gnu17
    is_quiet clang aarch64 gnu -c -O0 -std=c17 -DINFER_NO_NET
    is_quiet clang x86_64 musl -fsyntax-only -std=c2x
    is_quiet clang x86_64 gnu -fsyntax-only -std=c2x -DINFER_MINIMAL
fi

# ---- One command, no sockets

socket_names() { nm "$1" | grep -owE 'socket|connect|bind|listen|accept4?|getaddrinfo' | sort; }

# glibc's pthread_create brings its resolver's sockets along, so the program may have what a bare one
# with threads has, and infer.c may call none of them.
has_no_sockets() {
    flags="-std=c2x $STRICT -DINFER_NO_NET"
    $1 $flags -c infer.c -o "$TMP/quiet.o" && ! socket_names "$TMP/quiet.o" | grep . &&
        $1 -static $flags -I. examples/two_nodes.c "$TMP/quiet.o" -pthread -lm -o "$TMP/quiet" 2>"$TMP/err" &&
        ! grep . "$TMP/err" && nm "$TMP/quiet" | grep -w infer_worker_new &&
        echo 'int main(void) {}' | $1 -static -x c - -u pthread_create -pthread -o "$TMP/bare" &&
        [ "$(socket_names "$TMP/quiet")" = "$(socket_names "$TMP/bare")" ] || return
    for arguments in '' "$MODEL Once"; do
        ! "$TMP/quiet" 127.0.0.1:0 $arguments 2>"$TMP/err" && grep INFER_NO_NET "$TMP/err" || return
    done
}

for cc in musl-gcc ${CHECK_FULL:+gcc}; do
    if command -v $cc >/dev/null; then
        check "a static program without sockets, with $cc" has_no_sockets $cc
    else
        skip "a static program without sockets" "$cc is missing"
    fi
done

# ---- Programs

# blocks_of LANGUAGE PAGE. Those of one page, in order, are one program.
blocks_of() { awk -v fence="\`\`\`$1" '/^```/ { inside = $0 == fence; next } inside' "$2"; }

snippets_run() {
    blocks_of c docs/embedding.md >"$TMP/snippets.c" &&
        ${CC:-cc} -std=c11 $STRICT -I. "$TMP/snippets.c" "$TMP/infer.o" -pthread -lm -o "$TMP/snippets" &&
        "$TMP/snippets" $MODEL >"$TMP/out" && cat "$TMP/out" && [ "$(grep -c '^reply: ....' "$TMP/out")" -eq 2 ] &&
        ! "$TMP/snippets" README.md 2>"$TMP/err" && grep 'not a GGUF' "$TMP/err"
}

# cxx_runs COMPILER STANDARD
cxx_runs() {
    blocks_of cpp docs/embedding.md >"$TMP/snippet.cpp" &&
        $1 -std="$2" -Wpedantic $STRICT -I. "$TMP/snippet.cpp" "$TMP/infer.o" -pthread -lm -o "$TMP/cxx" &&
        "$TMP/cxx" $MODEL | grep -x '[1-9][0-9]* layers'
}

# check_install.sh compares its reply with that of examples/chat.py.
chat_snippet_runs() {
    model=$(realpath $MODEL)
    blocks_of c docs/chat.md >"$TMP/story.c" &&
        cp infer.h examples/chat/infer_chat.[ch] "$TMP" && cd "$TMP" &&
        ${CC:-cc} $STRICT -shared -fPIC infer_chat.c infer.o -pthread -lm -o libinfer.so &&
        ${CC:-cc} $STRICT story.c ./libinfer.so -o story && ./story "$model" >story.txt &&
        [ "$(wc -w <story.txt)" -gt 5 ]
}

# The README's lines are the body of a main, and must report the first failure.
readme_reports_errors() {
    model=$(realpath tests/fixtures/embed/bert-mean.gguf)
    printf '#include "infer_chat.h"\n#include <stdio.h>\nint main(void) {\n%s\n}\n' \
        "$(blocks_of c README.md)" >"$TMP/readme.c" && cd "$TMP" &&
        ${CC:-cc} $STRICT readme.c ./libinfer.so -o readme &&
        ./readme 2>&1 | grep 'model.gguf: cannot open' &&
        cp "$model" model.gguf && ./readme 2>&1 | grep 'cannot generate text'
}

# chat_builds COMPILER. This is the command that the manual gives.
chat_builds() {
    mkdir "$TMP/$1" && cp infer.[ch] examples/chat/infer_chat.[ch] examples/chat.c "$TMP/$1" &&
        (cd "$TMP/$1" && $1 -O2 chat.c infer_chat.c infer.c -pthread -lm 2>err && ! grep . err) &&
        echo "Once upon a time" | "$TMP/$1/a.out" $MODEL | grep '[a-z]'
}

# Both read the model with a gguf_ family of their own, and must agree on a text's tokens.
links_with_llama_cpp() {
    ${CC:-cc} $STRICT -I. -isystem "$LLAMA_PREFIX/include" -x c - -x none "$TMP/infer.o" -o "$TMP/both" \
        -L"$LLAMA_PREFIX/lib" -Wl,-rpath,"$LLAMA_PREFIX/lib" -lllama -lggml -lggml-base -pthread -lm <<'C' &&
#include "gguf.h"
#include "infer.h"
#include "llama.h"
#include <string.h>

int main(int argc, char **argv) {
    const char *text = "Once upon a time there were two libraries.";
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    llama_backend_init();
    struct llama_model *theirs = llama_model_load_from_file(argv[argc - 1], params);
    infer_model *ours = infer_model_load(argv[argc - 1], NULL, NULL);
    infer_session *session = ours ? infer_session_new(ours, NULL, NULL) : NULL;
    if (!theirs || !session) return 1;
    int32_t a[64] = {0}, b[64] = {0}, size = (int32_t)strlen(text);
    int n = infer_tokenize(ours, text, strlen(text), 0, a, 64, NULL);
    return n < 5 || llama_tokenize(llama_model_get_vocab(theirs), text, size, b, 64, false, false) != n ||
           memcmp(a, b, sizeof a) != 0 || !infer_session_append(session, a, n, NULL);
}
C
        "$TMP/both" $MODEL
}

check "infer.o" ${CC:-cc} -fPIC -c infer.c -o "$TMP/infer.o"
check "the manual's C" snippets_run
check "the manual's chat" chat_snippet_runs
check "the README's chat" readme_reports_errors
for cc in ${CHECK_FULL:+gcc clang}; do
    check "chat.c in an empty folder, with $cc" chat_builds $cc
done
for pair in g++:c++11 clang++:c++20; do
    if command -v "${pair%:*}" >/dev/null; then
        check "the manual's C++ with ${pair%:*}" cxx_runs "${pair%:*}" "${pair#*:}"
    else
        skip "the manual's C++" "${pair%:*} is missing"
    fi
done
if [ -d "$LLAMA_PREFIX" ]; then
    check "one program with llama.cpp" links_with_llama_cpp
else
    skip "one program with llama.cpp" "LLAMA_PREFIX is not set"
fi
summary
