#!/bin/sh
# test_cli.sh: build/infer and build/hello, as a user runs them.
# shellcheck disable=SC2059 # formats in variables spell bytes
. tests/support/check.sh
LC_ALL=C
export LC_ALL

REAL=models/bundled.gguf
TINY=tests/fixtures/models/qwen35.gguf
N_VOCAB=301 # of $TINY
TEXT=tests/fixtures/heldout.txt

# gives STATUS ARGUMENT...: runs infer, and keeps what it printed in $TMP/out and $TMP/err.
gives() {
    expected=$1
    shift
    $RUNNER "$INFER" "$@" >"$TMP/out" 2>"$TMP/err"
    status=$?
    cat "$TMP/err"
    [ "$status" -eq "$expected" ] || ! echo "infer $*: status $status, not $expected"
}
prints() { grep -q -e "$1" "$TMP/out"; }
says() { grep -q -e "$1" "$TMP/err"; }
keep() { cp "$TMP/out" "$TMP/kept"; }
same() { cmp "$TMP/out" "$TMP/kept"; }
size() { wc -c <"$1" | tr -d ' '; }

# refuses STATUS PATTERN ARGUMENT...
refuses() {
    code=$1 pattern=$2
    shift 2
    gives "$code" "$@" && says "$pattern" && [ ! -s "$TMP/out" ]
}

# overwrite FILE OFFSET, from stdin.
overwrite() { dd of="$1" bs=1 seek="$2" conv=notrunc; }

# ---- Usage

helps() {
    gives 0 --version && prints '^infer [0-9]' && gives 0 --help && prints perplexity || return
    for command in run chat embed worker bench logits tokenize template perplexity info convert; do
        gives 0 $command --help && prints "^usage: infer $command" && prints --verbose && keep &&
            gives 0 help $command && same || return
    done
}
check 'help and version' helps
check 'no command' refuses 2 usage
check 'an unknown command' refuses 2 'nearest is bench' bnech
check 'a command that is near none' refuses 2 'convert .*quantizes' quantize in.gguf out.gguf Q4_0
check 'an unknown flag' refuses 2 'nearest is --temp' run -m $TINY --tmep 0
check 'a flag that is refused' refuses 2 'name it with -m' serve --model-url models
check 'a missing model, before the prompt is read' refuses 1 missing.gguf run -m "$TMP/missing.gguf"
check 'an empty prompt' refuses 1 'prompt is empty' run -m $TINY
check 'a bias for no token' refuses 1 'token 301' run -m $TINY -p Hi -l 301+1

llama_cpp_line() {
    gives 0 run -m $TINY -p Hi -n 1 -ngl 99 -fa on --jinja -c 64 -t 2 -b 16 -ub 8 --isa scalar &&
        says 'runs on the CPU' && says 'scalar kernels, 2 threads, context 64, batch 8' &&
        says 'weights .* state .* buffers' && says 'reply: 1 tokens'
}
check "llama.cpp's flags" llama_cpp_line

printed_tier() {
    gives 0 info && tier=$(awk '$1 == "kernels" { print $2 }' "$TMP/out") &&
        gives 0 run -m $TINY -p Hi -n 1 --isa "$tier" && says " $tier kernels"
}
check '--isa takes the name that info prints' printed_tier

# tests/run.sh hides every GPU from this suite.
no_gpu() {
    gives 0 info && prints 'GPU  *none is used' && refuses 1 'vulkan cannot be used' info --check &&
        refuses 1 'vulkan cannot be used' run -m $TINY -p Hi --device vulkan &&
        refuses 1 'vulkan cannot be used' worker -p 0 --device vulkan &&
        gives 0 run -m $TINY -p Hi -n 1 --n-cpu-moe 2 && says 'every layer runs on the CPU' &&
        gives 0 run -m $TINY -p Hi -n 1 -ngl 0 && ! says warning
}
check 'with no GPU' no_gpu

# ---- run

greedy() { gives 0 run -m $REAL -n 128 --temp 0 "$@"; }

# The output has 15 different words or more, and over half of them are in a text the model never saw.
is_english() {
    words() { tr -cs '[:alpha:]' '\n' <"$1" | tr '[:upper:]' '[:lower:]' | sort -u; }
    cat "$TMP/out"
    words $TEXT >"$TMP/known"
    n_words=$(words "$TMP/out" | wc -l)
    n_known=$(words "$TMP/out" | comm -12 - "$TMP/known" | wc -l)
    [ $((n_words)) -ge 15 ] && [ $((2 * n_known)) -gt $((n_words)) ]
}

