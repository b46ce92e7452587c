// flags.c: parses arguments, suggests flags and prints help, all from flag_table.
#include "cli/flag_table.h"
#include "cli/sweep.h"
#include "common/json.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define WRONG(error, ...) FAILURE(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// ---- Names

// Returns the word after the one at `words`, whose size goes to *size.
static const char *next_word(const char *words, size_t *size) {
    *size = strcspn(words, " |");
    const char *end = words + *size;
    return *end ? end + 1 : end;
}

static bool has_word(const char *words, const char *word) {
    for (size_t size; words && *words;) {
        const char *start = words;
        words = next_word(words, &size);
        if (size == strlen(word) && memcmp(start, word, size) == 0) return true;
    }
    return false;
}

static const flag *find_flag(const char *name, unsigned commands) {
    for (const flag *f = flag_table; f < flag_table + flag_count; f++)
        if (f->commands & commands && has_word(f->names, name)) return f;
    return NULL;
}

static int smaller(int a, int b) { return a < b ? a : b; }

int spelling_distance(const char *typed, size_t typed_size, const char *name, size_t name_size) {
    enum { LONGEST = 40 };
    if (typed_size > LONGEST || name_size > LONGEST) return LONGEST;
    int d[LONGEST + 1][LONGEST + 1]; // d[i][j]: between the first i and the first j characters
    for (size_t i = 0; i <= typed_size; i++) {
        for (size_t j = 0; j <= name_size; j++) {
            d[i][j] = (int)(i + j);
            if (!i || !j) continue;
            int added_or_dropped = smaller(d[i - 1][j], d[i][j - 1]) + 1;
            int changed = d[i - 1][j - 1] + (typed[i - 1] == name[j - 1] ? 0 : 1);
            d[i][j] = smaller(added_or_dropped, changed);
            if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1])
                d[i][j] = smaller(d[i][j], d[i - 2][j - 2] + 1);
        }
    }
    return d[typed_size][name_size];
}

static bool refuse_unknown(const char *typed, unsigned command, infer_error *error) {
    if (find_flag(typed, ~0U)) return WRONG(error, "%s is not a flag of this command", typed);
    const char *nearest = "", *stem = typed + strspn(typed, "-");
    size_t nearest_size = 0, stem_size = strlen(stem);
    int least = INT_MAX;
    for (const flag *f = flag_table; f < flag_table + flag_count; f++) {
        for (const char *names = f->names; *names && f->commands & command;) {
            const char *name = names;
            size_t size, dashes = strspn(name, "-");
            names = next_word(names, &size);
            // Dashes are not counted, and a prefix of a name counts as one typo.
            int distance = spelling_distance(stem, stem_size, name + dashes, size - dashes);
            if (stem_size > 2 && string_starts(name + dashes, stem))
                distance = smaller(distance, 1);
            if (distance >= least) continue;
            least = distance;
            nearest = name;
            nearest_size = size;
        }
    }
    return WRONG(error, "unknown flag %s; the nearest is %.*s", typed, (int)nearest_size, nearest);
}

static bool refuse_argument(const char *typed, unsigned command, infer_error *error) {
    const char *hint = "";
    if (find_flag("--prompt", command)) hint = "; the text goes after -p, in quotes";
    if (string_ends(typed, ".gguf"))
        hint = command == FOR_CONVERT ? "; the output goes after -o" : "; a model goes after -m";
    return WRONG(error, "unexpected argument '%s'%s", typed, hint);
}

// ---- Values

// Reads a decimal number in the flag's range from the start of `text`. Returns its end, or NULL.
static const char *scan_number(const flag *f, const char *text, double *number) {
    bool is_real = f->kind == FLAG_REAL || f->kind == FLAG_SHARES;
    size_t size = strspn(text, is_real ? "+-0123456789.eE" : "+-0123456789");
    char *end;
    *number = strtod(text, &end);
    return size && end == text + size && *number >= f->min && *number <= f->max ? end : NULL;
}

static bool parse_number(const flag *f, const char *name, const char *text, double *number,
                         infer_error *error) {
    const char *end = scan_number(f, text, number);
    if (end && !*end) return true;
    return WRONG(error, "%s takes a %snumber from %.10g to %.10g, not '%s'", name,
                 f->kind == FLAG_REAL ? "" : "whole ", f->min, f->max, text);
}

