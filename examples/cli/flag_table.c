// flag_table.c: every flag, and the defaults. Flags that llama.cpp also has keep its spellings.
#include "cli/flag_table.h"

#include <limits.h>
#include <math.h>

enum {
    REPLIES = FOR_RUN | FOR_CHAT,
    ENGINE = REPLIES | FOR_BENCH | FOR_LOGITS | FOR_PERPLEXITY | FOR_INFO,
    MODEL = ENGINE | FOR_TOKENIZE,
    ALL = MODEL | FOR_CONVERT,
    MAX_TOKENS = 1 << 28,
    MAX_THREADS = 1024,
};

const cli_options flag_defaults = {
    .n_predict = -1,
    .temperature = NAN,
    .top_k = NAN,
    .top_p = NAN,
    .min_p = NAN,
    .repeat_penalty = NAN,
    .repeat_last_n = NAN,
    .n_chunks = -1,
    .repetitions = 5,
    .format = "md",
};

#define AT(field) RANGE(field, 0, 0)
#define RANGE(field, min, max) offsetof(cli_options, field), min, max
#define NO_FIELD 0, 0, 0
#define HEADING(title) "", NULL, 0, FLAG_HEADING, title, NO_FIELD

static const char cpu_only[] = "this build runs on the CPU";
static const char one_machine[] = "this build runs on one machine";
static const char no_drafts[] = "speculative decoding is not built";
static const char no_server[] = "the HTTP server is not built";
static const char f16_cache[] = "the KV cache is always f16";

