// gaps.c: renders small conversations whose every part is a marker, and looks for the markers.
#include "chat/prompt/gaps.h"

#include "common/scan.h"

#include <stdio.h>
#include <string.h>

// ---- The trial conversations

#define MESSAGE(role, text) "{\"role\":\"" role "\",\"content\":\"" text "\"}"
#define SYSTEM MESSAGE("system", "ZqSystem")
#define NAMED_USER "{\"role\":\"user\",\"name\":\"ZqName\",\"content\":\"ZqUser\"}"
#define REPLY MESSAGE("assistant", "ZqReply")
#define ENDING MESSAGE("assistant", "ZqEnding") "," MESSAGE("user", "ZqNext")
#define CALL(n)                                                                                    \
    "{\"type\":\"function\",\"id\":\"call0000" #n "\","                                            \
    "\"function\":{\"name\":\"ZqCalled\",\"arguments\":{\"key\":\"ZqValue" #n "\"}}}"
#define RESULT(n)                                                                                  \
    "{\"role\":\"tool\",\"tool_call_id\":\"call0000" #n "\",\"name\":\"ZqCalled\","                \
    "\"content\":\"ZqResult" #n "\"}"
#define CALLS(calls) "{\"role\":\"assistant\",\"content\":\"\",\"tool_calls\":[" calls "]}"
#define ONE_CALL TRIAL_USER "," CALLS(CALL(1)) "," RESULT(1)
#define TWO_CALLS TRIAL_USER "," CALLS(CALL(1) "," CALL(2)) "," RESULT(1) "," RESULT(2)
#define TEXT_AND_CALL                                                                              \
    TRIAL_USER ",{\"role\":\"assistant\",\"content\":\"ZqReply\",\"reasoning_content\":\"Hmm\","   \
               "\"thinking\":\"Hmm\",\"tool_calls\":[" CALL(1) "]}," RESULT(1)

// It is long, because gpt-oss's template shows only those items that are short.
#define MEMBERS                                                                                    \
    "\"properties\":{\"ZqSample_with_a_name_that_is_more_than_fifty_letters_long\":"               \
    "{\"type\":\"string\"}}"

static const struct {
    const char *name, *sample;
    const char *context; // that the sample needs
} keywords[N_KEYWORDS] = {
    [KEYWORD_TYPE] = {"type", NULL, NULL},
    [KEYWORD_DESCRIPTION] = {"description", "\"description\":\"ZqSample\"", ""},
    [KEYWORD_DEFAULT] = {"default", "\"default\":\"ZqSample\"", ""},
    [KEYWORD_ENUM] = {"enum", "\"enum\":[\"ZqSample\"]", ""},
    [KEYWORD_NULLABLE] = {"nullable", "\"nullable\":true", ""},
    [KEYWORD_ITEMS] = {"items", "\"items\":{\"type\":\"string\"}", ""},
    [KEYWORD_PROPERTIES] = {"properties", MEMBERS, ""},
    [KEYWORD_REQUIRED] = {"required", "\"required\":[\"a\"]",
                          ",\"properties\":{\"a\":{\"type\":\"string\"}}"},
};

schema_keyword gaps_keyword(const char *name) {
    schema_keyword k = 0;
    while (k < N_KEYWORDS && strcmp(keywords[k].name, name) != 0) k++;
    return k;
}

// ---- Rendering

static bool shows(trials *t, const char *messages, const char *marker) {
    return strstr(trial_render(t, messages, TRIAL_PARAMETER), marker) != NULL;
}

static bool shows_in_order(trials *t, const char *messages, const char *first, const char *second) {
    const char *found = strstr(trial_render(t, messages, TRIAL_PARAMETER), first);
    return found && strstr(found, second);
}

static size_t common_size(const char *a, const char *b) {
    size_t size = 0;
    while (a[size] && a[size] == b[size]) size++;
    return size;
}

// Copies what stands before a marker. Leaves `opening` empty if that is missing, blank or too long.
static void take_opening(char *opening, const char *text, const char *marker) {
    const char *end = strstr(text, marker);
    size_t size = end ? (size_t)(end - text) : 0;
    if (size < GAPS_MAX_OPENING && strspn(text, " \n") < size)
        snprintf(opening, GAPS_MAX_OPENING, "%.*s", (int)size, text);
}

// ---- Turns

