// settings.c: reads the environment in the order that huggingface_hub and llama.cpp do.
#include "hub/settings.h"

#include "platform/platform.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_TOKEN_FILE_BYTES = 1 << 14 };

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_turned_on(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = setting(name);
    for (size_t i = 0; value && i < LENGTH_OF(words); i++)
        if (strcasecmp(value, words[i]) == 0) return true;
    return false;
}

bool settings_say_offline(void) { return is_turned_on("HF_HUB_OFFLINE"); }

// ---- Paths

// Sets `path` to the variable's value followed by `rest`, if it has one. A value from a service's
// file may still start with "~/", which huggingface_hub expands.
static bool find_under(disk_path *path, const char *variable, const char *rest) {
    const char *value = setting(variable);
    if (!value) return false;
    snprintf(path->text, sizeof path->text, "%s%s", disk_expand_home(value).text, rest);
    return true;
}

static bool find_in_hf_home(disk_path *path, const char *name) {
    disk_path home;
    if (!find_under(&home, "HF_HOME", "") && !find_under(&home, "XDG_CACHE_HOME", "/huggingface") &&
        !find_under(&home, PLATFORM_HOME, "/.cache/huggingface"))
        return false;
    *path = disk_join(home.text, name, "");
    return true;
}

bool settings_hub_cache(disk_path *folder) {
    return find_under(folder, "HF_HUB_CACHE", "") ||
           find_under(folder, "HUGGINGFACE_HUB_CACHE", "") || find_in_hf_home(folder, "hub");
}

bool settings_llama_cache(disk_path *folder) {
    return find_under(folder, "LLAMA_CACHE", "") ||
           find_under(folder, "XDG_CACHE_HOME", "/llama.cpp") ||
           find_under(folder, PLATFORM_CACHE, "/" PLATFORM_CACHE_FOLDER "llama.cpp");
}

// ---- The site

// The token that `hf auth login` saved, or NULL. A public model needs none, so a file that cannot
// be read is no error.
static const char *read_saved_token(site_strings *strings) {
    static const char spaces[] = " \t\n";
    buffer *text = &strings->token;
    disk_path *path = &strings->token_path;
    if (is_turned_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") ||
        !(find_under(path, "HF_TOKEN_PATH", "") || find_in_hf_home(path, "token")) ||
        !text_read_file(text, path->text, MAX_TOKEN_FILE_BYTES, NULL))
        return NULL;
    while (text->size && strchr(spaces, text->data[text->size - 1])) text->data[--text->size] = 0;
    return text->size ? text->data + strspn(text->data, spaces) : NULL;
}

static void find_token(http_site *site, site_strings *strings, const char *given) {
    static const char *const variables[] = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"};
    site->token = given && *given ? given : NULL;
    site->token_source = "--hf-token";
    for (size_t i = 0; !site->token && i < LENGTH_OF(variables); i++) {
        site->token = setting(variables[i]);
        site->token_source = variables[i];
    }
    if (site->token) return;
    site->token = read_saved_token(strings);
    site->token_source = strings->token_path.text;
}

bool settings_find_site(http_site *site, site_strings *strings, const char *token,
                        infer_error *error) {
    const char *url = setting("HF_ENDPOINT");
    if (!url) url = "https://huggingface.co";
    if (!string_starts(url, "https://") && !string_starts(url, "http://"))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "HF_ENDPOINT is \"%.200s\"; it must start with https:// or http://", url);
    size_t size = strlen(url);
    while (url[size - 1] == '/') size--;
    buffer_add(&strings->url, url, size);
    site->url = strings->url.data;
    find_token(site, strings, token);
    return !strings->url.failed || FAILURE_MEMORY(error);
}

void site_strings_free(site_strings *strings) {
    buffer_free(&strings->url);
    buffer_free(&strings->token);
}