// As in llama-bench, giving the flag again adds to its list.
static bool parse_list(const flag *f, const char *name, const char *text, int_list *list,
                       infer_error *error) {
    for (const char *at = text;; at++) {
        double number;
        at = scan_number(f, at, &number);
        if (!at || (*at && *at != ','))
            return WRONG(error,
                         "%s takes whole numbers from %.10g to %.10g with commas between, "
                         "not '%s'",
                         name, f->min, f->max, text);
        if (list->count == (int)LENGTH_OF(list->values))
            return WRONG(error, "%s takes at most %d numbers", name, list->count);
        list->values[list->count++] = (int)number;
        if (!*at) return true;
    }
}

// Shares are separated by commas, or by slashes as in llama-bench.
static bool parse_shares(const flag *f, const char *name, const char *text, share_list *list,
                         infer_error *error) {
    list->count = 0;
    for (const char *at = text; list->count < (int)LENGTH_OF(list->values); at++) {
        at = scan_number(f, at, &list->values[list->count++]);
        if (at && !*at) return true;
        if (!at || !strchr(",/", *at)) break;
    }
    return WRONG(error, "%s takes up to %zu shares, such as 1,1 or 0.4,0.6, not '%s'", name,
                 LENGTH_OF(list->values), text);
}

// A number other than 0 needs a unit, since users would assume different ones.
static bool parse_size(const flag *f, const char *name, const char *text, double *bytes,
                       infer_error *error) {
    static const char units[] = "KMGT";
    char *end;
    *bytes = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) *bytes = ldexp(*bytes, 10 * (int)(unit - units + 1));
    bool has_unit = unit && (!end[1] || has_word("B|iB|b", end + 1));
    bool is_decimal = end > text && end == text + strspn(text, "0123456789.");
    bool is_in_range = *bytes >= f->min && *bytes <= f->max;
    bool is_bare_zero = !*end && *bytes == 0;
    if (is_decimal && is_in_range && (has_unit || is_bare_zero)) return true;
    return WRONG(error, "%s takes a size such as 500M or 96G, not '%s'", name, text);
}

static bool parse_mask(const char *name, const char *text, const char **digits,
                       infer_error *error) {
    *digits = strncasecmp(text, "0x", 2) == 0 ? text + 2 : text;
    size_t size = strlen(*digits);
    bool is_hexadecimal = strspn(*digits, "0123456789abcdefABCDEF") == size;
    bool is_zero = strspn(*digits, "0") == size;
    if (is_hexadecimal && !is_zero) return true;
    return WRONG(error, "%s takes a hexadecimal mask of at least one CPU, such as 0xff, not '%s'",
                 name, text);
}

static bool parse_seed(const char *name, const char *text, cli_options *o, infer_error *error) {
    o->has_seed = strcmp(text, "-1") != 0;
    if (!o->has_seed) return true;
    char *end;
    errno = 0;
    o->seed = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end && !errno) return true;
    return WRONG(error, "%s takes -1 or a whole number under 2^64, not '%s'", name, text);
}

