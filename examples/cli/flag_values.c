// flag_values.c: a parser for each kind of flag.
#include "cli/flag_values.h"

#include "cli/flag_names.h"
#include "cli/sweep.h"
#include "common/disk.h"
#include "common/json.h"
#include "common/parts.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define TRUE_WORDS "true|on|enabled|1"
#define FALSE_WORDS "false|off|disabled|0"

bool flag_own(cli_options *o, const char **field, char *string, infer_error *error) {
    if (string) buffer_add(&o->made, (const void *)&string, sizeof string);
    if (!string || o->made.failed) {
        free(string);
        return FAILURE_MEMORY(error);
    }
    *field = string;
    return true;
}

// ---- Choices

// Returns where `text` is among the choices, or NULL. Case does not matter, and numbers are
// compared by their values.
static const char *find_choice(const char *choices, const char *text) {
    char *text_end, *end;
    const double number = strtod(text, &text_end);
    for (const char *at = choices + (*choices == '[');; at++) {
        size_t size = strcspn(at, "|]");
        if (size == strlen(text) && strncasecmp(at, text, size) == 0) return at;
        if (size && *text && !*text_end && strtod(at, &end) == number && end == at + size)
            return at;
        at += size;
        if (*at != '|') return NULL;
    }
}

// Also takes the other words for "on" and "off".
static const char *choose(const flag *f, const char *text) {
    const char *choice = find_choice(f->value, text);
    if (!choice && find_choice(TRUE_WORDS, text)) return find_choice(f->value, "on");
    if (!choice && find_choice(FALSE_WORDS, text)) return find_choice(f->value, "off");
    return choice;
}

bool flag_read_truth(const char *name, const char *text, bool *truth, infer_error *error) {
    *truth = find_choice(TRUE_WORDS, text) != NULL;
    return *truth || find_choice(FALSE_WORDS, text) ||
           BAD_REQUEST(error, "%s takes 1 or 0, true or false, on or off, not '%s'", name, text);
}

static bool translate(const flag *f, const char *name, const char **text, infer_error *error) {
    for (const flag_synonym *s = flag_synonyms; s < flag_synonyms + flag_synonym_count; s++) {
        if (!flag_is(f, s->name) || !find_choice(s->typed, *text)) continue;
        if (!s->meant)
            return BAD_REQUEST(error, "%s %s is not supported: %s", name, *text, s->reason);
        *text = s->meant;
        break;
    }
    return true;
}

static bool parse_choice(const flag *f, const char *name, const char *text, cli_options *o,
                         const char **field, infer_error *error) {
    const char *choice = choose(f, text);
    if (!choice) return BAD_REQUEST(error, "%s takes %s, not '%s'", name, f->value, text);
    return flag_own(o, field, strndup(choice, strcspn(choice, "|")), error);
}

// Splits the next item off a list with commas between. *rest is NULL after the last.
static bool next_item(cli_options *o, const char **rest, const char **item, infer_error *error) {
    const char *start = *rest, *comma = strchr(start, ',');
    *rest = comma ? comma + 1 : NULL;
    return flag_own(o, item, strndup(start, strcspn(start, ",")), error);
}

// Drafters add up, as in llama.cpp. The library's name for lookup with a draft network is "auto".
static bool parse_drafters(const flag *f, const char *name, const char *text, cli_options *o,
                           infer_error *error) {
    for (const char *item; text;) {
        if (!next_item(o, &text, &item, error) || !translate(f, name, &item, error) ||
            !parse_choice(f, name, item, o, &item, error))
            return false;
        const char *old = o->speculation;
        if (!old || !strcmp(old, item) || !strcmp(old, "none") || !strcmp(item, "none"))
            o->speculation = item;
        else if (find_choice("auto|ngram", old) || find_choice("auto|ngram", item))
            o->speculation = "auto";
        else
            return BAD_REQUEST(error, "%s takes one draft network, not both %s and %s", name, old,
                               item);
    }
    return true;
}

// bench may list several values, and each must be right.
static bool check_fixed(const flag *f, const char *name, const char *text, cli_options *o,
                        infer_error *error) {
    if (choose(f, text)) return true;
    for (const char *item; text;) {
        if (!next_item(o, &text, &item, error)) return false;
        if (!choose(f, item))
            return BAD_REQUEST(error, "%s %s is not supported: %s%s%s%s", name, item, f->help,
                               *f->value ? " (it takes " : "", f->value, *f->value ? ")" : "");
    }
    return true;
}

