// flags.h: the command line's flags. flag_table.c drives parsing, help and suggestions.
#ifndef FLAGS_H
#define FLAGS_H

#include "common/util.h"

// A flag's row lists the commands that take it as a mask of these.
enum {
    FOR_RUN = 1 << 0,
    FOR_CHAT = 1 << 1,
    FOR_BENCH = 1 << 2,
    FOR_LOGITS = 1 << 3,
    FOR_TOKENIZE = 1 << 4,
    FOR_PERPLEXITY = 1 << 5,
    FOR_INFO = 1 << 6,
    FOR_CONVERT = 1 << 7,
    FOR_WORKER = 1 << 8,
    FOR_TEMPLATE = 1 << 9,
    FOR_SERVE = 1 << 10,
    FOR_EMBED = 1 << 11,
};

typedef struct int_list {
    int values[256];
    int count;
} int_list;

typedef struct text_list {
    const char *values[16];
    int count;
} text_list;

typedef struct share_list {
    double values[1 + INFER_MAX_WORKERS];
    int count;
} share_list;

// The numbers are 0 if their flags were not given.
typedef struct rope_flags {
    const char *scaling;
    double scale, frequency_scale, base, original_context, attention_factor, beta_fast, beta_slow;
    const char *extrapolation; // "1" asks for YaRN, and "0" for linear scaling
} rope_flags;

// Strings point into argv, the environment or `made`, and are NULL if the flag was not given.
typedef struct cli_options {
    const char *model, *hf_repo, *hf_file, *hf_token;
    const char *key_cache_type, *value_cache_type, *isa;
    const char *numa, *cpu_mask; // the mask is hexadecimal digits alone
    int n_ctx, n_threads, n_threads_batch, n_batch, n_ubatch;
    bool offline, mmap, mlock;
    const char *load_mode; // after parsing, mmap and mlock say the same
    double memory_limit;
    const char *requantize; // a format's name in lower case

    buffer overrides; // of infer_override
    rope_flags rope;

    const char *speculation, *draft_model, *draft_repo;
    int n_draft, n_draft_vocab; // after parsing, as the library takes them

    const char *device, *tensor_rules;
    int n_gpu_layers, n_cpu_moe; // after parsing, these three are as the library takes them
    bool cpu_moe, check, report, tune, list_devices;
    double gpu_memory_limit;

    const char *workers, *split, *link, *key_file, *host, *cache;
    share_list shares;
    double rpc_timeout, rpc_wait, cache_limit; // the last two are NAN if not given
    int port, priority;

    const char *alias, *api_key, *origins, *cache_dir;
    text_list api_key_files;
    int n_parallel, max_queue, cache_mebibytes, snapshot_interval;
    double timeout, keep_alive;
    bool metrics, slots;

    bool models_autoload;
    int models_max;
    const char *models_dir, *models_preset;
    double sleep_idle_seconds; // negative: never

    const char *prompt, *file, *system_prompt;
    const char *chat_template, *chat_template_file, *chat_template_kwargs, *reasoning;
    const char *reasoning_budget_message;
    int n_predict, reasoning_budget;
    bool raw, ignore_eos, escape;

    text_list texts, text_files;
    const char *pooling, *query;
    int n_dimensions;
    bool embedding, rerank;

    bool has_seed;
    uint64_t seed;
    // temperature to repeat_last_n are NAN if not given, since the model's file may have defaults.
    double temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n;
    double presence_penalty, frequency_penalty;
    buffer biases; // of infer_logit_bias

    int_list bench_prompts, bench_gens, bench_depths;
    int_list bench_pairs; // each test's prompt, and then its tokens to decode
    int repetitions;
    double delay;
    const char *format, *error_format;
    bool no_warmup, profile;
    int n_combinations; // in a bench sweep; these options are one combination
    buffer varying;     // the swept flags with their values here, such as "-t 4 -b 64"

    const char *tokens, *output, *folder, *kl_base;
    const char *type; // in lower case
    int n_chunks;
    bool bos, special, ids;

    bool verbose, help, version;
    unsigned command; // one of the FOR_ values
    int argc;
    char *const *argv;
    buffer warnings; // lines about flags that have no effect
    buffer made;     // of char *: strings that were joined or cut from arguments
} cli_options;

// Parses the LLAMA_ARG_ variables, and then the arguments that follow the command's name. A failure
// is wrong usage. Call flags_free afterwards either way.
bool flags_parse(cli_options *options, unsigned command, int argc, char *const *argv,
                 infer_error *error);
void flags_free(cli_options *options);

// Parses combination `index` of a bench sweep; flags_parse gives combination 0. Call flags_free
// afterwards either way.
bool flags_combination(cli_options *options, const cli_options *first, int index,
                       infer_error *error);

typedef struct flag_spelling {
    char name[48];     // the same for all of a flag's names, with its dashes, such as "--ctx-size"
    char opposite[48]; // what says "false" if it takes no value; empty: leaving it out does
    bool takes_value;
} flag_spelling;

// Finds the flag of serve that a key of a preset file stands for: a long or short name without its
// dashes, or a LLAMA_ARG_ variable. Returns false if there is none.
bool flags_lookup(const char *key, flag_spelling *spelling);

// Lists the command's flags on stdout.
void flags_print_help(unsigned command);

// How many characters must be added, dropped, changed or swapped to turn `typed` into `name`.
int spelling_distance(const char *typed, size_t typed_size, const char *name, size_t name_size);

// Reads true, on, enabled or 1, or the opposite of one.
bool flag_read_truth(const char *name, const char *text, bool *truth, infer_error *error);

#endif