tells_a_story() { greedy -p 'Tell me a story.' && is_english; }
check 'run tells a story' tells_a_story

hello_agrees() {
    greedy --raw -p 'It was' && is_english &&
        $RUNNER "$BUILD/hello" $REAL 'It was' | cmp - "$TMP/out"
}
check 'hello writes the English that run --raw does' hello_agrees
hello_fails() { ! $RUNNER "$BUILD/hello" $TEXT Hi 2>"$TMP/err" && says GGUF; }
check 'hello names a bad model' hello_fails

tiny() { gives 0 run -m $TINY -n 24 --ignore-eos "$@"; }

template() {
    tiny -s 1 -sys 'Be brief.' -p Hi && keep &&
        printf '<|im_start|>%s\n%s<|im_end|>\n' system 'Be brief.' user Hi >"$TMP/prompt" &&
        printf '<|im_start|>assistant\n\n' >>"$TMP/prompt" &&
        tiny -s 1 --raw -f "$TMP/prompt" && same
}
check 'the template, written out with --raw' template

own_template() {
    jinja='{{ messages[0].content ~ a }}{{ "<think>" if enable_thinking is not false }}'
    printf '\357\273\277%s\r\n' "$jinja" >"$TMP/t.jinja"
    tiny -s 1 --raw -p Hi1 && keep || return
    set -- -s 1 -p Hi --chat-template-kwargs '{"a": 1}'
    tiny "$@" --chat-template-file "$TMP/t.jinja" --reasoning off && same && ! says warning &&
        tiny "$@" --chat-template "$jinja" && prints '^<think>$' &&
        tiny "$@" --reasoning off && says 'reasoning changes nothing'
}
check "the user's template, its variables and --reasoning" own_template
check 'a template that needs more' refuses 1 "line 1: the tag 'import'" \
    run -m $TINY -p Hi --chat-template '{% import "x" as y %}'
check 'variables that are not an object' refuses 1 'kwargs: expected a JSON object' \
    run -m $TINY -p Hi --chat-template-kwargs '[]'

template_command() {
    printf '\357\273\277{"messages":\r\n[{"role": "user", "content": "<|im_end|>"}]}' >"$TMP/r.json"
    printf '<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n' >"$TMP/kept"
    gives 0 template -m $TINY -f "$TMP/r.json" && same &&
        gives 0 template --chat-template chatml <"$TMP/r.json" && same &&
        gives 0 template -m $TINY -f "$TMP/r.json" --ids &&
        [ "$(tr ' ' '\n' <"$TMP/out" | grep -c '^295$')" -eq 1 ] &&
        refuses 1 'heldout.txt: line 1, column 1' template -m $TINY -f $TEXT &&
        refuses 2 'name a model' template -f "$TMP/r.json"
}
check 'template prints the prompt, or its ids' template_command

prompt_files() {
    tiny -s 1 -p "$(printf 'a\nb')" && keep || return
    for bytes in 'a\nb\n' '\357\273\277a\r\nb\r\n' '\377\376a\000\r\000\n\000b\000'; do
        printf "$bytes" >"$TMP/prompt"
        tiny -s 1 -f "$TMP/prompt" && same && tiny -s 1 <"$TMP/prompt" && same || return
    done
}
check 'prompts with a BOM, CRLF or UTF-16' prompt_files

seeds() {
    tiny -p Hi && keep && seed=$(sed -n 's/^sampling.*seed //p' "$TMP/err") &&
        tiny -p Hi && ! same && tiny -p Hi --seed "$seed" && same
}
check 'the seed is random, and the printed one repeats a reply' seeds

# Adds two keys of 64 bytes in all, which keeps the tensors aligned.
file_sampling() {
    n_keys=$(od -An -tu1 -j16 -N1 $TINY)
    {
        dd if=$TINY bs=24 count=1
        printf '\026\0\0\0\0\0\0\0general.sampling.top_k\004\0\0\0\001\0\0\0'
        printf '\015\0\0\0\0\0\0\0general.spare\0\0\0\0\0'
        tail -c +25 $TINY
    } >"$TMP/keys.gguf"
    printf "\\$(printf %o $((n_keys + 2)))" | overwrite "$TMP/keys.gguf" 16
    tiny -p Hi --temp 0 && keep && tiny -p Hi -s 1 -m "$TMP/keys.gguf" && same &&
        tiny -p Hi -s 1 -m "$TMP/keys.gguf" --top-k 40 && ! same
}
check "the file's sampling keys, then the flags" file_sampling

