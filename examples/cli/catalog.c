// catalog.c: a model's arguments are, from the weakest to the strongest: defaults, the preset's
// [*], its own section, and the router's command line. A key is left out if a stronger source sets
// it, since some flags add up when they are repeated.
#include "cli/catalog.h"

#include "cli/console.h"
#include "router/folder.h"

#include <stdlib.h>
#include <string.h>

enum { STOP_TIMEOUT_SECONDS = 900 }; // saving many gigabytes of conversations takes minutes

// ---- Flags that are not simply passed on

typedef enum flag_scope {
    SCOPE_MODEL,  // the model's process takes it
    SCOPE_BOTH,   // the router's on the command line, and the model's in a preset
    SCOPE_ROUTER, // it has no effect in a preset
    SCOPE_GUARD,  // it says who gets in, so a preset that has it is refused
} flag_scope;

static flag_scope scope_of(const char *name) {
    static const struct {
        const char *name;
        flag_scope scope;
    } scopes[] = {
        {"--memory", SCOPE_BOTH},
        {"--alias", SCOPE_BOTH},
        {"--host", SCOPE_ROUTER},
        {"--port", SCOPE_ROUTER},
        {"--models-dir", SCOPE_ROUTER},
        {"--models-preset", SCOPE_ROUTER},
        {"--models-max", SCOPE_ROUTER},
        {"--models-autoload", SCOPE_ROUTER},
        {"--no-models-autoload", SCOPE_ROUTER},
        {"--api-key", SCOPE_GUARD},
        {"--api-key-file", SCOPE_GUARD},
        {"--cors-origins", SCOPE_GUARD},
    };
    for (size_t i = 0; i < LENGTH_OF(scopes); i++)
        if (strcmp(name, scopes[i].name) == 0) return scopes[i].scope;
    return SCOPE_MODEL;
}

// Flags that exclude each other set the same thing.
static const char *setting_of(const char *name) {
    if (strcmp(name, "--hf-repo") == 0) return "--model";
    return strcmp(name, "--chat-template-file") == 0 ? "--chat-template" : name;
}

static bool is_same_setting(const flag_spelling *a, const char *name) {
    return strcmp(setting_of(a->name), setting_of(name)) == 0 || strcmp(a->opposite, name) == 0;
}

// ---- The command line

static bool spell_argument(const char *argument, flag_spelling *flag) {
    const char *key = argument + strspn(argument, "-");
    char *bare = key == argument ? NULL : strndup(key, strcspn(key, "="));
    bool is_flag = bare && flags_lookup(bare, flag);
    free(bare);
    return is_flag;
}

static bool command_line_sets(const cli_options *options, const char *name) {
    flag_spelling flag;
    for (int i = 0; i < options->argc; i++)
        if (spell_argument(options->argv[i], &flag) && is_same_setting(&flag, name))
            return scope_of(flag.name) == SCOPE_MODEL;
    return false;
}

static void add_command_line(buffer *arguments, const cli_options *options) {
    for (int i = 0; i < options->argc; i++) {
        const char *argument = options->argv[i];
        flag_spelling flag;
        if (!spell_argument(argument, &flag) || scope_of(flag.name) == SCOPE_MODEL)
            arguments_add(arguments, argument);
        else if (flag.takes_value && !strchr(argument, '='))
            i++;
    }
}

// ---- The preset

static bool is_default(const preset_line *line) {
    return !*line->section || strcmp(line->section, "*") == 0;
}

static bool section_sets(const preset *p, const char *section, const char *name) {
    flag_spelling flag;
    for (const preset_line *line = p->lines; line < p->lines + p->n_lines; line++)
        if (line->key && strcmp(line->section, section) == 0 && flags_lookup(line->key, &flag) &&
            is_same_setting(&flag, name))
            return true;
    return false;
}

static bool read_truth(const preset_line *line, bool *truth, infer_error *error) {
    return flag_read_truth(line->key, line->value, truth, NULL) ||
           BAD_REQUEST(error, "%s takes true or false, not '%s'", line->key, line->value);
}