// ---- Numbers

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
    return BAD_REQUEST(error, "%s takes a %snumber from %.10g to %.10g, not '%s'", name,
                       f->kind == FLAG_REAL ? "" : "whole ", f->min, f->max, text);
}

static bool add_number(const char *name, int number, int_list *list, infer_error *error) {
    if (list->count == (int)LENGTH_OF(list->values))
        return BAD_REQUEST(error, "%s takes at most %d numbers", name, list->count);
    list->values[list->count++] = number;
    return true;
}

// As in llama-bench, giving the flag again adds to its list.
static bool parse_list(const flag *f, const char *name, const char *text, int_list *list,
                       infer_error *error) {
    for (const char *at = text;; at++) {
        sweep_range range;
        at = sweep_scan_range(at, &range);
        if (!at || range.next < f->min || range.last > f->max)
            return BAD_REQUEST(error,
                               "%s takes whole numbers from %.10g to %.10g, or ranges such as 1-4, "
                               "0-512+128 or 16-512*2, with commas between, not '%s'",
                               name, f->min, f->max, text);
        while (range.next <= range.last)
            if (!add_number(name, sweep_take(&range), list, error)) return false;
        if (!*at) return true;
    }
}

// Reads two numbers with the separator between them.
static bool scan_two(const flag *f, const char *text, char separator, double numbers[2]) {
    const char *middle = strchr(text, separator);
    char first[16];
    if (!middle || middle - text >= (int)sizeof first) return false;
    snprintf(first, sizeof first, "%.*s", (int)(middle - text), text);
    return parse_number(f, "", first, &numbers[0], NULL) &&
           parse_number(f, "", middle + 1, &numbers[1], NULL);
}

static bool parse_pair(const flag *f, const char *name, const char *text, int_list *list,
                       infer_error *error) {
    double pair[2];
    if (!scan_two(f, text, ',', pair) || pair[0] + pair[1] == 0)
        return BAD_REQUEST(error, "%s takes two counts of tokens, such as 512,128, not '%s'", name,
                           text);
    return add_number(name, (int)pair[0], list, error) &&
           add_number(name, (int)pair[1], list, error);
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
    return BAD_REQUEST(error, "%s takes up to %zu shares, such as 1,1 or 0.4,0.6, not '%s'", name,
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
    bool has_unit = unit && (!end[1] || find_choice("B|iB", end + 1));
    bool is_decimal = end > text && end == text + strspn(text, "0123456789.");
    bool is_in_range = *bytes >= f->min && *bytes <= f->max;
    bool is_bare_zero = !*end && *bytes == 0;
    if (is_decimal && is_in_range && (has_unit || is_bare_zero)) return true;
    return BAD_REQUEST(error, "%s takes a size such as 500M or 96G, not '%s'", name, text);
}

// llama-bench's default is a mask of 0, which means any CPU.
static bool parse_mask(const char *name, const char *text, cli_options *o, infer_error *error) {
    const char **digits = &o->cpu_mask;
    *digits = strncasecmp(text, "0x", 2) == 0 ? text + 2 : text;
    size_t size = strlen(*digits);
    bool is_hexadecimal = strspn(*digits, "0123456789abcdefABCDEF") == size;
    bool is_zero = strspn(*digits, "0") == size;
    if (is_hexadecimal && !is_zero) return true;
    *digits = NULL;
    if (size && is_zero && o->command == FOR_BENCH) return true;
    return BAD_REQUEST(error,
                       "%s takes a hexadecimal mask of at least one CPU, such as 0xff, not '%s'",
                       name, text);
}

static bool parse_cpus(const flag *f, const char *name, const char *text, cli_options *o,
                       infer_error *error) {
    double ends[2];
    if (!scan_two(f, text, '-', ends) || ends[0] > ends[1])
        return BAD_REQUEST(error, "%s takes a range of CPUs, such as 0-7, not '%s'", name, text);
    const int n_digits = (int)ends[1] / 4 + 1;
    char *digits = calloc((size_t)n_digits + 1, 1);
    for (int i = 0; digits && i < n_digits; i++) {
        int bits = 0;
        for (int cpu = 4 * i; cpu < 4 * i + 4; cpu++)
            if (cpu >= ends[0] && cpu <= ends[1]) bits |= 1 << cpu % 4;
        digits[n_digits - 1 - i] = "0123456789abcdef"[bits];
    }
    return flag_own(o, &o->cpu_mask, digits, error);
}

static bool parse_seed(const char *name, const char *text, cli_options *o, infer_error *error) {
    o->has_seed = strcmp(text, "-1") != 0;
    if (!o->has_seed) return true;
    char *end;
    errno = 0;
    o->seed = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end && !errno) return true;
    return BAD_REQUEST(error, "%s takes -1 or a whole number under 2^64, not '%s'", name, text);
}