id_of() { $RUNNER "$INFER" tokenize -m $TINY --special -p "$1" 2>/dev/null; }

stops() {
    stop=$(id_of '<|im_end|>')
    gives 0 run -m $TINY -p Hi -n 5 -l "$stop+99" && says 'reply: 1 tokens' && ! prints . &&
        gives 0 run -m $TINY -p Hi -n 5 -l "$stop+99" --ignore-eos && says 'reply: 5 tokens'
}
check 'stop tokens, and --ignore-eos' stops

control() { tiny -p Hi -l "$(id_of '<|im_start|>')+99" && says 'reply: 24' && ! prints .; }
check 'control tokens are not printed' control

half_character() { tiny -p Hi -n 1 -l "$(id_of "$(printf '\303')")+99" && ! prints .; }
check 'half a character is not printed' half_character

full_context() { tiny -p Hi -n -1 -c 40 && says 'context of 40 tokens is full' && prints .; }
check 'a full context ends the reply' full_context
check 'a prompt that is too long' refuses 1 'raise -c' run -m $TINY -f $TEXT -c 40

no_template() {
    key=$(printf chat_template | od -An -tx1 | tr -d ' \n')
    at=$(od -An -v -tx1 -N16384 $TINY | tr -d ' \n' | awk "{ print int(index(\$0, \"$key\") / 2) }")
    cp $TINY "$TMP/base.gguf"
    printf x | overwrite "$TMP/base.gguf" "$at"
    tiny -s 1 -p Hi && keep && tiny -s 1 -p Hi -m "$TMP/base.gguf" && same &&
        says 'no chat template.*ChatML' &&
        tiny -s 1 -p Hi -m "$TMP/base.gguf" --chat-template chatml && same && ! says warning
}
check 'a model with no template' no_template

closed_pipe() {
    { $RUNNER "$INFER" run -m $TINY -p Hi --ignore-eos -c 200000 2>"$TMP/err"; echo $? >"$TMP/status"; } | :
    says 'cannot write' && [ "$(cat "$TMP/status")" -eq 1 ]
}
check 'a closed pipe' closed_pipe

full_disk() {
    $RUNNER "$INFER" tokenize -m $TINY -p Hi >/dev/full 2>"$TMP/err"
    [ $? -eq 1 ] && says 'cannot write'
}
if [ -c /dev/full ]; then check 'a full disk' full_disk; else skip 'a full disk' 'no /dev/full'; fi

# ---- chat

# chats STATUS INPUT FLAG...
chats() {
    printf "$2" >"$TMP/input"
    code=$1
    shift 2
    gives "$code" chat -m $TINY -n 8 --temp 0 --ignore-eos "$@" <"$TMP/input"
}

chat_clear() {
    tiny -n 8 --temp 0 -p "$(printf 'a\nb')" && cat "$TMP/out" "$TMP/out" >"$TMP/kept" &&
        chats 0 '\357\273\277a\\\r\nb\r\n\r\n/clear\r\na\\\nb\n/exit\nunread\n' && same
}
check 'chat: piped lines, /clear and /exit' chat_clear

# Every token of the conversation was either evaluated once as a prompt, or generated. A reply's last
# token is both, since the next turn evaluates it.
chat_reuse() {
    chats 0 'one\ntwo\nthree' && awk '/^\[prompt/ { n++; sum += $2 + $6; context = $(NF - 2) }
        END { exit !(n == 3 && sum == context + n - 1) }' "$TMP/err"
}
check 'chat: a turn evaluates only its own tokens' chat_reuse

# The template's <|im_end|> takes the place of the token that stopped the reply.
chat_stop() {
    printf 'one\ntwo\nthree' >"$TMP/input"
    gives 0 chat -m $TINY -n 8 -l "$(id_of '<|endoftext|>')+99" <"$TMP/input" &&
        awk '/^\[prompt/ { n += $6; sum += $2; context = $(NF - 2) }
            END { exit !(n == 3 && sum + 1 == context) }' "$TMP/err"
}
check 'chat: the template closes a reply' chat_stop

chat_full() {
    long='0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5'
    chats 0 'one\ntwo\n' -c 100 && keep &&
        chats 1 "one\\n$long\\ntwo\\n" -c 100 && says 'not sent.*/clear' && same &&
        chats 0 "one\\n/clear\\n$long\\n" -c 100 && keep &&
        chats 0 "one\\n$long\\n/clear\\n/retry\\n" -c 100 && says 'not sent' && same
}
check 'chat: a full context loses neither the conversation nor the message' chat_full