static bool parse_bias(const char *name, const char *text, cli_options *o, infer_error *error) {
    char *sign, *end;
    long long token = strtoll(text, &sign, 10);
    float amount = strtof(sign, &end);
    if (!isdigit((unsigned char)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') ||
        *end || !(amount < INFINITY))
        return WRONG(error,
                     "%s takes a token id and a signed bias, such as 42+1.5 or 42-inf, "
                     "not '%s'",
                     name, text);
    infer_logit_bias bias = {(infer_token)token, amount};
    buffer_add(&o->biases, &bias, sizeof bias);
    return !o->biases.failed || FAILURE_MEMORY(error);
}

// ---- Flags that add up

// Stores an allocated string in a field, and records it for flags_free.
static bool own_string(cli_options *o, const char **field, char *string, infer_error *error) {
    if (string) buffer_add(&o->made, (const void *)&string, sizeof string);
    if (!string || o->made.failed) {
        free(string);
        return FAILURE_MEMORY(error);
    }
    *field = string;
    return true;
}

static bool add_text(const char *name, const char *text, text_list *list, infer_error *error) {
    if (list->count == (int)LENGTH_OF(list->values))
        return WRONG(error, "%s can be given at most %d times", name, list->count);
    list->values[list->count++] = text;
    return true;
}

static bool add_members(buffer *members, const char *name, const char *text, infer_error *error) {
    json *object = json_parse(text, strlen(text), error);
    if (!object) failure_prefix(error, name);
    bool ok = object && (json_is(object, JSON_OBJECT) || WRONG(error, "%s takes an object", name));
    if (ok && object->size && members->size) buffer_add_string(members, ",");
    if (ok) json_write_items(members, object);
    json_free(object);
    return ok && (!members->failed || FAILURE_MEMORY(error));
}

// Joins two JSON objects. If both have a key, the later member wins.
static bool merge_objects(cli_options *o, const char *name, const char **field, const char *text,
                          infer_error *error) {
    buffer members = {0};
    buffer_add_string(&members, "");
    bool ok = add_members(&members, name, *field, error) &&
              add_members(&members, name, text, error) &&
              own_string(o, field, string_format("{%s}", members.data), error);
    buffer_free(&members);
    return ok;
}

static bool apply_string(const flag *f, const char *name, const char *text, cli_options *o,
                         infer_error *error) {
    const char **field = (const char **)((char *)o + f->offset);
    if (f->kind == FLAG_CHOICE || f->kind == FLAG_ONCE) {
        char *lower = string_format("%s", text);
        for (char *c = lower; c && *c; c++) *c = (char)tolower((unsigned char)*c);
        const char *typed = text;
        if (!own_string(o, &text, lower, error)) return false;
        if (!has_word(f->value, text))
            return WRONG(error, "%s takes %s, not '%s'", name, f->value, typed);
    }
    if (*field && f->kind == FLAG_ONCE && strcmp(*field, text) != 0)
        return WRONG(error, "%s takes one of %s, not both %s and %s", name, f->value, *field, text);
    if (*field && f->kind == FLAG_JOINED)
        return own_string(o, field, string_format("%s,%s", *field, text), error);
    if (*field && f->kind == FLAG_OBJECT) return merge_objects(o, name, field, text, error);
    *field = text;
    return true;
}

// ---- One flag

static bool apply_flag(const flag *f, const char *name, const char *text, cli_options *o,
                       infer_error *error) {
    void *field = (char *)o + f->offset;
    double number;
    if (f->kind == FLAG_LAYERS && has_word("auto", text)) text = "-2"; // see normalize_device
    if (f->kind == FLAG_LAYERS && has_word("all", text)) text = "-1";
    switch (f->kind) {
    case FLAG_ON:
    case FLAG_OFF: *(bool *)field = f->kind == FLAG_ON; return true;
    case FLAG_CHOICE:
    case FLAG_ONCE:
    case FLAG_JOINED:
    case FLAG_OBJECT:
    case FLAG_TEXT: return apply_string(f, name, text, o, error);
    case FLAG_TEXTS: return add_text(name, text, field, error);
    case FLAG_LAYERS:
    case FLAG_INT:
        if (!parse_number(f, name, text, &number, error)) return false;
        *(int *)field = (int)number;
        return true;
    case FLAG_COUNT:
    case FLAG_REAL: return parse_number(f, name, text, field, error);
    case FLAG_LIST: return parse_list(f, name, text, field, error);
    case FLAG_SIZE: return parse_size(f, name, text, field, error);
    case FLAG_SHARES: return parse_shares(f, name, text, field, error);
    case FLAG_MASK: return parse_mask(name, text, field, error);
    case FLAG_SEED: return parse_seed(name, text, o, error);
    case FLAG_BIAS: return parse_bias(name, text, o, error);
    case FLAG_FIXED:
        return !f->value || has_word(f->value, text) ||
               WRONG(error, "%s %s is not supported: %s (it takes %s)", name, text, f->help,
                     f->value);
    default: return WRONG(error, "%s is not supported: %s", name, f->help);
    }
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
    const struct {
        unsigned commands;
        bool broken;
        const char *message;
    } rules[] = {
        {~(FOR_INFO | FOR_CONVERT | FOR_WORKER | FOR_TEMPLATE),
         !o->model && !o->hf_repo && !o->tune && !o->models_dir && !o->models_preset,
         "name a model with -m FILE or -hf OWNER/REPO"},
        {~0U, o->model && o->hf_repo, "give -m or -hf, not both"},
        {~0U, o->hf_file && !o->hf_repo, "-hff names a file of the repository that -hf names"},
        {~0U, o->prompt && o->file, "give -p or -f, not both"},
        {~0U, o->raw && (o->system_prompt || has_template || o->chat_template_kwargs),
         "--raw uses no template, so it takes neither -sys nor the --chat-template flags"},
        {~0U, jinja && o->chat_template_file, "give --chat-template or its file, not both"},
        {~0U, jinja && !strchr(jinja, '{') && strcmp(jinja, "chatml") != 0,
         "--chat-template takes chatml or Jinja text; a path goes after --chat-template-file"},
        {FOR_TEMPLATE, !o->model && !o->hf_repo && (o->ids || !has_template),
         "name a model with -m FILE; without --ids, --chat-template-file FILE will do"},
        {~0U, o->workers && !*o->workers, "--rpc names no worker"},
        {~0U, o->shares.count > 1 && !o->workers,
         "-ts divides the layers with the workers of --rpc"},
        {FOR_INFO, o->isa && !o->model && !o->hf_repo, "--isa needs a model to plan for"},
        {FOR_INFO, o->numa && !o->model && !o->hf_repo, "--numa needs a model to plan for"},
        {FOR_INFO, o->link && !o->model && !o->hf_repo, "--link needs a model to plan for"},
        {FOR_INFO, o->workers && !o->model && !o->hf_repo, "--rpc needs a model to divide"},
        {FOR_WORKER, o->mmap && !o->model && !o->hf_repo,
         "--mmap needs the worker's own copy: -m FILE"},
        {FOR_SERVE, o->n_predict == 0, "-n 0 leaves no room for a reply"},
        {FOR_SERVE, o->cache_dir && !o->cache_mebibytes, "--cache-dir needs some --cache-ram"},
        {FOR_BENCH, only_zeros(&o->bench_prompts) && only_zeros(&o->bench_gens),
         "-p 0 and -n 0 leave no test to run"},
        {FOR_LOGITS, !o->tokens, "name the token ids with --tokens FILE"},
        {FOR_CONVERT, !o->folder, "name the folder or the GGUF file to convert"},
        {FOR_LOGITS | FOR_CONVERT, !o->output, "name the output with -o FILE"},
        {FOR_PERPLEXITY, !o->file, "name the text with -f FILE"},
        {FOR_PERPLEXITY, o->n_ctx && o->n_ctx < 3, "-c must be at least 3 to score a token"},
        {FOR_PERPLEXITY, o->n_chunks == 0, "--chunks 0 would score nothing"},
    };
    for (size_t i = 0; i < LENGTH_OF(rules); i++)
        if (rules[i].commands & command && rules[i].broken)
            return WRONG(error, "%s", rules[i].message);
    return true;
}

// In llama.cpp, -ngl 0 and --device none both mean the CPU.
static bool normalize_device(cli_options *o, infer_error *error) {
    if (o->n_gpu_layers == 0 || (o->device && strcmp(o->device, "none") == 0)) o->device = "cpu";
    if (o->n_gpu_layers == -2) o->n_gpu_layers = 0;
    if (o->cpu_moe) o->n_cpu_moe = INT_MAX;
    return !o->device || strcasecmp(o->device, "cpu") == 0 ||
           strncasecmp(o->device, "vulkan", 6) == 0 ||
           WRONG(error, "--device takes cpu, vulkan or vulkanN, not '%s'", o->device);
}

// Turns speculation off for a draft length of 0, and for commands that generate no text.
static void normalize_speculation(cli_options *o) {
    if (o->n_draft == 0 || !find_flag("-md", o->command)) o->speculation = "none";
    if (o->n_draft < 0) o->n_draft = 0;
}

static bool apply_combination(cli_options *o, sweep *swept, int index, infer_error *error) {
    o->n_combinations = sweep_choose(swept, index, error);
    if (!o->n_combinations) return false;
    for (int i = swept->count - 1; i >= 0; i--) {
        const sweep_value *v = &swept->values[i];
        const char *text;
        char name[16];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(v->flag->names, " "), v->flag->names);
        if (!own_string(o, &text, string_format("%.*s", (int)v->size, v->text), error) ||
            !apply_flag(v->flag, name, text, o, error))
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
    for (int i = 0; i < argc; i++) {
        const char *argument = argv[i];
        if (argument[0] != '-') {
            if (command != FOR_CONVERT || options->folder)
                return refuse_argument(argument, command, error);
            options->folder = argument;
            continue;
        }
        const char *value = strchr(argument, '=');
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
        for (char *c = name; *c; c++)
            if (*c == '_') *c = '-'; // llama.cpp takes both spellings
        const flag *f = find_flag(name, command);
        if (!f) return refuse_unknown(name, command, error);
        if (value && !f->value && f->kind != FLAG_REFUSED)
            return WRONG(error, "%s takes no value", name);
        if (!value && f->value && i + 1 == argc)
            return WRONG(error, "%s needs a value: %s", name, f->value);
        if (value)
            value++; // past the '='
        else
            value = f->value ? argv[++i] : "";
        bool ok = command == FOR_BENCH && sweep_takes(f)
                      ? sweep_add(&swept, f, value, error)
                      : apply_flag(f, name, value, options, error);
        if (!ok) return false;
        if (options->help || options->version) return true;
    }
    if (!apply_combination(options, &swept, combination, error)) return false;
    if (options->port < 0) options->port = command == FOR_SERVE ? 8080 : 50052;
    normalize_speculation(options);
    return normalize_device(options, error) && check_combination(options, command, error);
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
}

// ---- Preset files

bool flags_lookup(const char *key, flag_spelling *spelling) {
    char name[64];
    bool is_variable = string_starts(key, "LLAMA_ARG_");
    snprintf(name, sizeof name, "--%s", is_variable ? key + strlen("LLAMA_ARG_") : key);
    for (char *c = name; *c; c++) {
        if (*c == '_') *c = '-';
        if (is_variable) *c = (char)tolower((unsigned char)*c);
    }
    const flag *f = find_flag(name, FOR_SERVE);
    if (!f) f = find_flag(name + 1, FOR_SERVE);
    if (!f) return false;
    const char *first = strstr(f->names, "--");
    *spelling = (flag_spelling){.takes_value = f->value != NULL};
    snprintf(spelling->name, sizeof spelling->name, "%.*s", (int)strcspn(first, " "), first);
    bool is_negative = string_starts(spelling->name, "--no-");
    snprintf(spelling->opposite, sizeof spelling->opposite, "--%s%.40s", is_negative ? "" : "no-",
             spelling->name + (is_negative ? 5 : 2));
    if (!find_flag(spelling->opposite, FOR_SERVE)) spelling->opposite[0] = 0;
    return true;
}

// ---- Help

static void print_flag(const flag *f) {
    enum { COLUMN = 32 };
    int width = printf("  ");
    for (const char *c = f->names; *c; c++) width += *c == ' ' ? printf(", ") : printf("%c", *c);
    if (f->value) width += printf(" %s", f->value);
    if (width + 2 > COLUMN) putchar('\n');
    printf("%*s%s\n", width + 2 > COLUMN ? COLUMN : COLUMN - width, "", f->help);
}

void flags_print_help(unsigned command) {
    const char *heading = NULL;
    int n_fixed = 0;
    for (const flag *f = flag_table; f < flag_table + flag_count; f++) {
        if (f->kind == FLAG_HEADING) heading = f->help;
        if (!(f->commands & command) || f->kind == FLAG_REFUSED) continue;
        if (f->kind == FLAG_FIXED) {
            if (!n_fixed) printf("\nAccepted, since they ask for what infer always does:");
            const char *separator = n_fixed % 5 ? ", " : "\n  ";
            printf("%s%.*s", separator, (int)strcspn(f->names, " "), f->names);
            if (f->value) printf(" %s", f->value);
            n_fixed++;
            continue;
        }
        if (heading) printf("\n%s:\n", heading);
        heading = NULL;
        print_flag(f);
    }
    if (n_fixed) putchar('\n');
}
