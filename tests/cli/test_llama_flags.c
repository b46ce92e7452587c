// test_llama_flags.c: what becomes of llama.cpp's flags and variables.
#include "check.h"
#include "cli/flag_names.h"
#include "cli/tensor_rules.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

// Parses a line of words, of which those that begin with LLAMA_ are the whole environment.
static bool parse(cli_options *options, unsigned command, const char *line, infer_error *error) {
    static char words[512], *argv[64], *variables[16]; // the options point into these
    char **usual = environ;
    int argc = 0, n_variables = 0;
    snprintf(words, sizeof words, "%s", line);
    for (char *word = strtok(words, " "); word; word = strtok(NULL, " ")) {
        if (string_starts(word, "LLAMA_"))
            variables[n_variables++] = word;
        else
            argv[argc++] = word;
    }
    variables[n_variables] = NULL;
    environ = variables;
    const bool ok = flags_parse(options, command, argc, argv, error);
    environ = usual;
    return ok;
}

static const char *or_dash(const char *text) { return text ? text : "-"; }

// The fields that the cases below look for, each as NAME=VALUE between spaces.
static void describe(buffer *out, const cli_options *o) {
    buffer_format(out,
                  " m=%s hf=%s hff=%s c=%d b=%d np=%d host=%s port=%d slots=%d mmap=%d mlock=%d",
                  or_dash(o->model), or_dash(o->hf_repo), or_dash(o->hf_file), o->n_ctx, o->n_batch,
                  o->n_parallel, o->host, o->port, o->slots, o->mmap, o->mlock);
    buffer_format(out, " spec=%s draft=%d sm=%s dev=%s C=%s cache=%s rea=%s kwargs=%s p=%s runs=%d",
                  or_dash(o->speculation), o->n_draft, or_dash(o->split), or_dash(o->device),
                  or_dash(o->cpu_mask), or_dash(o->cache), or_dash(o->reasoning),
                  or_dash(o->chat_template_kwargs), or_dash(o->prompt), o->n_combinations);
    const infer_override *entries = (const infer_override *)o->overrides.data;
    for (size_t i = 0; i < o->overrides.size / sizeof *entries; i++)
        buffer_format(out, " %s=%s/%g", entries[i].key, or_dash(entries[i].string),
                      entries[i].number);
    buffer_format(out, " offline=%d prompts=", o->offline);
    for (int i = 0; i < o->bench_prompts.count; i++)
        buffer_format(out, "%d,", o->bench_prompts.values[i]);
    buffer_format(out, " warnings=%s ", or_dash(o->warnings.data));
}

