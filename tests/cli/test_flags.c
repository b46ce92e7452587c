// test_flags.c: the command line's flag parser.
#include "check.h"
#include "cli/flag_names.h"

#include <limits.h>
#include <math.h>
#include <string.h>

static char words[512]; // the options point into this

static bool parse(cli_options *options, unsigned command, const char *line, infer_error *error) {
    static char *argv[64]; // and keep this
    int argc = 0;
    snprintf(words, sizeof words, "%s", line);
    for (char *word = strtok(words, " "); word; word = strtok(NULL, " ")) argv[argc++] = word;
    return flags_parse(options, command, argc, argv, error);
}

static void test_values(void) {
    cli_options o;
    infer_error error;
    REQUIRE(parse(&o, FOR_RUN,
                  "--model=a=b.gguf -p -n -n -1 -c 0 -t -1 --threads-batch 3 -b 2048 -ub=512 "
                  "--temp 1e-1 --top-k=7 -s 18446744073709551615 -l 5+1.5 --logit-bias 6-inf "
                  "--mmap --no-mmap -ngl all -sys= --frequency-penalty -.5",
                  &error),
            "%s", error.message);
    CHECK(strcmp(o.model, "a=b.gguf") == 0 && strcmp(o.prompt, "-n") == 0, "text");
    CHECK(strcmp(o.system_prompt, "") == 0, "an empty value");
    CHECK(o.n_predict == -1 && o.n_ctx == 0 && o.n_threads == -1 && o.n_threads_batch == 3, "ints");
    CHECK(o.n_batch == 2048 && o.n_ubatch == 512 && o.n_gpu_layers == -1, "more ints");
    CHECK(o.temperature == 0.1 && o.top_k == 7 && o.frequency_penalty == -0.5, "reals");
    CHECK(isnan(o.top_p), "a sampling flag that was not given");
    CHECK(o.has_seed && o.seed == UINT64_MAX, "seed");
    CHECK(!o.mmap, "the last flag wins");
    const infer_logit_bias *biases = (const infer_logit_bias *)o.biases.data;
    CHECK(o.biases.size == 2 * sizeof *biases && biases[0].token == 5 && biases[0].bias == 1.5F &&
              biases[1].token == 6 && biases[1].bias == -INFINITY,
          "biases");
    flags_free(&o);

    REQUIRE(parse(&o, FOR_BENCH, "-m m -p 1,20 -p 0 -o csv", &error), "%s", error.message);
    const int *sizes = o.bench_prompts.values;
    CHECK(o.bench_prompts.count == 3 && sizes[0] == 1 && sizes[1] == 20 && sizes[2] == 0, "lists");
    CHECK(strcmp(o.format, "csv") == 0 && !o.output && !o.prompt, "-o and -p are bench's own");
    flags_free(&o);
}

static void test_flags_that_add_up(void) {
    cli_options o;
    infer_error error;
    REQUIRE(parse(&o, FOR_SERVE,
                  "-m m --rpc a --rpc b,c --api-key 1 --api-key 2 --cors-origins x "
                  "--cors-origins y --api-key-file f --api-key-file g "
                  "--chat-template-kwargs {\"a\":1} --chat-template-kwargs {} "
                  "--chat-template-kwargs {\"b\":[2]}",
                  &error),
            "%s", error.message);
    CHECK(strcmp(o.workers, "a,b,c") == 0, "%s", o.workers);
    CHECK(strcmp(o.api_key, "1,2") == 0, "%s", o.api_key);
    CHECK(strcmp(o.origins, "x,y") == 0, "%s", o.origins);
    CHECK(o.api_key_files.count == 2 && strcmp(o.api_key_files.values[0], "f") == 0, "key files");
    CHECK(strcmp(o.chat_template_kwargs, "{\"a\":1,\"b\":[2]}") == 0, "%s", o.chat_template_kwargs);
    flags_free(&o);
}

static void test_combinations(void) {
    static const struct {
        const char *model, *varying;
        int n_threads;
        bool is_on_cpu;
    } cases[] = {
        {"a", "-m a -ngl 0", 3, true},
        {"a", "-m a -ngl auto", 3, false},
        {"b", "-m b -ngl 0", 3, true},
        {"b", "-m b -ngl auto", 3, false},
    };
    cli_options first, o;
    infer_error error;
    REQUIRE(parse(&first, FOR_BENCH, "-ngl 0,auto -m a -t 3 --model b --rpc h -ts 1,2", &error),
            "%s", error.message);
    CHECK(first.n_combinations == (int)LENGTH_OF(cases), "%d", first.n_combinations);
    for (int i = 0; i < (int)LENGTH_OF(cases); i++) {
        REQUIRE(flags_combination(&o, &first, i, &error), "%s", error.message);
        CHECK(!strcmp(o.model, cases[i].model) && !strcmp(o.varying.data, cases[i].varying) &&
                  o.n_threads == cases[i].n_threads && (o.device != NULL) == cases[i].is_on_cpu &&
                  o.shares.count == 2,
              "%s", cases[i].varying);
        flags_free(&o);
    }
    flags_free(&first);
}