const flag flag_table[] = {
    {HEADING("Input and output")},
    {"-p --prompt", "TEXT", FOR_RUN | FOR_TOKENIZE, FLAG_TEXT,
     "the text; with no -p or -f, stdin is read", AT(prompt)},
    {"-f --file", "FILE", FOR_RUN | FOR_TOKENIZE | FOR_PERPLEXITY, FLAG_TEXT,
     "a file that holds the text; - is stdin", AT(file)},
    {"-sys --system-prompt", "TEXT", REPLIES, FLAG_TEXT, "the system message", AT(system_prompt)},
    {"--chat-template", "chatml", REPLIES, FLAG_CHOICE, "use plain ChatML, whatever the model's is",
     AT(chat_template)},
    {"--raw -no-cnv --no-conversation", NULL, FOR_RUN, FLAG_ON,
     "no template; control tokens in the text count", AT(raw)},
    {"-n --predict --n-predict", "N", REPLIES, FLAG_INT, "most tokens in a reply (-1: no limit)",
     RANGE(n_predict, -2, INT_MAX)},
    {"--ignore-eos", NULL, REPLIES, FLAG_ON, "ban the tokens that end a reply", AT(ignore_eos)},
    {"--bos", NULL, FOR_TOKENIZE, FLAG_ON, "begin with BOS, if the model expects it", AT(bos)},
    {"--special", NULL, FOR_TOKENIZE, FLAG_ON, "recognise control tokens", AT(special)},
    {"--tokens", "FILE", FOR_LOGITS, FLAG_TEXT, "decimal token ids; - is stdin", AT(tokens)},
    {"-o --output --outfile", "FILE", FOR_LOGITS | FOR_CONVERT, FLAG_TEXT, "the file to write",
     AT(output)},
    {"--type --outtype", "bf16|f16|q8_0", FOR_CONVERT, FLAG_CHOICE, "the weights' format (bf16)",
     AT(type)},
    {"--chunks", "N", FOR_PERPLEXITY, FLAG_INT, "most chunks to score (-1: all)",
     RANGE(n_chunks, -1, INT_MAX)},

    {HEADING("Tests")},
    {"-p --n-prompt", "N,...", FOR_BENCH, FLAG_LIST, "tokens to prefill; 0 skips the test (512)",
     RANGE(bench_prompts, 0, MAX_TOKENS)},
    {"-n --n-gen", "N,...", FOR_BENCH, FLAG_LIST, "tokens to decode; 0 skips the test (128)",
     RANGE(bench_gens, 0, MAX_TOKENS)},
    {"-d --n-depth", "N,...", FOR_BENCH, FLAG_LIST, "tokens already in the context (0)",
     RANGE(bench_depths, 0, MAX_TOKENS)},
    {"-r --repetitions", "N", FOR_BENCH, FLAG_INT, "runs of each test (5)",
     RANGE(repetitions, 1, 1000000)},
    {"-o --output", "md|json|csv", FOR_BENCH, FLAG_CHOICE, "the table's format (md)", AT(format)},
    {"--no-warmup", NULL, FOR_BENCH, FLAG_ON, "skip the untimed first run", AT(no_warmup)},

    {HEADING("Sampling (a model's general.sampling keys replace these defaults)")},
    {"--temp --temperature", "X", REPLIES, FLAG_REAL, "0 always takes the likeliest token (0.8)",
     RANGE(temperature, 0, 1000)},
    {"--top-k", "N", REPLIES, FLAG_COUNT, "keep the N likeliest tokens; 0: all (40)",
     RANGE(top_k, -1, INT_MAX)},
    {"--top-p", "X", REPLIES, FLAG_REAL, "keep this much of the probability; 1: all (0.95)",
     RANGE(top_p, 0, 1)},
    {"--min-p", "X", REPLIES, FLAG_REAL, "drop tokens under X times the likeliest (0.05)",
     RANGE(min_p, 0, 1)},
    {"--repeat-penalty", "X", REPLIES, FLAG_REAL, "divides the logits of recent tokens (1)",
     RANGE(repeat_penalty, 0.001, 1000)},
    {"--presence-penalty", "X", REPLIES, FLAG_REAL, "taken from the logits of recent tokens (0)",
     RANGE(presence_penalty, -1000, 1000)},
    {"--frequency-penalty", "X", REPLIES, FLAG_REAL, "the same, for each time they came (0)",
     RANGE(frequency_penalty, -1000, 1000)},
    {"--repeat-last-n", "N", REPLIES, FLAG_COUNT, "how many tokens are recent; -1: all (64)",
     RANGE(repeat_last_n, -1, INT_MAX)},
    {"-l --logit-bias", "ID+X", REPLIES, FLAG_BIAS, "or ID-X; ID-inf bans; may be repeated",
     NO_FIELD},
    {"-s --seed", "N", REPLIES, FLAG_SEED, "equal seeds give equal text (-1: random)", NO_FIELD},

    {HEADING("Model")},
    {"-m --model", "FILE", MODEL, FLAG_TEXT, "a GGUF file, or the first part of one", AT(model)},
    {"-hf -hfr --hf-repo", "REPO", MODEL, FLAG_TEXT, "OWNER/REPO[:QUANT] on Hugging Face",
     AT(hf_repo)},
    {"-c --ctx-size", "N", REPLIES | FOR_INFO, FLAG_INT, "tokens of context (0: the most that fit)",
     RANGE(n_ctx, 0, MAX_TOKENS)},
    {"-c --ctx-size", "N", FOR_BENCH | FOR_LOGITS, FLAG_INT,
     "tokens of context (0: what is needed)", RANGE(n_ctx, 0, MAX_TOKENS)},
    {"-c --ctx-size", "N", FOR_PERPLEXITY, FLAG_INT, "tokens in a chunk (512)",
     RANGE(n_ctx, 0, MAX_TOKENS)},
    {"-t --threads", "N", ENGINE, FLAG_INT, "threads (-1: one for each physical core)",
     RANGE(n_threads, -1, MAX_THREADS)},
    {"-tb --threads-batch", "N", ENGINE, FLAG_INT, "threads for prompts (-1: as -t)",
     RANGE(n_threads_batch, -1, MAX_THREADS)},
    {"-b --batch-size", "N", ENGINE, FLAG_INT, "tokens evaluated at once (what suits the model)",
     RANGE(n_batch, 1, MAX_TOKENS)},
    {"-ub --ubatch-size", "N", ENGINE, FLAG_INT, "the same; the smaller of the two decides",
     RANGE(n_ubatch, 1, MAX_TOKENS)},
    {"--isa", "scalar|avx2|avx512|avx512-vnni|neon|dotprod|i8mm", ENGINE, FLAG_CHOICE,
     "force a kernel tier (the fastest that runs here)", AT(isa)},
    {"--mmap", NULL, ENGINE, FLAG_ON, "run from the file: starts at once, is slower", AT(mmap)},
    {"--no-mmap", NULL, ENGINE, FLAG_OFF, "load the weights (the default)", AT(mmap)},
    {"-ngl --gpu-layers --n-gpu-layers", "N", ENGINE, FLAG_LAYERS,
     "gives a note: this build runs on the CPU", RANGE(n_gpu_layers, -2, INT_MAX)},

    {HEADING("General")},
    {"-v --verbose", NULL, ALL, FLAG_ON, "show the library's log", AT(verbose)},
    {"-h --help", NULL, ALL, FLAG_ON, "show this help", AT(help)},
    {"--version", NULL, ALL, FLAG_ON, "show the version", AT(version)},

    {"-fa --flash-attn", "on|1|auto", ENGINE, FLAG_FIXED, "flash attention is always on", NO_FIELD},
    {"--jinja", NULL, ENGINE, FLAG_FIXED, "", NO_FIELD},
    {"--no-display-prompt", NULL, REPLIES, FLAG_FIXED, "", NO_FIELD},
    {"-st --single-turn", NULL, FOR_RUN, FLAG_FIXED, "", NO_FIELD},
    {"-cnv --conversation", NULL, FOR_CHAT, FLAG_FIXED, "", NO_FIELD},
    {"--no-escape", NULL, MODEL, FLAG_FIXED, "", NO_FIELD},
    {"-fit --fit", "on", ENGINE, FLAG_FIXED, "the memory budget is always checked", NO_FIELD},
    {"-dev --device", "cpu|none", ENGINE, FLAG_FIXED, cpu_only, NO_FIELD},
    {"-sm --split-mode", "layer", ENGINE, FLAG_FIXED, "tensors are never split", NO_FIELD},
    {"--spec-type", "none", ENGINE, FLAG_FIXED, no_drafts, NO_FIELD},
    {"-ctk --cache-type-k", "f16", ENGINE, FLAG_FIXED, f16_cache, NO_FIELD},
    {"-ctv --cache-type-v", "f16", ENGINE, FLAG_FIXED, f16_cache, NO_FIELD},
    {"-np --parallel", "1", ENGINE, FLAG_FIXED, "a command runs one sequence", NO_FIELD},

    {"-ncmoe --n-cpu-moe", NULL, ENGINE, FLAG_UNBUILT, cpu_only, NO_FIELD},
    {"--rpc -ts --tensor-split --key-file", NULL, ENGINE, FLAG_UNBUILT, one_machine, NO_FIELD},
    {"-md --model-draft --spec-draft-model --spec-draft-n-max", NULL, ENGINE, FLAG_UNBUILT,
     no_drafts, NO_FIELD},
    {"--numa", NULL, ENGINE, FLAG_UNBUILT, "NUMA placement is not built; use numactl", NO_FIELD},
    {"-C --cpu-mask", NULL, ENGINE, FLAG_UNBUILT, "CPU masks are not built; use taskset", NO_FIELD},
    {"--prio", NULL, ENGINE, FLAG_UNBUILT, "priorities are not built; use nice", NO_FIELD},
    {"--chat-template-file", NULL, ENGINE, FLAG_UNBUILT, "ChatML is the only chat format built",
     NO_FIELD},
    {"--host --port --api-key -to --timeout", NULL, ENGINE, FLAG_UNBUILT, no_server, NO_FIELD},
};

const size_t flag_count = LENGTH_OF(flag_table);