static void test_followed(void) {
    static const struct {
        unsigned command;
        const char *line, *effect;
    } cases[] = {
        {FOR_SERVE, "-m d/a-00012-of-00013.gguf", " m=d/a-00001-of-00013.gguf "},
        {FOR_SERVE, "-m a-0002-of-00013.gguf", " m=a-0002-of-00013.gguf "},
        {FOR_SERVE, "-m m --spec-type draft-mtp --draft-max 4", " spec=mtp draft=4 "},
        {FOR_SERVE, "-m m --spec-type ngram-mod,draft-dflash", " spec=auto "},
        {FOR_SERVE, "-m m --spec-type ngram-mod --spec-type ngram-cache", " spec=ngram "},
        {FOR_SERVE, "-m m --spec-draft-n-max 64", " spec=- draft=0 "},
        {FOR_SERVE, "-m m -sm row -dev none --rpc h", " sm=tensor dev=cpu "},
        {FOR_SERVE, "-m m -sm tensor", " sm=- "},
        {FOR_SERVE, "-m m -lm mmap+mlock", " mmap=1 mlock=1 "},
        {FOR_SERVE, "-m m -Cr 2-5", " C=3c "},
        {FOR_SERVE, "-m m -rea false", " rea=off "},
        {FOR_SERVE, "-m m --reasoning-effort a\"b", " kwargs={\"reasoning_effort\":\"a\\\"b\"} "},
        {FOR_SERVE, "-m m --no-reasoning-preserve", "\"clear_thinking\":true"},
        {FOR_SERVE, "-m m --override-kv a=int:-3,b=bool:true --override-kv c=str:x=y:z,d=float:.5",
         " a=-/-3 b=-/1 c=x=y:z/0 d=-/0.5 "},
        {FOR_SERVE, "-fa -m m --mirostat 0 --typical 1.00 --swa-full -fa true", " warnings=- "},
        {FOR_SERVE, "-m m --log-file x", "warning: --log-file has no effect"},
        {FOR_RUN, "-m m -e -p a\\n\\x41\\\\n\\q\\", " p=a\nA\\n\\q\\ "},
        {FOR_BENCH, "-m m -fa 0,1", "warning: -fa has no effect"},
        {FOR_RUN, "-m m -e --no-escape -p a\\n", " p=a\\n "},
        {FOR_WORKER, "-c --cache -p 5 -d none", " port=5 "},
        {FOR_WORKER, "--cache here", " cache=here "},
        {FOR_BENCH, "-m m -p 1-3,8-20+4,16-100*2", " prompts=1,2,3,8,12,16,20,16,32,64, "},
        {FOR_BENCH, "-m m -t 1-4 -ngl -1,0-20+10 -mmp 0,1 -fa 1,on", " runs=32 "},
        {FOR_BENCH, "--mmap -m m -rpc h -ts 1/1,1/2 -ot exps=CPU;embd=CPU", " runs=2 "},
        {FOR_BENCH, "--mmap -m m", " mmap=1 "},

        {FOR_SERVE,
         "LLAMA_ARG_MODEL=m LLAMA_ARG_CTX_SIZE=9 LLAMA_ARG_BATCH=8 LLAMA_ARG_N_PARALLEL=2",
         " m=m hf=- hff=- c=9 b=8 np=2 "},
        {FOR_SERVE, "LLAMA_ARG_CTX_SIZE=9 LLAMA_ARG_HF_REPO=a/b LLAMA_ARG_HF_FILE=f -m m -c 7",
         " m=m hf=- hff=- c=7 "},
        {FOR_SERVE, "LLAMA_ARG_MODEL=m -hf a/b", " m=- hf=a/b "},
        {FOR_SERVE, "LLAMA_ARG_ENDPOINT_SLOTS=0 -m m", " slots=0 "},
        {FOR_SERVE, "LLAMA_ARG_NO_ENDPOINT_SLOTS=1 -m m", " slots=0 "},
        {FOR_SERVE, "LLAMA_ARG_NO_MMAP=0 LLAMA_ARG_MLOCK=on -m m", " mmap=0 mlock=1 "},
        {FOR_SERVE, "LLAMA_ARG_SPEC_TYPE=draft-mtp -m m --spec-type none", " spec=none "},
        {FOR_SERVE, "LLAMA_ARG_EMBEDDINGS=0 LLAMA_ARG_JINJA= -m m", " warnings=- "},
        {FOR_SERVE, "LLAMA_ARG_CTX_SIZE= LLAMA_ARG_MMPROJ= LLAMA_ARG_HOST= -m m",
         " host=127.0.0.1 "},
        {FOR_SERVE, "LLAMA_CHAT_TEMPLATE_KWARGS={} LLAMA_PREFIX=x -m m", " kwargs={} "},
        {FOR_SERVE, "LLAMA_OFFLINE=1 -m m", " offline=1 "},
        {FOR_BENCH, "-m m -C 0x0,0x3", " C=- "},
        {FOR_SERVE, "LLAMA_ARG_N_CTX=9 -m m", "warning: LLAMA_ARG_N_CTX is no flag's"},
        {FOR_RUN, "LLAMA_ARG_SSL_KEY_FILE=k -m m", " warnings=- "},
        {FOR_WORKER, "LLAMA_ARG_HOST=0.0.0.0 LLAMA_ARG_PORT=1", " host=127.0.0.1 port=50052 "},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        cli_options o;
        infer_error error = {0};
        buffer effects = {0};
        const bool ok = parse(&o, cases[i].command, cases[i].line, &error);
        describe(&effects, &o);
        CHECK(ok && strstr(effects.data, cases[i].effect), "%s: %s%s", cases[i].line, error.message,
              effects.data);
        buffer_free(&effects);
        flags_free(&o);
    }
}