static void try_openings(template_gaps *g, trials *t) {
    t->input.no_generation_prompt = true;
    const char *closed = trial_render(t, TRIAL_USER, TRIAL_PARAMETER);
    t->input.no_generation_prompt = false;
    const char *open = trial_render(t, TRIAL_USER, TRIAL_PARAMETER);
    if (!*closed || !string_starts(open, closed)) return;
    size_t size = strlen(closed);
    char opening[GAPS_MAX_OPENING];
    snprintf(opening, sizeof opening, "%s", open + size);
    if (*opening) {
        g->needs_results =
            !g->drops_calls &&
            !string_ends(trial_render(t, TRIAL_USER "," CALLS(CALL(1)), TRIAL_PARAMETER), opening);
        return;
    }
    const char *answered = trial_render(t, TRIAL_USER "," REPLY, TRIAL_PARAMETER);
    if (string_starts(answered, open)) take_opening(g->reply_opening, answered + size, "ZqReply");
}

// Gemma 4's template ends the first reply's turn, and writes the second outside any.
static bool drops_second_turn(trials *t) {
    const char *first = strstr(trial_render(t, TRIAL_USER "," REPLY "," ENDING, NULL), "ZqReply");
    const char *second = first ? strstr(first, "ZqEnding") : NULL;
    if (!second) return true;
    first += strlen("ZqReply");
    return strncmp(first, second + strlen("ZqEnding"), (size_t)(second - first)) == 0;
}

// ---- Calls

size_t gaps_find_call(const template_gaps *g, const chat_prompt *rendered, size_t at) {
    const char *text = rendered->text.data, *origins = rendered->origins.data;
    size_t size = strlen(g->call_opening);
    for (; size && at < rendered->text.size; at++) {
        const char *found = bytes_find(text + at, rendered->text.size - at, g->call_opening, size);
        if (!found) break;
        at = (size_t)(found - text);
        // The template's instructions may have an example, which goes on in its own words.
        if (origins[at] == ORIGIN_TEMPLATE && origins[at + size] != ORIGIN_TEMPLATE) return at;
    }
    return SIZE_MAX;
}

static int count_calls(const template_gaps *g, trials *t, const char *messages) {
    int count = 0;
    trial_render(t, messages, TRIAL_PARAMETER);
    for (size_t at = 0; (at = gaps_find_call(g, &t->latest, at)) != SIZE_MAX; at++) count++;
    return count;
}

// A reply of text and a reply of a call part where the text belongs. A preamble has a header of its
// own, which the dialect knows.
static bool find_call_opening(template_gaps *g, trials *t, bool has_preamble) {
    const char *text = trial_render(t, TRIAL_USER "," ENDING, TRIAL_PARAMETER);
    const char *call = trial_render(t, ONE_CALL "," ENDING, TRIAL_PARAMETER);
    size_t size = common_size(text, call);
    text += size + strspn(text + size, " \n");
    if (!has_preamble && !string_starts(text, "ZqEnding")) return false;
    take_opening(g->call_opening, call + size, "ZqCalled");
    g->opens_each_call = !g->drops_later_calls && count_calls(g, t, TWO_CALLS) == 2;
    return count_calls(g, t, ONE_CALL) == 1 && count_calls(g, t, ONE_CALL "," ENDING) == 1;
}

// Some templates treat the turn in progress otherwise than a finished one, so both are tried.
static void try_calls(template_gaps *g, trials *t, bool has_preamble) {
    g->drops_calls = !shows(t, ONE_CALL, "ZqValue1") || !shows(t, ONE_CALL "," ENDING, "ZqValue1");
    g->drops_results =
        !shows(t, ONE_CALL, "ZqResult1") || !shows(t, ONE_CALL "," ENDING, "ZqResult1");
    g->drops_later_calls = !shows(t, TWO_CALLS, "ZqValue2") ||
                           (!g->drops_results && !shows(t, TWO_CALLS, "ZqResult2"));
    g->drops_calls |= g->drops_later_calls && g->drops_results; // as text, they can stay together
    g->misplaces_text = !shows_in_order(t, TEXT_AND_CALL, "ZqReply", "ZqValue1") ||
                        !shows_in_order(t, TEXT_AND_CALL "," ENDING, "ZqReply", "ZqValue1");
    if (!g->drops_calls && g->misplaces_text)
        g->drops_calls = !find_call_opening(g, t, has_preamble);
    g->drops_stray_results = !shows(t, TRIAL_USER "," REPLY "," RESULT(1), "ZqResult1");
    if (!g->drops_calls) return;
    g->drops_later_calls = g->misplaces_text = false;
    g->drops_results = g->drops_stray_results;
}

// ---- Tools