static bool read_seconds(const preset_line *line, double *seconds, infer_error *error) {
    char *end;
    *seconds = strtod(line->value, &end);
    return (!*end && *seconds > 0) ||
           BAD_REQUEST(error, "%s takes a number of seconds, not '%s'", line->key, line->value);
}

static bool add_flag(routed_model *m, const flag_spelling *flag, const preset_line *line,
                     infer_error *error) {
    if (strcmp(flag->name, "--alias") == 0) {
        free(m->aliases);
        m->aliases = strdup(line->value);
        return m->aliases || FAILURE_MEMORY(error);
    }
    if (flag->takes_value) {
        buffer_format(&m->arguments, "%s=", flag->name);
        arguments_add(&m->arguments, line->value);
        return true;
    }
    bool is_on;
    if (!read_truth(line, &is_on, error)) return false;
    if (is_on || *flag->opposite) arguments_add(&m->arguments, is_on ? flag->name : flag->opposite);
    return true;
}

static bool apply_line(const catalog *c, routed_model *m, const preset_line *line,
                       infer_error *error) {
    flag_spelling flag;
    if (strcmp(line->key, "version") == 0) return true; // of the file's format
    if (strcmp(line->key, "load-on-startup") == 0)
        return read_truth(line, &m->loads_at_start, error);
    if (strcmp(line->key, "stop-timeout") == 0) return read_seconds(line, &m->stop_timeout, error);
    if (!flags_lookup(line->key, &flag)) return BAD_REQUEST(error, "unknown key '%s'", line->key);
    const bool is_overruled = command_line_sets(c->options, flag.name) ||
                              (is_default(line) && section_sets(&c->preset, m->name, flag.name));
    return is_overruled || scope_of(flag.name) >= SCOPE_ROUTER || add_flag(m, &flag, line, error);
}

// Applies the defaults, or else the model's own section.
static bool apply_lines(const catalog *c, routed_model *m, bool defaults, infer_error *error) {
    const preset *p = &c->preset;
    for (const preset_line *line = p->lines; line < p->lines + p->n_lines; line++) {
        bool applies = defaults ? is_default(line) : strcmp(line->section, m->name) == 0;
        infer_error cause;
        if (line->key && applies && !apply_line(c, m, line, &cause))
            return BAD_REQUEST(error, "%s, line %d: %s", c->options->models_preset, line->number,
                               cause.message);
    }
    return true;
}

// ---- Models

static void add_pair(buffer *arguments, const char *name, const char *value) {
    arguments_add(arguments, name);
    arguments_add(arguments, value);
}

// A section that names no file stands for a repository that is already downloaded.
static bool add_source(const catalog *c, routed_model *m, const char *path, infer_error *error) {
    if (c->only_name) {
        if (c->options->hf_repo) arguments_add(&m->arguments, "--offline"); // it has been fetched
    } else if (section_sets(&c->preset, m->name, "--model")) {
        return true;
    } else if (path) {
        add_pair(&m->arguments, "--model", path);
    } else if (strchr(m->name, '/')) {
        add_pair(&m->arguments, "--hf-repo", m->name);
        arguments_add(&m->arguments, "--offline");
    } else {
        return BAD_REQUEST(error, "[%s] has no model or hf-repo, and --models-dir has no such file",
                           m->name);
    }
    return true;
}

// Parses the arguments as the model's process will.
static bool read_arguments(routed_model *m, infer_error *error) {
    int argc;
    char **argv = arguments_split(&m->arguments, &argc);
    if (!argv) return FAILURE_MEMORY(error);
    cli_options o;
    bool ok = flags_parse(&o, FOR_SERVE, argc - 2, argv + 2, error) &&
              (!o.model || (m->path = strdup(o.model)) || FAILURE_MEMORY(error));
    m->has_workers = o.workers != NULL;
    m->has_own_folder = o.cache_dir != NULL;
    m->idle_seconds = o.sleep_idle_seconds;
    flags_free(&o);
    free((void *)argv);
    return ok;
}

