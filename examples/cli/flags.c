// flags.c: reads a command's variables and arguments, and checks that they make sense together.
#include "cli/flag_names.h"
#include "cli/flag_values.h"
#include "cli/sweep.h"
#include "cli/tensor_rules.h"
#include "platform/platform.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// ---- Variables

// As in llama.cpp, bench and worker read none, so a server's address never becomes a worker's.
enum { READ_VARIABLES = FOR_RUN | FOR_CHAT | FOR_SERVE | FOR_PERPLEXITY | FOR_INFO };

static bool apply_variable(cli_options *o, const char *name, const char *text, infer_error *error) {
    flag_spelling spelling;
    const flag *f = flag_spell(name, o->command, &spelling);
    if (!f && !flag_spell(name, ~0U, &spelling))
        buffer_format(&o->warnings, "warning: %s is no flag's variable, and has no effect\n", name);
    // api_keys.c reads these two, so that its messages can name them.
    if (!f || flag_is(f, "--api-key-file") || strcmp(name, "LLAMA_API_KEY") == 0) return true;
    // An empty variable asks for nothing. An empty key is a mistake that must stop the server.
    if (!*text && !flag_is(f, "--api-key")) return true;
    if (f->value) return flag_apply(f, name, text, o, error);
    bool is_on;
    if (!flag_read_truth(name, text, &is_on, error)) return false;
    if (!is_on && string_starts(spelling.name, "--no-")) return true;
    if (!is_on) f = flag_find(spelling.opposite, o->command);
    return !f || flag_apply(f, name, "", o, error);
}

static bool apply_variables(cli_options *o, infer_error *error) {
    for (char **entry = environ; *entry && o->command & READ_VARIABLES; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals) continue;
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
        if (flag_variable_stem(name) && !apply_variable(o, name, equals + 1, error)) return false;
    }
    return true;
}

// Of two flags that exclude each other, an argument replaces a variable.
static void prefer_arguments(cli_options *o, const cli_options *variables) {
    const cli_options *v = variables;
    const bool has_model = o->model != v->model, has_repo = o->hf_repo != v->hf_repo;
    if (has_model && !has_repo) o->hf_repo = NULL;
    if (has_repo && !has_model) o->model = NULL;
    if ((has_model || has_repo) && o->hf_file == v->hf_file && (has_model || v->hf_repo))
        o->hf_file = NULL;
    const bool has_text = o->chat_template != v->chat_template;
    const bool has_file = o->chat_template_file != v->chat_template_file;
    if (has_text && !has_file) o->chat_template_file = NULL;
    if (has_file && !has_text) o->chat_template = NULL;
}

// ---- Arguments

static bool refuse_argument(const char *typed, unsigned command, infer_error *error) {
    const char *hint = "";
    if (command & (FOR_RUN | FOR_TOKENIZE | FOR_EMBED))
        hint = "; the text goes after -p, in quotes";
    if (string_ends(typed, ".gguf"))
        hint = command == FOR_CONVERT ? "; the output goes after -o" : "; a model goes after -m";
    return BAD_REQUEST(error, "unexpected argument '%s'%s", typed, hint);
}

static bool looks_like_flag(const char *argument) {
    return argument[0] == '-' && !isdigit((unsigned char)argument[1]);
}

// Applies the flag at argv[*at], and moves *at to its value if that comes next.
static bool apply_argument(cli_options *o, sweep *swept, int *at, infer_error *error) {
    const char *argument = o->argv[*at], *value = strchr(argument, '=');
    const char *next = *at + 1 < o->argc ? o->argv[*at + 1] : NULL;
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
    for (char *c = name; *c; c++)
        if (*c == '_') *c = '-'; // llama.cpp takes both spellings
    const flag *f = flag_find(name, o->command);
    if (!f) return flag_refuse_unknown(name, o->command, error);
    if (f->kind == FLAG_REFUSED) return flag_apply(f, name, "", o, error);
    if (value && !f->value) return BAD_REQUEST(error, "%s takes no value", name);
    if (value) {
        value++; // past the '='
    } else if (!f->value) {
        value = "";
    } else if (*f->value == '[' && (!next || looks_like_flag(next))) {
        if (f->kind != FLAG_ON) return true;
        value = "1";
    } else if (next) {
        value = next;
        ++*at;
    } else {
        return BAD_REQUEST(error, "%s needs a value: %s", name, f->value);
    }
    if (o->command == FOR_BENCH && sweep_takes(f)) return sweep_add(swept, f, value, error);
    return flag_apply(f, name, value, o, error);
}

// ---- The whole line

static bool only_zeros(const int_list *list) {
    for (int i = 0; i < list->count; i++)
        if (list->values[i]) return false;
    return list->count > 0;
}