// The members of a tool's schema that has another schema at this place.
static const char *render_at(trials *t, schema_place place, const buffer *schema) {
    static const char *const around[N_PLACES][2] = {
        [PLACE_PARAMETER] = {"", ""},
        [PLACE_MEMBER] = {"{\"type\":\"object\",\"properties\":{\"m\":", "}}"},
        [PLACE_ITEM] = {"{\"type\":\"array\",\"items\":", "}"},
    };
    char parameters[512];
    t->is_out_of_memory |= schema->failed;
    snprintf(parameters, sizeof parameters, "\"properties\":{\"p\":%s{%s}%s}", around[place][0],
             schema->failed ? "" : schema->data, around[place][1]);
    return trial_render(t, TRIAL_USER, parameters);
}

static bool shows_keyword(trials *t, schema_place place, schema_kind kind, schema_keyword k) {
    static const char *const types[N_KINDS] = {"string", "array", "object", "integer"};
    if (k == KEYWORD_TYPE) return true;
    buffer schema = {.heap = t->input.heap};
    buffer_format(&schema, "\"type\":\"%s\"%s", types[kind], keywords[k].context);
    const char *without = render_at(t, place, &schema);
    buffer_format(&schema, ",%s", keywords[k].sample);
    const char *with = render_at(t, place, &schema);
    buffer_free(&schema);
    if (strstr(keywords[k].sample, "ZqSample")) return strstr(with, "ZqSample") != NULL;
    return *with && strcmp(with, without) != 0;
}

static bool shows_parameter_named(trials *t, const char *name) {
    char parameters[256];
    snprintf(parameters, sizeof parameters,
             "\"properties\":{\"%s\":{\"type\":\"string\"},\"a\":{\"type\":\"string\"}}", name);
    const char *with = trial_render(t, TRIAL_USER, parameters);
    return *with && strcmp(with, trial_render(t, TRIAL_USER,
                                              "\"properties\":{\"a\":{\"type\":\"string\"}}")) != 0;
}

static void try_tools(template_gaps *g, trials *t) {
    static const char whole[] = "\"$defs\":{\"ZqDefined\":{}},\"properties\":{\"p\":{\"anyOf\":[{"
                                "\"pattern\":\"ZqBranch\"}]}}";
    g->drops_tools = !shows(t, TRIAL_USER, "ZqTool") || !shows(t, TRIAL_USER, "ZqPurpose") ||
                     !shows(t, TRIAL_USER, "ZqParameter");
    if (g->drops_tools) return;
    for (schema_keyword k = 0; k < N_KEYWORDS; k++)
        if (!shows_parameter_named(t, keywords[k].name)) g->dropped_names |= 1U << k;
    const char *text = trial_render(t, TRIAL_USER, whole);
    g->drops_schema = g->dropped_names || !strstr(text, "ZqDefined") || !strstr(text, "ZqBranch");
    if (!g->drops_schema) return;
    for (schema_place place = 0; place < N_PLACES; place++)
        for (schema_kind kind = 0; kind < N_KINDS; kind++)
            for (schema_keyword k = 0; k < N_KEYWORDS; k++)
                if (shows_keyword(t, place, kind, k)) g->shown[place][kind] |= 1U << k;
}

// Some templates put the system text into the last message, if that is the user's.
static bool drops_system(const template_gaps *g, trials *t) {
    if (!strstr(trial_render(t, SYSTEM "," TRIAL_USER, NULL), "ZqSystem")) return true;
    if (!g->drops_tools && !shows(t, SYSTEM "," TRIAL_USER, "ZqSystem")) return true;
    return !g->drops_calls && !g->drops_results && !shows(t, SYSTEM "," ONE_CALL, "ZqSystem");
}

static void try_users(template_gaps *g, trials *t) {
    const char *first =
        strstr(trial_render(t, TRIAL_USER "," MESSAGE("user", "ZqNext"), NULL), "ZqUser");
    g->drops_second_user = !first || !strstr(first, "ZqNext");
    g->drops_names = !strstr(trial_render(t, NAMED_USER, NULL), "ZqName");
    g->needs_user_first =
        !shows(t, REPLY, "ZqReply") || (!g->drops_calls && !shows(t, CALLS(CALL(1)), "ZqValue1"));
}

template_gaps gaps_find(trials *t, bool has_preamble) {
    template_gaps g = {0};
    if (!strstr(trial_render(t, TRIAL_USER, NULL), "ZqUser")) {
        t->input.wants_tool_list = true;
        g.needs_tool_list = strstr(trial_render(t, TRIAL_USER, NULL), "ZqUser") != NULL;
        if (!g.needs_tool_list) return g; // the trials can tell nothing
    }
    try_tools(&g, t);
    try_calls(&g, t, has_preamble);
    try_openings(&g, t);
    try_users(&g, t);
    g.drops_second_turn = drops_second_turn(t);
    g.drops_system = drops_system(&g, t);
    return g;
}
