// effort.c: see effort.h.
#include "chat/prompt/effort.h"

#include <string.h>

static const char *const effort_names[] = {"minimal", "low", "medium", "high", "xhigh", "max"};
enum { N_EFFORTS = LENGTH_OF(effort_names) };

// Whether the text has the word with one of `edges`, or one of its own ends, on each side.
static bool has_word(const char *text, const char *word, const char *edges) {
    size_t size = strlen(word);
    for (const char *at = text; size && (at = strstr(at, word)); at++)
        if ((at == text || strchr(edges, at[-1])) && strchr(edges, at[size])) return true;
    return false;
}

static bool renders_with(trials *t, const char *level) {
    buffer text = {.heap = t->input.heap};
    buffer_format(&text, "{\"reasoning_effort\":\"%s\"}", level);
    json *kwargs = json_parse_buffer(&text, NULL);
    t->is_out_of_memory |= !kwargs;
    t->input.kwargs = kwargs;
    bool is_rendered = *trial_render(t, TRIAL_USER, NULL);
    t->input.kwargs = NULL;
    json_free(kwargs);
    return is_rendered;
}

effort_levels effort_find(trials *t, const char *trained) {
    t->input.thinking = THINKING_ON;
    effort_levels levels = {.takes_any_word = !trained && renders_with(t, "ZqEffort")};
    for (int i = 0; i < N_EFFORTS; i++)
        if ((!trained || has_word(trained, effort_names[i], " ")) &&
            renders_with(t, effort_names[i]))
            levels.taken |= 1U << i;
    t->input.thinking = THINKING_AUTO;
    return levels;
}

const char *effort_choose(effort_levels levels, const char *source, const char *asked) {
    if (!asked) return NULL;
    int level = 0;
    while (level < N_EFFORTS && strcmp(effort_names[level], asked) != 0) level++;
    // A level of the family's own is a string in its template.
    if (level == N_EFFORTS)
        return levels.takes_any_word || has_word(source, asked, "'\"") ? asked : NULL;
    for (int distance = 0; distance < N_EFFORTS; distance++) {
        int higher = level + distance, lower = level - distance;
        if (higher < N_EFFORTS && levels.taken >> higher & 1) return effort_names[higher];
        if (lower >= 0 && levels.taken >> lower & 1) return effort_names[lower];
    }
    return NULL;
}