static void test_gpu_flags(void) {
    static const struct {
        const char *line, *device;
        int n_gpu_layers, n_cpu_moe;
    } cases[] = {
        {"", NULL, 0, 0},
        {"-ngl auto", NULL, 0, 0},
        {"-ngl -1 -ncmoe 3", NULL, -1, 3},
        {"-dev vulkan1 -ngl 99 --cpu-moe", "vulkan1", 99, INT_MAX},
        {"--device vulkan -ngl 0", "cpu", 0, 0},
        {"--device none", "cpu", 0, 0},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        cli_options o;
        infer_error error;
        REQUIRE(parse(&o, FOR_INFO, cases[i].line, &error), "%s", error.message);
        CHECK(o.device && cases[i].device ? !strcmp(o.device, cases[i].device)
                                          : o.device == cases[i].device,
              "%s", cases[i].line);
        CHECK(o.n_gpu_layers == cases[i].n_gpu_layers && o.n_cpu_moe == cases[i].n_cpu_moe, "%s",
              cases[i].line);
    }
}

static void test_lines(void) {
    static const struct {
        unsigned command;
        const char *line;
        const char *complaint; // NULL: accepted
    } cases[] = {
        {FOR_RUN, "-m m -fa on -fa 1 --jinja --fit on --device cpu -sm layer", NULL},
        {FOR_BENCH, "-m m --spec-type none -ctk f16 -ctv f16 -ngl 0 -np 1", NULL},
        {FOR_CHAT, "-hf a/b --seed -1 --repeat-last-n -1", NULL},
        {FOR_CONVERT, "--type q8_0 folder -o out", NULL},
        {FOR_CONVERT, "folder --outtype f16 --outfile out", NULL},
        {FOR_RUN, "-m m -fa auto -st --no-display-prompt --no-escape --isa avx512-vnni", NULL},
        {FOR_CHAT, "-m m -cnv", NULL},
        {FOR_INFO, "", NULL},
        {FOR_INFO, "--link usb4", "--link needs a model"},
        {FOR_LOGITS, "--help", NULL},
        {FOR_RUN, "-m m -mg 1", "-mg 1 is not supported"},
        {FOR_RUN, "-m m -ctk q5_1", "takes i16|f16|q8_0|q4_0"},
        {FOR_WORKER, "--numa=isolate -C 0xF0 --cpu-mask 1ffffffffffffffff --prio -1", NULL},
        {FOR_RUN, "-m m --numa mirror", "takes distribute|isolate|numactl"},
        {FOR_RUN, "-m m -C 0-3", "hexadecimal mask"},
        {FOR_RUN, "-m m -C 0x00", "at least one CPU"},
        {FOR_RUN, "-m m --prio 4", "from -1 to 3"},
        {FOR_WORKER, "-dev Vulkan1 -ngl 9 -ncmoe 2 --gpu-memory 8G", NULL},
        {FOR_RUN, "-m m --device CUDA0", "takes cpu, vulkan or vulkanN"},
        {FOR_RUN, "-m m --n-cpu-moe -1", "from 0"},
        {FOR_RUN, "-m m --gpu-memory 8", "such as 500M"},
        {FOR_RUN, "-m m --check", "not a flag of this command"},
        {FOR_RUN, "-m m -ts 1,1", "workers of --rpc"},
        {FOR_RUN, "-m m --rpc h -ts 1,-1", "-ts takes"},
        {FOR_RUN, "-m m --rpc h -ts 1,", "-ts takes"},
        {FOR_RUN, "-m m --rpc h --rpc-timeout 0", "from 0.1"},
        {FOR_WORKER, "--cache-size 100", "such as 500M"},
        {FOR_WORKER, "--memory 4Gx", "such as 500M"},
        {FOR_WORKER, "--port 65536", "to 65535"},
        {FOR_WORKER, "--mmap", "own copy"},
        {FOR_RUN, "-m m -md d --spec-type dflash --spec-draft-n-max 15 --spec-draft-vocab -1",
         NULL},
        {FOR_RUN, "-m m --spec-type eagle3", "takes auto|none|mtp"},
        {FOR_RUN, "-m m --spec-draft-n-max -1", "from 0 to"},
        {FOR_BENCH, "-m m --spec-type mtp", "generates no text"},
        {FOR_RUN, "-m m --chat-template llama3", "takes chatml"},
        {FOR_RUN, "-m m --chat-template chatml --chat-template-file t", "not both"},
        {FOR_RUN, "-m m --tmep 1", "the nearest is --temp"},
        {FOR_RUN, "-m m --topk 1", "the nearest is --top-k"},
        {FOR_RUN, "-m m --top_k x", "--top-k takes"},
        {FOR_RUN, "-m m --ctx 1", "the nearest is --ctx-size"},
        {FOR_RUN, "-model m", "the nearest is --model"},
        {FOR_TOKENIZE, "-m m --temp 1", "not a flag of this command"},
        {FOR_RUN, "-m", "-m needs a value"},
        {FOR_RUN, "-m m --raw=1", "takes no value"},
        {FOR_RUN, "-m m hello", "unexpected argument 'hello'; the text goes after -p"},
        {FOR_RUN, "m.gguf", "a model goes after -m"},
        {FOR_CONVERT, "folder m.gguf", "the output goes after -o"},
        {FOR_RUN, "-m m -no-cnv -sys x", "no template"},
        {FOR_RUN, "-m m -n 12x", "whole number"},
        {FOR_RUN, "-m m -n 1.5", "whole number"},
        {FOR_RUN, "-m m -n 0x10", "whole number"},
        {FOR_RUN, "-m m -n=", "whole number"},
        {FOR_RUN, "-m m -n 4294967297", "whole number"},
        {FOR_RUN, "-m m -b 0", "from 1 to"},
        {FOR_RUN, "-m m --temp nan", "takes a number"},
        {FOR_RUN, "-m m --temp 0,7", "takes a number"},
        {FOR_RUN, "-m m --top-p 95", "from 0 to 1,"},
        {FOR_RUN, "-m m -s -2", "takes -1 or"},
        {FOR_RUN, "-m m -s 18446744073709551616", "takes -1 or"},
        {FOR_RUN, "-m m -l 5", "signed bias"},
        {FOR_RUN, "-m m -l 5+", "signed bias"},
        {FOR_RUN, "-m m -l 5+inf", "signed bias"},
        {FOR_RUN, "-m m -l 5-nan", "signed bias"},
        {FOR_BENCH, "-m m -p 1,", "commas"},
        {FOR_BENCH, "-m m -p 1-", "commas"},
        {FOR_BENCH, "-m m -p 0 -n 0,0", "no test"},
        {FOR_BENCH, "-m m -d 1-256 -d 0", "at most 256"},
        {FOR_BENCH, "-m m --isa scalar,avx2", NULL},
        {FOR_BENCH, "-m m -t 1,x", "-t takes a whole number"},
        {FOR_BENCH, "-m m -ctk f16 -ctk q5_1", "takes i16|f16|q8_0|q4_0"},
        {FOR_RUN, "-m m -t 1,2", "whole number"},
        {FOR_RUN, "-m m --spec-type mtp --spec-type draft", "not both mtp and draft"},
        {FOR_RUN, "-m m --chat-template-kwargs {} --chat-template-kwargs 1", "takes an object"},
        {FOR_RUN, "-p x", "name a model"},
        {FOR_RUN, "-m m -hf a/b", "not both"},
        {FOR_RUN, "-m m -p x -f y", "not both"},
        {FOR_RUN, "-m m --raw -sys x", "no template"},
        {FOR_LOGITS, "-m m --tokens t", "-o FILE"},
        {FOR_CONVERT, "-o out", "folder"},
        {FOR_PERPLEXITY, "-m m -f t -c 2", "at least 3"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        cli_options options;
        infer_error error = {0};
        bool ok = parse(&options, cases[i].command, cases[i].line, &error);
        CHECK(cases[i].complaint ? !ok && strstr(error.message, cases[i].complaint) : ok, "%s: %s",
              cases[i].line, error.message);
        flags_free(&options);
    }
}

// The first row would hide the second.
static void test_no_command_has_a_name_twice(void) {
    for (const flag *a = flag_table; a < flag_table + flag_count; a++) {
        char *names = strdup(a->names);
        for (char *name = strtok(names, ", "); name; name = strtok(NULL, ", "))
            CHECK(flag_find(name, a->commands) == a, "%s", name);
        free(names);
    }
}

int main(void) {
    RUN(test_values);
    RUN(test_flags_that_add_up);
    RUN(test_combinations);
    RUN(test_gpu_flags);
    RUN(test_lines);
    RUN(test_no_command_has_a_name_twice);
    return check_summary();
}