static bool describe(const catalog *c, routed_model *m, const char *path, const char *draft,
                     infer_error *error) {
    m->stop_timeout = STOP_TIMEOUT_SECONDS;
    m->loads_at_start = c->only_name != NULL;
    add_pair(&m->arguments, "infer", "serve");
    if (c->cache_mebibytes) {
        buffer_format(&m->arguments, "--cache-ram=%d", c->cache_mebibytes);
        arguments_add(&m->arguments, "");
    }
    if (draft && !section_sets(&c->preset, m->name, "--model"))
        add_pair(&m->arguments, "-md", draft);
    if (!apply_lines(c, m, true, error) || !apply_lines(c, m, false, error)) return false;
    add_command_line(&m->arguments, c->options);
    add_pair(&m->arguments, "--alias", m->name);
    return add_source(c, m, path, error) && read_arguments(m, error);
}

typedef struct search {
    const catalog *catalog;
    routed_model **list;
} search;

static bool add_model(void *user, const char *name, const char *path, const char *draft,
                      infer_error *error) {
    const search *s = user;
    for (const routed_model *m = *s->list; m; m = m->next)
        if (strcmp(m->name, name) == 0) return true;
    routed_model *m = model_add(s->list, name);
    if (!m) return FAILURE_MEMORY(error);
    infer_error flaw;
    if (!describe(s->catalog, m, path, draft, &flaw)) model_set_flaw(m, &flaw);
    return true;
}

bool catalog_find_models(void *user, routed_model **list, infer_error *error) {
    const catalog *c = user;
    const preset *p = &c->preset;
    search s = {c, list};
    if (c->only_name) return add_model(&s, c->only_name, NULL, NULL, error);
    const char *folder = c->options->models_dir;
    bool ok = !folder || folder_find_models(folder, add_model, &s, error);
    for (size_t i = 0; ok && i < p->n_lines; i++)
        if (!is_default(&p->lines[i])) ok = add_model(&s, p->lines[i].section, NULL, NULL, error);
    return ok;
}

// ---- The file

static bool check_scope(const catalog *c, const preset_line *line, infer_error *error) {
    const char *path = c->options->models_preset;
    flag_spelling flag;
    if (!line->key || !flags_lookup(line->key, &flag)) return true;
    if (scope_of(flag.name) == SCOPE_GUARD)
        return BAD_REQUEST(error,
                           "%s, line %d: %s guards the whole router; give it on the command line",
                           path, line->number, flag.name);
    if (strcmp(flag.name, "--hf-token") == 0)
        return BAD_REQUEST(error, "%s, line %d: other users could see %s in ps; set HF_TOKEN", path,
                           line->number, flag.name);
    if (is_default(line) && is_same_setting(&flag, "--model"))
        return BAD_REQUEST(error, "%s, line %d: %s belongs in a model's own section", path,
                           line->number, line->key);
    if (scope_of(flag.name) == SCOPE_ROUTER)
        note("warning: %s, line %d: %s counts only on the command line", path, line->number,
             flag.name);
    return true;
}

// A mistake in [*] would fail every model, so it is the router's own. No section can have this
// name.
static bool check_defaults(const catalog *c, infer_error *error) {
    routed_model *any = NULL;
    bool ok = (model_add(&any, "[*]") || FAILURE_MEMORY(error)) &&
              describe(c, any, "any.gguf", NULL, error);
    if (!ok && !string_starts(error->message, c->options->models_preset))
        failure_prefix(error, c->options->models_preset);
    model_free_all(any);
    return ok;
}

bool catalog_open(catalog *c, infer_error *error) {
    if (!c->options->models_preset) return true;
    if (!preset_read(&c->preset, c->options->models_preset, error)) return false;
    for (size_t i = 0; i < c->preset.n_lines; i++)
        if (!check_scope(c, &c->preset.lines[i], error)) return false;
    return check_defaults(c, error);
}

void catalog_close(catalog *c) { preset_free(&c->preset); }