static void test_refused(void) {
    static const struct {
        unsigned command;
        const char *line, *complaint;
    } cases[] = {
        {FOR_SERVE, "--mirostat 2", "use --min-p"},
        {FOR_SERVE, "--dry-multiplier 0.8", "use --min-p"},
        {FOR_SERVE, "--samplers temperature;top_k", "the order is always"},
        {FOR_SERVE, "--reasoning-format none", "--reasoning off"},
        {FOR_SERVE, "--lora", "merge them"},
        {FOR_SERVE, "--pooling none", "one embedding for a whole text"},
        {FOR_SERVE, "--embd-normalize -1", "length of 1"},
        {FOR_SERVE, "--embd-gemma-default", "cannot run EmbeddingGemma"},
        {FOR_SERVE, "--mmproj p.gguf", "only text"},
        {FOR_SERVE, "--ssl-key-file k", "reverse proxy"},
        {FOR_SERVE, "--api-prefix /x", "reverse proxy"},
        {FOR_SERVE, "--cors-methods GET", "--cors-origins"},
        {FOR_SERVE, "--cors-origins localhost", "http://localhost:3000"},
        {FOR_SERVE, "-m m --host /run/a.sock", "Unix socket"},
        {FOR_SERVE, "--spec-type draft-eagle3", "use mtp"},
        {FOR_SERVE, "-m m -dev Vulkan0,Vulkan1", "start a worker"},
        {FOR_SERVE, "-m m --rope-scale 4 --rope-freq-scale 0.5", "disagree"},
        {FOR_SERVE, "--override-kv a=int:1.5", "KEY=int:N"},
        {FOR_SERVE, "--override-kv a=4", "KEY=int:N"},
        {FOR_SERVE, "--override-kv =bool:true", "KEY=int:N"},
        {FOR_SERVE, "--override-kv a=bool:maybe", "KEY=int:N"},
        {FOR_SERVE, "-m m -ot exps", "REGEX=CPU"},
        {FOR_SERVE, "-m m -ot (exps=CPU", "cannot read the pattern"},
        {FOR_SERVE, "-m m -ot blk.[0-9].*=CPU", "-ngl N"},
        {FOR_SERVE, "-m m -ot exps=RPC0[h:1]", "use -ts"},
        {FOR_SERVE, "-Cr 5-2", "range of CPUs"},
        {FOR_RUN, "-sysf no/such/file", "no/such/file"},
        {FOR_SERVE, "LLAMA_ARG_SSL_CERT_FILE=c", "LLAMA_ARG_SSL_CERT_FILE is not supported"},
        {FOR_SERVE, "LLAMA_ARG_JINJA=0", "always Jinja"},
        {FOR_SERVE, "LLAMA_ARG_CONTEXT_SHIFT=true", "never drops"},
        {FOR_SERVE, "LLAMA_ARG_THINK=none", "--reasoning off"},
        {FOR_SERVE, "LLAMA_ARG_MLOCK=maybe", "takes 1 or 0"},
        {FOR_BENCH, "-nkvo 1", "no such mode"},
        {FOR_BENCH, "-p 8-1", "ranges such as"},
        {FOR_BENCH, "-p 0-8*2", "ranges such as"},
        {FOR_BENCH, "-p 1-8+0", "ranges such as"},
        {FOR_BENCH, "-p 1-99999999999", "ranges such as"},
        {FOR_BENCH, "-t 1-2000000000", "values in all"},
        {FOR_BENCH, "-pg 8", "two counts"},
        {FOR_BENCH, "-pg 0,0", "two counts"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        cli_options o;
        infer_error error = {0};
        CHECK(!parse(&o, cases[i].command, cases[i].line, &error) &&
                  strstr(error.message, cases[i].complaint),
              "%s: %s", cases[i].line, error.message);
        flags_free(&o);
    }
}

static void test_no_far_guess(void) {
    infer_error error;
    flag_refuse_unknown("--frobnicate", FOR_SERVE, &error);
    CHECK(strcmp(error.message, "unknown flag --frobnicate") == 0, "%s", error.message);
}

static void test_tensor_rules(void) {
    static const struct {
        const char *rules;
        int n_cpu_moe; // of 48 layers
    } cases[] = {
        {"exps=CPU", 48},
        {".ffn_.*_exps.=CPU", 48},
        {".ffn_(up|down)_exps.=CPU", 32},
        {"blk\\.(?:\\d|1\\d)\\.ffn_.*_exps=CPU", 20},
        {"\\.(6|7|8|9|[0-9]{2,3})\\.ffn_(gate|up|down)_exps.=CPU", 42},
        {"blk\\.[0-9]*[02468]\\.ffn_.*=CPU", 24},
        {"blk\\.(0|1|2)\\.=CUDA0,exps=CPU", 45},
        {"blk\\.0\\.ffn_up_exps=CPU", 1},
        {"token_embd=CPU", 0},
        {"^blk\\.(1[0-9]|2[0-9]|3[0-5]|40|41|47)\\.ffn_\\w+?_exps\\.weight$=CPU", 29},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        int count = -1;
        CHECK(tensor_rules_count(cases[i].rules, 48, &count, NULL) && count == cases[i].n_cpu_moe,
              "%s: %d", cases[i].rules, count);
    }
}

static void test_preset_keys(void) {
    static const struct {
        const char *key, *name, *opposite;
        bool takes_value;
    } cases[] = {
        {"c", "--ctx-size", "", true},
        {"LLAMA_ARG_N_GPU_LAYERS", "--gpu-layers", "", true},
        {"LLAMA_ARG_UBATCH", "--ubatch-size", "", true},
        {"mmap", "--mmap", "--no-mmap", false},
        {"nkvo", "--no-kv-offload", "--kv-offload", false},
        {"webui", "--ui", "--no-ui", false},
        {"no-mmproj", "--no-mmproj", "", false},
        {"dry_base", "--dry-base", "", true},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        flag_spelling s = {0};
        CHECK(flags_lookup(cases[i].key, &s) && !strcmp(s.name, cases[i].name) &&
                  !strcmp(s.opposite, cases[i].opposite) && s.takes_value == cases[i].takes_value,
              "%s: %s, %s", cases[i].key, s.name, s.opposite);
    }
    CHECK(!flags_lookup("", &(flag_spelling){0}) && !flags_lookup("nonsense", &(flag_spelling){0}),
          "unknown keys");
}

int main(void) {
    RUN(test_followed);
    RUN(test_refused);
    RUN(test_no_far_guess);
    RUN(test_tensor_rules);
    RUN(test_preset_keys);
    return check_summary();
}