static bool parse_bias(const char *name, const char *text, cli_options *o, infer_error *error) {
    char *sign, *end;
    long long token = strtoll(text, &sign, 10);
    float amount = strtof(sign, &end);
    if (!isdigit((unsigned char)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') ||
        *end || !(amount < INFINITY))
        return BAD_REQUEST(error,
                           "%s takes a token id and a signed bias, such as 42+1.5 or 42-inf, "
                           "not '%s'",
                           name, text);
    infer_logit_bias bias = {(infer_token)token, amount};
    buffer_add(&o->biases, &bias, sizeof bias);
    return !o->biases.failed || FAILURE_MEMORY(error);
}

// ---- Files

static bool read_text(const char *path, cli_options *o, const char **field, infer_error *error) {
    buffer text = {0};
    bool ok = text_read_file(&text, path, 1 << 30, error);
    if (ok && string_ends(text.data, "\n")) text.size--; // it comes from the editor
    ok = ok && flag_own(o, field, strndup(text.data, text.size), error);
    buffer_free(&text);
    return ok;
}

// No shell expands the "~/" of --flag=~/path, nor of a preset or a service's file.
static bool expand_path(const flag *f, const char **text, cli_options *o, infer_error *error) {
    const bool is_path = f->value && (strstr(f->value, "FILE") || strstr(f->value, "FOLDER"));
    return !is_path || !string_starts(*text, "~/") ||
           flag_own(o, text, strdup(disk_expand_home(*text).text), error);
}

static bool name_first_part(const char *path, cli_options *o, const char **field,
                            infer_error *error) {
    char *first = strdup(path);
    if (first) part_name_change(first, 1);
    return flag_own(o, field, first, error);
}

// ---- Flags that add up

// Reads one KEY=TYPE:VALUE.
static bool parse_override(const char *name, const char *text, cli_options *o, infer_error *error) {
    const char *type = strchr(text, '='), *colon = type ? strchr(type, ':') : NULL;
    infer_override entry = {0};
    bool ok = colon && type > text;
    if (ok && string_starts(type, "=str:")) {
        entry.string = colon + 1;
    } else if (ok && string_starts(type, "=bool:")) {
        bool truth;
        ok = flag_read_truth(name, colon + 1, &truth, NULL);
        entry.number = truth;
    } else if (ok) {
        const bool is_real = string_starts(type, "=float:");
        const flag range = {.kind = is_real ? FLAG_REAL : FLAG_INT, .min = -1e30, .max = 1e30};
        ok = (is_real || string_starts(type, "=int:")) &&
             parse_number(&range, name, colon + 1, &entry.number, NULL);
    }
    if (!ok)
        return BAD_REQUEST(
            error, "%s takes KEY=int:N, KEY=float:X, KEY=bool:true or KEY=str:TEXT, not '%s'", name,
            text);
    if (!flag_own(o, &entry.key, strndup(text, (size_t)(type - text)), error)) return false;
    buffer_add(&o->overrides, &entry, sizeof entry);
    return !o->overrides.failed || FAILURE_MEMORY(error);
}

static bool parse_overrides(const char *name, const char *text, cli_options *o,
                            infer_error *error) {
    for (const char *item; text;)
        if (!next_item(o, &text, &item, error) || !parse_override(name, item, o, error))
            return false;
    return true;
}

static bool add_text(const char *name, const char *text, text_list *list, infer_error *error) {
    if (list->count == (int)LENGTH_OF(list->values))
        return BAD_REQUEST(error, "%s can be given at most %d times", name, list->count);
    list->values[list->count++] = text;
    return true;
}

static bool add_members(buffer *members, const char *name, const char *text, infer_error *error) {
    json *object = json_parse(text, strlen(text), error);
    if (!object) failure_prefix(error, name);
    bool ok =
        object && (json_is(object, JSON_OBJECT) || BAD_REQUEST(error, "%s takes an object", name));
    if (ok && object->size && members->size) buffer_add_string(members, ",");
    if (ok) json_write_items(members, object);
    json_free(object);
    return ok && (!members->failed || FAILURE_MEMORY(error));
}

// Joins two JSON objects. If both have a key, the later member wins.
static bool merge_objects(cli_options *o, const char *name, const char **field, const char *text,
                          infer_error *error) {
    if (!*field) {
        *field = text;
        return true;
    }
    buffer members = {0};
    buffer_add_string(&members, "");
    bool ok = add_members(&members, name, *field, error) &&
              add_members(&members, name, text, error) &&
              flag_own(o, field, string_format("{%s}", members.data), error);
    buffer_free(&members);
    return ok;
}

// --some-name TEXT adds "some_name": "TEXT" to the object. "default" adds nothing.
static bool add_member(const flag *f, const char *name, const char *text, cli_options *o,
                       const char **field, infer_error *error) {
    if (strcmp(text, "default") == 0) return true;
    buffer object = {0};
    buffer_add_string(&object, "{\"");
    for (const char *c = f->names + strlen("--"); *c; c++)
        buffer_add(&object, *c == '-' ? "_" : c, 1);
    buffer_add_string(&object, "\":");
    json_write_string(&object, text, strlen(text));
    buffer_add_string(&object, "}");
    bool ok = flag_own(o, &text, object.failed ? NULL : strdup(object.data), error) &&
              merge_objects(o, name, field, text, error);
    buffer_free(&object);
    return ok;
}

// ---- One flag

static bool apply_value(const flag *f, const char *name, const char *text, cli_options *o,
                        infer_error *error) {
    void *field = (char *)o + f->offset;
    const char **string = (const char **)field;
    double number;
    switch (f->kind) {
    case FLAG_ON: return flag_read_truth(name, f->value ? text : "1", field, error);
    case FLAG_OFF: *(bool *)field = false; return true;
    case FLAG_TEXT: *string = text; return true;
    case FLAG_TEXTS: return add_text(name, text, field, error);
    case FLAG_FILE: return read_text(text, o, string, error);
    case FLAG_MODEL: return name_first_part(text, o, string, error);
    case FLAG_JOINED:
        return flag_own(o, string, *string ? string_format("%s,%s", *string, text) : strdup(text),
                        error);
    case FLAG_OBJECT: return merge_objects(o, name, string, text, error);
    case FLAG_MEMBER: return add_member(f, name, text, o, string, error);
    case FLAG_CHOICE: return parse_choice(f, name, text, o, string, error);
    case FLAG_DRAFTERS: return parse_drafters(f, name, text, o, error);
    case FLAG_INT:
        if (!parse_number(f, name, text, &number, error)) return false;
        *(int *)field = (int)number;
        return true;
    case FLAG_COUNT:
    case FLAG_REAL: return parse_number(f, name, text, field, error);
    case FLAG_LIST: return parse_list(f, name, text, field, error);
    case FLAG_PAIR: return parse_pair(f, name, text, field, error);
    case FLAG_SIZE: return parse_size(f, name, text, field, error);
    case FLAG_SHARES: return parse_shares(f, name, text, field, error);
    case FLAG_MASK: return parse_mask(name, text, o, error);
    case FLAG_CPUS: return parse_cpus(f, name, text, o, error);
    case FLAG_SEED: return parse_seed(name, text, o, error);
    case FLAG_BIAS: return parse_bias(name, text, o, error);
    case FLAG_OVERRIDES: return parse_overrides(name, text, o, error);
    case FLAG_ACCEPTED:
        if (f->help && !(f->value && choose(f, text)))
            buffer_format(&o->warnings, "warning: %s has no effect: %s\n", name, f->help);
        return true;
    case FLAG_FIXED: return check_fixed(f, name, text, o, error);
    default: return BAD_REQUEST(error, "%s is not supported: %s", name, f->help);
    }
}

bool flag_apply(const flag *f, const char *name, const char *text, cli_options *o,
                infer_error *error) {
    if (f->kind == FLAG_MEANS) {
        char other[48];
        snprintf(other, sizeof other, "%.*s", (int)strcspn(f->help, "="), f->help);
        text = f->help + strlen(other) + 1;
        f = flag_find(other, o->command);
    }
    return translate(f, name, &text, error) && expand_path(f, &text, o, error) &&
           apply_value(f, name, text, o, error);
}