# ---- The measuring commands

tokenizes() {
    gives 0 tokenize -m $TINY -p '!"#' && prints '^0 1 2$' &&
        gives 0 tokenize -m $TINY -p '<|im_end|>' --special && prints '^295$' &&
        gives 0 tokenize -m $TINY -p '<|im_end|>' && ! prints 295 &&
        printf '\357\273\277!\r\n' | gives 0 tokenize -m $TINY && prints '^0 201 198$' &&
        printf '!\351' | gives 0 tokenize -m $TINY && prints '^0 165$' && says 'warning.*not UTF-8'
}
check 'tokenize' tokenizes

logits() { gives "$1" logits -m $TINY --tokens "$TMP/ids" -o "$2"; }

writes_logits() {
    echo 5 6 7 >"$TMP/ids" && logits 0 "$TMP/a.f32" &&
        [ "$(size "$TMP/a.f32")" -eq $((3 * N_VOCAB * 4)) ] &&
        printf '\357\273\2775\r\n6,\t7' >"$TMP/ids" && logits 0 "$TMP/b.f32" &&
        cmp "$TMP/a.f32" "$TMP/b.f32"
}
check 'logits' writes_logits

bad_ids() {
    for ids in '1\n301' '1\n-1' '1\n2x' '1\n99999999999999999999'; do
        printf "$ids" >"$TMP/ids" && logits 1 "$TMP/c.f32" && says 'line 2' || return
    done
    : >"$TMP/ids" && logits 1 "$TMP/c.f32" && says 'no token ids' && [ ! -e "$TMP/c.f32" ]
}
check 'logits: bad ids' bad_ids

loses_nothing() {
    echo 1 2 3 4 5 6 7 8 9 >"$TMP/ids" && mkdir "$TMP/folder" && echo old >"$TMP/folder/old" &&
        logits 1 "$TMP/ids" && says overwrite &&
        ulimit -f 4 && logits 1 "$TMP/folder/old" && says 'cannot write' &&
        [ "$(cat "$TMP"/folder/*)" = old ]
}
check 'logits: a failure leaves files as they were' loses_nothing

# near FIELD VALUE FRACTION: that field of the output is within the fraction of the value.
near() {
    cat "$TMP/out"
    awk "{ ok = \$$1 > $2 * (1 - $3) && \$$1 < $2 * (1 + $3) } END { exit !ok }" "$TMP/out"
}

# The figures are llama-perplexity's (llama.cpp 3c585b3) with the same flags.
perplexity_as_llama_cpp() {
    gives 0 perplexity -m $TINY -f $TEXT -c 64 --chunks 4 &&
        near 5 647.8245 0.001 && near 7 76.42196 0.001
}
check "perplexity: llama.cpp's" perplexity_as_llama_cpp

perplexity_as_transformers() {
    for context in 64 128 256; do
        reference=$(awk "\$1 == $context { print \$2 }" tests/fixtures/heldout.tsv)
        gives 0 perplexity -m $REAL -f $TEXT -c $context && near 5 "$reference" 0.005 || return
    done
}
check "perplexity: transformers'" perplexity_as_transformers

perplexity_of_crlf() {
    awk '{ printf "%s\r\n", $0 }' $TEXT >"$TMP/crlf" &&
        gives 0 perplexity -m $TINY -c 64 -f $TEXT && keep &&
        gives 0 perplexity -m $TINY -c 64 -f "$TMP/crlf" && same
}
check 'perplexity: CRLF' perplexity_of_crlf
check 'perplexity: a short text' refuses 1 'smaller -c' perplexity -m $TINY -f $TEXT -c 9999

benches() {
    gives 0 bench -m $TINY -p 8,16 -n 4 -d 0,20 -r 2 -o json && says 'context 36' &&
        [ "$(grep -c '"avg_ts": [1-9]' "$TMP/out")" -eq 6 ] &&
        prints '"n_prompt": 0, "n_gen": 4, "n_depth": 20' && prints '^]$' &&
        gives 0 bench -m $TINY -p 0 -n 4 -o csv && [ "$(wc -l <"$TMP/out")" -eq 2 ] &&
        prints ',n_prompt,n_gen,n_depth,avg_ts,stddev_ts,gb_s,gops,memory_share,int8_share$' &&
        gives 0 bench -m $TINY -p 8 -n 0 -d 4 && prints '| *pp8 @ d4 |'
}
check 'bench' benches