static bool check_combination(const cli_options *o, unsigned command, infer_error *error) {
    const char *jinja = o->chat_template;
    bool has_template = jinja || o->chat_template_file;
    const double scales = o->rope.scale * o->rope.frequency_scale;
    const struct {
        unsigned commands;
        bool broken;
        const char *message;
    } rules[] = {
        {~(FOR_INFO | FOR_CONVERT | FOR_WORKER | FOR_TEMPLATE),
         !o->model && !o->hf_repo && !o->tune && !o->models_dir && !o->models_preset,
         "name a model with -m FILE or -hf OWNER/REPO"},
        {~0U, o->model && o->hf_repo, "give -m or -hf, not both"},
        {FOR_SERVE, (o->model || o->hf_repo) && (o->models_dir || o->models_preset),
         "give one model with -m or -hf, or several with --models-dir or --models-preset"},
        {~0U, o->hf_file && !o->hf_repo, "-hff names a file of the repository that -hf names"},
        {~0U, (o->prompt && o->file) || (o->texts.count && o->text_files.count),
         "give -p or -f, not both"},
        {FOR_EMBED, o->text_files.count > 1, "-f takes one file; pipe several to stdin"},
        {~0U, o->raw && (o->system_prompt || has_template || o->chat_template_kwargs),
         "--raw uses no template, so it takes neither -sys nor the --chat-template flags"},
        {~0U, jinja && o->chat_template_file, "give --chat-template or its file, not both"},
        {~0U, jinja && !strchr(jinja, '{') && strcmp(jinja, "chatml") != 0,
         "--chat-template takes chatml or Jinja text; a path goes after --chat-template-file"},
        {FOR_TEMPLATE, !o->model && !o->hf_repo && (o->ids || !has_template),
         "name a model with -m FILE; without --ids, --chat-template-file FILE will do"},
        {~0U, o->workers && !*o->workers, "--rpc names no worker"},
        {~0U, o->shares.count > 1 && !o->workers,
         "-ts divides the layers with the workers of --rpc; for a second GPU, start a worker on "
         "it"},
        {~0U, o->draft_model && o->draft_repo, "give -md or -hfd, not both"},
        {~0U, scales > 0 && fabs(scales - 1) > 1e-3, "--rope-scale and --rope-freq-scale disagree"},
        {FOR_SERVE, string_ends(o->host, ".sock"),
         "--host takes no Unix socket; listen on 127.0.0.1, with --api-key"},
        {FOR_INFO, o->isa && !o->model && !o->hf_repo, "--isa needs a model to plan for"},
        {FOR_INFO, o->numa && !o->model && !o->hf_repo, "--numa needs a model to plan for"},
        {FOR_INFO, o->link && !o->model && !o->hf_repo, "--link needs a model to plan for"},
        {FOR_INFO, o->workers && !o->model && !o->hf_repo, "--rpc needs a model to divide"},
        {FOR_WORKER, o->mmap && !o->model && !o->hf_repo,
         "--mmap needs the worker's own copy: -m FILE"},
        {FOR_SERVE, o->n_predict == 0, "-n 0 leaves no room for a reply"},
        {FOR_SERVE, o->cache_dir && !o->cache_mebibytes, "--cache-dir needs some --cache-ram"},
        {FOR_BENCH,
         only_zeros(&o->bench_prompts) && only_zeros(&o->bench_gens) && !o->bench_pairs.count,
         "-p 0 and -n 0 leave no test to run"},
        {FOR_EMBED, o->query && o->n_dimensions,
         "give --query to a reranker or --dimensions to an embedding model, not both"},
        {FOR_LOGITS, !o->tokens, "name the token ids with --tokens FILE"},
        {FOR_CONVERT, !o->folder, "name the folder or the GGUF file to convert"},
        {FOR_LOGITS | FOR_CONVERT, !o->output, "name the output with -o FILE"},
        {FOR_PERPLEXITY, !o->file, "name the text with -f FILE"},
        {FOR_PERPLEXITY, o->n_ctx && o->n_ctx < 3, "-c must be at least 3 to score a token"},
        {FOR_PERPLEXITY, o->n_chunks == 0, "--chunks 0 would score nothing"},
    };
    for (size_t i = 0; i < LENGTH_OF(rules); i++)
        if (rules[i].commands & command && rules[i].broken)
            return BAD_REQUEST(error, "%s", rules[i].message);
    return true;
}

// In llama.cpp, -ngl 0 means the CPU.
static bool normalize_device(cli_options *o, infer_error *error) {
    if (o->device && strcmp(o->device, "auto") == 0) o->device = NULL;
    if (o->n_gpu_layers == 0) o->device = "cpu";
    if (o->n_gpu_layers == -2) o->n_gpu_layers = 0;
    if (o->cpu_moe) o->n_cpu_moe = INT_MAX;
    if (!o->device || strcasecmp(o->device, "cpu") == 0) return true;
    if (strncasecmp(o->device, "vulkan", 6) != 0)
        return BAD_REQUEST(error,
                           "--device takes cpu, vulkan or vulkanN, not '%s'; see --list-devices",
                           o->device);
    return !platform_contains(o->device + 1, "vulkan") ||
           BAD_REQUEST(error,
                       "--device takes one GPU; for a second, start a worker on it and use --rpc");
}

static void normalize_loading(cli_options *o) {
    if (!o->workers && !o->link) o->split = NULL; // one machine has nothing to divide
    if (o->shares.count == 1 && o->shares.values[0] == 0)
        o->shares.count = 0; // llama.cpp's default
    if (o->rope.extrapolation && strcmp(o->rope.extrapolation, "-1") == 0)
        o->rope.extrapolation = NULL;
    if (!o->load_mode) return;
    o->mmap |= strstr(o->load_mode, "mmap") != NULL;
    o->mlock |= strstr(o->load_mode, "mlock") != NULL;
}

// Replaces \n, \r, \t, \xHH and an escaped quote or backslash. Any other backslash stays.
static bool unescape(cli_options *o, const char **field, infer_error *error) {
    static const char letters[] = "nrt'\"\\", meanings[] = "\n\r\t'\"\\";
    if (!*field) return true;
    char *text = strdup(*field), *out = text;
    for (const char *in = *field; text && *in; in++) {
        const char *letter = in[0] == '\\' && in[1] ? strchr(letters, in[1]) : NULL;
        if (letter) {
            *out++ = meanings[letter - letters];
            in++;
        } else if (string_starts(in, "\\x") && strspn(in + 2, "0123456789abcdefABCDEF") >= 2) {
            *out++ = (char)strtol((char[]){in[2], in[3], 0}, NULL, 16);
            in += 3;
        } else {
            *out++ = *in;
        }
    }
    if (text) *out = '\0';
    return flag_own(o, field, text, error);
}

// Turns speculation off for a draft length of 0, and for commands that generate no text. A length
// over the library's limit is no limit at all, so the length adapts.
static void normalize_speculation(cli_options *o) {
    if (o->n_draft == 0 || !flag_find("-md", o->command)) o->speculation = "none";
    if (o->n_draft < 0 || o->n_draft > INFER_MAX_DRAFT) o->n_draft = 0;
}

static bool apply_combination(cli_options *o, sweep *swept, int index, infer_error *error) {
    o->n_combinations = sweep_choose(swept, index, error);
    if (!o->n_combinations) return false;
    for (int i = swept->count - 1; i >= 0; i--) {
        const sweep_value *v = &swept->values[i];
        const char *text;
        char name[16];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(v->flag->names, " "), v->flag->names);
        char *copy = v->text ? strndup(v->text, v->size) : string_format("%d", v->number);
        if (!flag_own(o, &text, copy, error) || !flag_apply(v->flag, name, text, o, error))
            return false;
        if (v->varies)
            buffer_format(&o->varying, "%s%s %s", o->varying.size ? " " : "", name, text);
    }
    return !o->varying.failed || FAILURE_MEMORY(error);
}

static bool parse_line(cli_options *options, unsigned command, int argc, char *const *argv,
                       int combination, infer_error *error) {
    sweep swept = {0};
    *options = flag_defaults;
    options->command = command;
    options->argc = argc;
    options->argv = argv;
    if (!apply_variables(options, error)) return false;
    const cli_options variables = *options;
    for (int i = 0; i < argc; i++) {
        if (argv[i][0] == '-') {
            if (!apply_argument(options, &swept, &i, error)) return false;
        } else if (command == FOR_CONVERT && !options->folder) {
            options->folder = argv[i];
        } else {
            return refuse_argument(argv[i], command, error);
        }
        if (options->help || options->version || options->list_devices) return true;
    }
    prefer_arguments(options, &variables);
    if (!apply_combination(options, &swept, combination, error)) return false;
    if (options->port < 0) options->port = command == FOR_SERVE ? 8080 : 50052;
    normalize_speculation(options);
    normalize_loading(options);
    if (options->escape && !(unescape(options, &options->prompt, error) &&
                             unescape(options, &options->system_prompt, error)))
        return false;
    return normalize_device(options, error) && tensor_rules_check(options->tensor_rules, error) &&
           check_combination(options, command, error);
}

bool flags_combination(cli_options *options, const cli_options *first, int index,
                       infer_error *error) {
    return parse_line(options, first->command, first->argc, first->argv, index, error);
}

bool flags_parse(cli_options *options, unsigned command, int argc, char *const *argv,
                 infer_error *error) {
    bool ok = parse_line(options, command, argc, argv, 0, error);
    for (int i = 1; ok && i < options->n_combinations; i++) {
        cli_options other;
        ok = flags_combination(&other, options, i, error);
        flags_free(&other);
    }
    return ok;
}

void flags_free(cli_options *options) {
    for (size_t i = 0; i < options->made.size / sizeof(char *); i++)
        free(((char **)options->made.data)[i]);
    buffer_free(&options->made);
    buffer_free(&options->varying);
    buffer_free(&options->biases);
    buffer_free(&options->overrides);
    buffer_free(&options->warnings);
}