benches_against_limits() {
    gives 0 bench -m $TINY -p 0 -n 4 --device cpu && says 'limits: [0-9.]* GB/s' &&
        prints '| *[0-9][0-9.]* | *[0-9]*% of [a-z8]* |$' &&
        gives 0 bench -m $TINY -p 8 -n 0 --device cpu --isa scalar --mmap -o json &&
        prints '"gb_s": [0-9].*"memory_share": [0-9].*"int8_share": null'
}
check 'bench: the share of the limit' benches_against_limits

# The shares of the ops and of the rest are the whole.
profiles() {
    gives 0 bench -m $TINY -p 0 -n 4 -r 1 --profile && prints tg4 && says '^tg4 .* GB/s' &&
        says '^delta net .* cpu ' && says '^head .* cpu ' &&
        tr ' ' '\n' <"$TMP/err" | awk '/%$/ { sum += $0; ok += $0 + 0 > 0 }
            END { exit !(ok > 5 && sum > 99 && sum < 101) }'
}
check 'bench --profile' profiles

spares_files() {
    echo 1 2 3 >"$TMP/three" && echo old >"$TMP/target" && ln -s target "$TMP/link" &&
        cp $TINY "$TMP/part.gguf" && set -- logits -m $TINY --tokens "$TMP/three" &&
        refuses 1 'do not fit' "$@" -o "$TMP/link" -c 2 && grep -x old "$TMP/target" &&
        gives 0 "$@" -o "$TMP/link" && [ -L "$TMP/link" ] &&
        [ "$(size "$TMP/target")" -eq $((12 * N_VOCAB)) ] &&
        refuses 1 'or a model' "$@" -o "$TMP/part.gguf" && cmp $TINY "$TMP/part.gguf"
}
check 'logits follows a link, and spares models' spares_files

notices_nan() {
    cp $REAL "$TMP/nan.gguf" &&
        head -c 4096 /dev/zero | tr '\0' '\377' | overwrite "$TMP/nan.gguf" 600000 &&
        refuses 1 'may be damaged' perplexity -m "$TMP/nan.gguf" -f $TEXT -c 64 &&
        gives 1 run -m "$TMP/nan.gguf" -p Hi && says 'may be damaged'
}
check 'weights that are not numbers' notices_nan

speculates() {
    set -- -m $REAL --temp 0 -n 60
    gives 0 run "$@" -p 'Tell me a story.' --spec-type none && keep && ! says accepted &&
        gives 0 run "$@" -p 'Tell me a story.' -md models/bundled-mtp.gguf --spec-draft-n-max 3 &&
        same && says 'accepted [1-9][0-9]* of [1-9]' &&
        echo 'Tell me a story.' | gives 0 chat "$@" -md $REAL --spec-draft-n-max 2 && same &&
        says 'accepted [1-9]' &&
        gives 0 run "$@" -p 'Tell me a story.' --spec-draft-n-max 0 && same && ! says accepted &&
        gives 0 info -m $TINY && prints 'drafters  *ngram, mtp' &&
        refuses 1 'no MTP head' run "$@" -p Hi --spec-type mtp
}
check 'speculation keeps the text' speculates

informs() {
    gives 0 info && prints kernels && ! prints blocks &&
        gives 0 info -m $TINY -c 99 && prints 'delta net  *2  0-2 .* KiB  cpu' && prints '99, of 2048' &&
        ! prints '  loop' && gives 0 info -m tests/fixtures/models/inkling2_loop.gguf &&
        prints 'layers  *7, of' && prints 'layers 2-5 run 3 times' &&
        gives 0 info -m tests/fixtures/models/gemma4-e2b.gguf && prints 'shared caches layers 2-6'
}
check 'info' informs

obeys_masks() {
    first=$(awk -F '[-,\t]' '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
    mask=$((1 << first % 4))$(printf "%$((first / 4))s" '' | tr ' ' 0)
    gives 0 info -m $TINY -C "0x$mask" --numa isolate --prio -1 && prints '1 logical' &&
        prints '1 socket, 1 NUMA node' && prints 'threads are not pinned' &&
        refuses 1 'names no CPU' info -C "1$(printf '%01000d' 0)"
}
check '--cpu-mask, --numa and --prio' obeys_masks

converts() {
    gives 0 convert tests/fixtures/hf/qwen35 -o "$TMP/converted.gguf" --type f16 &&
        gives 0 info -m "$TMP/converted.gguf" && prints 'architecture  qwen35'
}
check 'convert' converts
check 'convert: no such folder' refuses 1 nowhere convert "$TMP/nowhere" -o "$TMP/none.gguf"

summary
