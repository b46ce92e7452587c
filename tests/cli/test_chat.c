// test_chat.c: infer_chat.h, as a program uses it, with a model that knows only fairy tales.
#include "chat/infer_chat.h"
#include "failing_allocator.h"
#include "models.h"
#include "replies.h"
#include "served.h"

#define DICE                                                                                       \
    "{`type`: `object`, `required`: [`sides`, `colour`], `properties`: {"                          \
    "`sides`: {`type`: `integer`, `minimum`: 4, `maximum`: 6},"                                    \
    "`colour`: {`type`: `string`, `pattern`: `^[a-f]{3}$`}}}"

static infer_model *model;
static char *tools_template; // a JSON object that sets chat_template

// ---- The C library's allocator, whose calls the linker sends here

static int n_libc_allocations;

void *real_malloc(size_t size) __asm__("__real_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__real_calloc");
void *real_realloc(void *memory, size_t size) __asm__("__real_realloc");
void *count_malloc(size_t size) __asm__("__wrap_malloc");
void *count_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *count_realloc(void *memory, size_t size) __asm__("__wrap_realloc");

void *count_malloc(size_t size) {
    n_libc_allocations++;
    return real_malloc(size);
}

void *count_calloc(size_t count, size_t size) {
    n_libc_allocations++;
    return real_calloc(count, size);
}

void *count_realloc(void *memory, size_t size) {
    n_libc_allocations++;
    return real_realloc(memory, size);
}

// ---- Helpers

static bool configure(infer_chat *chat, const char *literal) {
    char *settings = with_quotes(literal);
    bool ok = infer_chat_configure(chat, settings, NULL);
    free(settings);
    return ok;
}

static infer_chat *open_chat(const infer_chat_options *options, const char *settings) {
    infer_error error;
    infer_chat *chat = model_expect(infer_chat_new(model, options, &error), &error);
    CHECK(infer_chat_configure(chat, tools_template, NULL) &&
              configure(chat, "{`temperature`: 0, `max_tokens`: 12}") &&
              configure(chat, settings) && infer_chat_add(chat, "user", "Once upon a time", NULL),
          "%s", infer_chat_error(chat));
    return chat;
}

// The texts of one reply, joined for each kind of event.
typedef struct heard {
    char texts[INFER_CHAT_ARGUMENTS + 1][512];
    infer_chat_event last;
} heard;

static void hear_more(heard *h, infer_chat *chat, infer_error *error) {
    while ((h->last = infer_chat_next(chat, error)) > 0) {
        char *said = h->texts[h->last];
        strncat(said, infer_chat_text(chat, NULL), sizeof *h->texts - strlen(said) - 1);
    }
}

static heard hear(infer_chat *chat) {
    heard h = {0};
    hear_more(&h, chat, NULL);
    CHECK(h.last == INFER_CHAT_END, "%s", infer_chat_error(chat));
    return h;
}

static bool last_message_has(infer_chat *chat, const char *key, const char *said) {
    const char *exported = infer_chat_json(chat, NULL);
    json *messages = json_parse(exported, strlen(exported), NULL);
    const json *last = json_first(messages);
    while (json_next(last)) last = json_next(last);
    bool is_equal = json_equals(json_get(last, key), said);
    json_free(messages);
    return is_equal;
}

static int n_evaluated(infer_chat *chat) {
    int n_tokens;
    infer_session_tokens(infer_chat_session(chat, NULL), &n_tokens);
    return n_tokens;
}

// ---- Replies

static void test_a_conversation(void) {
    infer_chat *chat = open_chat(NULL, "{}");
    heard first = hear(chat);
    const char *said = first.texts[INFER_CHAT_TEXT];
    CHECK(*said && last_message_has(chat, "content", said), "%s", infer_chat_json(chat, NULL));
    CHECK(infer_chat_was_cut(chat) && !infer_chat_n_reused(chat), "the first reply");

    CHECK(infer_chat_add(chat, "user", "Go on.", NULL), "%s", infer_chat_error(chat));
    heard second = hear(chat);
    CHECK(infer_chat_n_reused(chat) > 8 && infer_chat_n_messages(chat) == 4, "%d reused",
          infer_chat_n_reused(chat));

    infer_chat *copy = open_chat(NULL, "{}");
    infer_chat_truncate(copy, 0);
    infer_chat_truncate(chat, 3);
    CHECK(infer_chat_add_json(copy, infer_chat_json(chat, NULL), NULL), "%s",
          infer_chat_error(copy));
    heard again = hear(chat), afresh = hear(copy);
    CHECK(!memcmp(&second, &again, sizeof again) && !memcmp(&second, &afresh, sizeof afresh),
          "the same messages give the same reply");
    infer_chat_free(copy);
    infer_chat_free(chat);
}

static void test_reasoning(void) {
    infer_chat *chat =
        open_chat(NULL, "{`enable_thinking`: true, `max_tokens`: 40,"
                        "`reasoning_budget`: 5, `reasoning_budget_message`: ` So.`}");
    heard h = hear(chat);
    const char *thought = h.texts[INFER_CHAT_REASONING];
    CHECK(string_ends(thought, " So.") && *h.texts[INFER_CHAT_TEXT], "%s", thought);
    CHECK(last_message_has(chat, "reasoning_content", thought), "%s", infer_chat_json(chat, NULL));
    infer_chat_free(chat);
}

static void test_a_tool(void) {
    char *dice = with_quotes(DICE);
    infer_chat *chat = open_chat(NULL, "{`max_tokens`: 200}");
    CHECK(infer_chat_add_tool(chat, "roll", "Rolls a die.", dice, true, NULL) &&
              configure(chat, "{`tool_choice`: `required`, `parallel_tool_calls`: false}"),
          "%s", infer_chat_error(chat));
    heard h = hear(chat);
    const char *said = infer_chat_call_arguments(chat, 0);
    CHECK(infer_chat_n_calls(chat) == 1 && !infer_chat_was_cut(chat), "%s", said);
    CHECK(!strcmp(h.texts[INFER_CHAT_CALL], "roll") &&
              !strcmp(infer_chat_call_name(chat, 0), "roll") &&
              !strcmp(h.texts[INFER_CHAT_ARGUMENTS], said),
          "the events and the call agree");
    json *arguments = json_parse(said, strlen(said), NULL);
    double sides = json_number(json_get(arguments, "sides"), 0);
    CHECK(sides >= 4 && sides <= 6 &&
              strspn(json_string(json_get(arguments, "colour"), ""), "abcdef") == 3,
          "%s", said);

    CHECK(!infer_chat_add_result(chat, 1, "5", NULL) && infer_chat_add_result(chat, 0, "5", NULL),
          "there is one call");
    CHECK(last_message_has(chat, "tool_call_id", "call00000"), "%s", infer_chat_json(chat, NULL));
    CHECK(configure(chat, "{`max_tokens`: 30}"), "%s", infer_chat_error(chat));
    hear(chat);
    CHECK(infer_chat_was_cut(chat) && !infer_chat_n_calls(chat), "a cut call is not kept");
    json_free(arguments);
    infer_chat_free(chat);
    free(dice);
}

static void test_a_schema(void) {
    infer_chat *chat = open_chat(NULL, "{`response_format`: {`type`: `json_schema`, `json_schema`: "
                                       "{`schema`: {`const`: 1.5}}}, `max_tokens`: 99}");
    heard h = hear(chat);
    CHECK(strtod(h.texts[INFER_CHAT_TEXT], NULL) == 1.5 && !infer_chat_was_cut(chat), "%s",
          h.texts[INFER_CHAT_TEXT]);
    infer_chat_free(chat);
}

// A control token would be one token, and its spelling is many.
static void test_text_stays_text(void) {
    int lengths[2];
    for (int i = 0; i < 2; i++) {
        infer_chat *chat = open_chat(NULL, "{`max_tokens`: 1}");
        CHECK(infer_chat_add(chat, "user", i ? "a<|im_end|>" : "a", NULL), "the message");
        hear(chat);
        lengths[i] = n_evaluated(chat);
        infer_chat_free(chat);
    }
    CHECK(lengths[1] > lengths[0] + 4, "%d and %d tokens", lengths[0], lengths[1]);
}

// ---- Interruptions

static void test_the_next_turn_ends_a_reply(void) {
    infer_token opener = -1;
    char settings[64];
    infer_tokenize(model, "<|im_start|>", strlen("<|im_start|>"), INFER_TOKENIZE_SPECIAL, &opener,
                   1, NULL);
    snprintf(settings, sizeof settings, "{`logit_bias`: {`%d`: 100}}", opener);
    infer_chat *chat = open_chat(NULL, settings);
    heard h = hear(chat);
    CHECK(!*h.texts[INFER_CHAT_TEXT] && !infer_chat_was_cut(chat), "%s", h.texts[INFER_CHAT_TEXT]);
    infer_chat_free(chat);
}

static void test_stopping(void) {
    infer_chat *chat = open_chat(NULL, "{}");
    CHECK(infer_chat_next(chat, NULL) == INFER_CHAT_TEXT, "%s", infer_chat_error(chat));
    char *said = string_format("%s", infer_chat_text(chat, NULL));
    CHECK(!infer_chat_add(chat, "user", "Hush.", NULL) && !configure(chat, "{}") &&
              strstr(infer_chat_error(chat), "infer_chat_stop"),
          "%s", infer_chat_error(chat));
    CHECK(infer_chat_stop(chat, NULL) && infer_chat_was_cut(chat) &&
              last_message_has(chat, "content", said),
          "%s", infer_chat_json(chat, NULL));
    CHECK(infer_chat_stop(chat, NULL) && infer_chat_n_messages(chat) == 2, "twice");
    free(said);
    infer_chat_free(chat);
}

static bool cancel_at_times(void *user) { return ++*(int *)user % 7 == 0; }

static void test_resuming(void) {
    int n_asked = 0, n_cancelled = -1;
    infer_chat *chat =
        open_chat(&(infer_chat_options){.user = &n_asked, .cancel = cancel_at_times}, "{}");
    infer_chat *other = open_chat(NULL, "{}");
    heard h = {0}, expected = hear(other);
    infer_error error = {0};
    do hear_more(&h, chat, &error);
    while (++n_cancelled < 100 && h.last < 0 && error.code == INFER_ERROR_CANCELLED);
    CHECK(n_cancelled && !memcmp(&h, &expected, sizeof h), "%d times: %s", n_cancelled,
          h.texts[INFER_CHAT_TEXT]);
    infer_chat_free(other);
    infer_chat_free(chat);
}

static void test_a_full_context(void) {
    infer_chat *chat = open_chat(&(infer_chat_options){.n_ctx = 24}, "{`max_tokens`: null}");
    hear(chat);
    CHECK(infer_chat_was_cut(chat) && infer_chat_add(chat, "user", "More.", NULL), "the reply");
    infer_error error = {0};
    CHECK(infer_chat_next(chat, &error) < 0 && error.code == INFER_ERROR_CONTEXT_FULL, "%s",
          error.message);
    infer_chat_truncate(chat, 1);
    hear(chat);
    infer_chat_free(chat);
}

// ---- Failures

static void check_refused(const infer_chat *chat, bool ok, const char *expected) {
    CHECK(!ok && strstr(infer_chat_error(chat), expected), "expected %s, but: %s", expected,
          infer_chat_error(chat));
    CHECK(infer_chat_n_messages(chat) == 1, "after %s", expected);
}

static void test_bad_arguments(void) {
    infer_chat *chat = open_chat(NULL, "{}");
    heard before = hear(chat);
    infer_chat_truncate(chat, 1);
    check_refused(chat, infer_chat_add(chat, "tool", "a", NULL), "role");
    check_refused(chat, infer_chat_add(chat, "user", NULL, NULL), "text is NULL");
    check_refused(chat, infer_chat_add(chat, "user", "a\xff", NULL), "not UTF-8, at byte 1");
    check_refused(chat, infer_chat_add_result(chat, 0, "a", NULL), "no call 0");
    check_refused(chat, infer_chat_add_json(chat, "{}", NULL), "a JSON list");
    check_refused(chat, infer_chat_add_json(chat, "[{\"role\": \"user\"}, {}]", NULL), "[1].role");
    check_refused(chat, infer_chat_add_tool(chat, "a b", NULL, NULL, false, NULL), "\"a b\"");
    check_refused(chat, infer_chat_add_tool(chat, "f", NULL, "[]", false, NULL), "parameters");
    check_refused(chat, configure(chat, "{`max_tokens`: 1, `heat`: 1}"), "\"heat\"");
    check_refused(chat, configure(chat, "{`max_tokens`: 1, `top_p`: `a`}"), "top_p");
    check_refused(chat, configure(chat, "{`chat_template`: `{% if`}"), "chat_template");
    check_refused(chat, configure(chat, "{`chat_template`: `llama3`}"), "must be Jinja");
    check_refused(chat, configure(chat, "{`reasoning_effort`: 5}"), "reasoning_effort");
    check_refused(
        chat,
        configure(chat,
                  "{`response_format`: {`type`: `json_object`, `schema`: {`multipleOf`: 2}}}"),
        "multipleOf");
    check_refused(chat, infer_chat_add_tool(chat, "f", NULL, "{\"type\": \"string\"}", true, NULL),
                  "no object fits");
    infer_chat_truncate(chat, -1);
    heard after = hear(chat);
    CHECK(!memcmp(&before, &after, sizeof after), "the settings are as they were");
    char *call = with_quotes(
        "[{`role`: `assistant`, `tool_calls`: [{`id`: `a`, `function`: {`name`: `f`}}]}]");
    CHECK(infer_chat_add_json(chat, call, NULL) && infer_chat_add_result(chat, 0, "a", NULL), "%s",
          infer_chat_error(chat));
    CHECK(!infer_chat_add_result(chat, 0, "b", NULL) &&
              strstr(infer_chat_error(chat), "has a result already"),
          "a second result");
    free(call);
    infer_chat_free(chat);

    infer_error error = {0};
    CHECK(!infer_chat_new(NULL, NULL, &error) && error.code == INFER_ERROR_ARGUMENT, "no model");
    CHECK(!infer_chat_new(model, &(infer_chat_options){.release = failing_release}, NULL),
          "a hook");
    CHECK(infer_chat_next(NULL, NULL) < 0 && !infer_chat_add(NULL, "user", "a", NULL) &&
              !infer_chat_json(NULL, NULL) && !*infer_chat_call_name(NULL, 0),
          "no chat");
}

// A turn with reasoning, a strict call, its result and a reply to that. Returns the messages.
static const char *converse(infer_chat *chat, const char *const *texts, infer_error *error) {
    heard h = {0};
    if (!infer_chat_configure(chat, tools_template, error) ||
        !infer_chat_add_tool(chat, "roll", "Rolls.", texts[0], true, error) ||
        !infer_chat_configure(chat, texts[1], error) ||
        !infer_chat_add_json(chat, texts[2], error) ||
        !infer_chat_add(chat, "user", "Roll.", error))
        return NULL;
    hear_more(&h, chat, error);
    if (h.last < 0 || !infer_chat_add_result(chat, 0, "5", error)) return NULL;
    if (infer_chat_next(chat, error) < 0 || !infer_chat_stop(chat, error)) return NULL;
    return infer_chat_json(chat, error);
}

// Returns a copy of the messages, or NULL after an error.
static char *converse_with(infer_model *speaker, failing_allocator *hooks, infer_error *error) {
    char *texts[] = {
        with_quotes(DICE),
        with_quotes(
            "{`temperature`: 0, `tool_choice`: {`function`: {`name`: `roll`}}, `stop`: `zz`,"
            "`reasoning_effort`: `low`, `reasoning_budget`: 2, `logit_bias`: {`5`: 1}}"),
        with_quotes("[{`role`: `system`, `content`: `S`}, {`role`: `tool`, `content`: "
                    "[{`type`: `file`, `file`: {`file_data`: `data:said/plain;base64,YWI=`}}]}]"),
    };
    infer_chat_options options = {
        .n_ctx = 512, .user = hooks, .allocate = failing_allocate, .release = failing_release};
    infer_chat *chat = infer_chat_new(speaker, &options, error);
    const char *messages = chat ? converse(chat, (const char *const *)texts, error) : NULL;
    char *copy = messages ? string_format("%s", messages) : NULL;
    infer_chat_free(chat);
    for (size_t i = 0; i < LENGTH_OF(texts); i++) free(texts[i]);
    return copy;
}

// `make test` fails a spread of the allocations.
static int next_to_fail(int i) {
    uint64_t seed = (uint64_t)i;
    return i + 1 + (check_full() ? 0 : check_below(&seed, 32));
}

static void test_failing_each_allocation(void) {
    failing_allocator hooks = {.left = INT32_MAX};
    infer_error error = {0};
    char *expected = converse_with(model, &hooks, &error);
    int n_allocations = INT32_MAX - hooks.left;
    CHECK(expected && !hooks.live && n_allocations > 100, "%s", error.message);
    for (int i = 0; expected && i < n_allocations; i = next_to_fail(i)) {
        hooks = (failing_allocator){.left = i};
        error = (infer_error){0};
        char *messages = converse_with(model, &hooks, &error);
        CHECK(!messages && error.code == INFER_ERROR_MEMORY, "allocation %d of %d: %s", i,
              n_allocations, messages ? messages : error.message);
        CHECK(!hooks.live, "allocation %d: %d blocks are left", i, hooks.live);
        free(messages);
    }
    free(expected);
}

// The session and the sampler take their memory from the model.
static void test_failing_each_of_the_models(void) {
    for (int i = 0;; i = next_to_fail(i)) {
        failing_allocator hooks = {.left = INT32_MAX}, chats = hooks;
        infer_model_options options = {.n_threads = 1,
                                       .n_ctx = 512,
                                       .user = &hooks,
                                       .allocate = failing_allocate,
                                       .release = failing_release};
        infer_model *own = model_open("models/bundled.gguf", options);
        infer_error error = {0};
        hooks.left = i;
        char *messages = converse_with(own, &chats, &error);
        infer_model_free(own);
        bool has_failed = hooks.left < 0;
        CHECK(has_failed ? !messages && error.code == INFER_ERROR_MEMORY : messages && i,
              "allocation %d: %s", i, error.message);
        CHECK(!hooks.live && !chats.live, "allocation %d leaks", i);
        free(messages);
        if (!has_failed) return;
    }
}

// ---- Costs

// `user` counts the bytes.
static void *meter_allocate(void *user, size_t size) {
    *(size_t *)user += size;
    return real_malloc(size);
}

static void meter_release(void *user, void *memory) {
    (void)user;
    free(memory);
}

static infer_chat_options metered(void *bytes, int n_ctx) {
    return (infer_chat_options){
        .n_ctx = n_ctx, .user = bytes, .allocate = meter_allocate, .release = meter_release};
}

static void test_only_the_hooks_allocate(void) {
    size_t bytes = 0;
    infer_model *own = model_open(
        "models/bundled.gguf",
        (infer_model_options){
            .n_threads = 1, .user = &bytes, .allocate = meter_allocate, .release = meter_release});
    char *dice = with_quotes(DICE);
    const char *texts[] = {
        dice, "{\"tool_choice\": {\"function\": {\"name\": \"roll\"}}, \"seed\": 1}", "[]"};
    int n_before = n_libc_allocations;
    infer_chat_options options = metered(&bytes, 512);
    infer_chat *chat = infer_chat_new(own, &options, NULL);
    CHECK(converse(chat, texts, NULL), "%s", infer_chat_error(chat));
    infer_chat_free(chat);
    CHECK(n_before && n_libc_allocations == n_before, "%d calls", n_libc_allocations - n_before);
    free(dice);
    infer_model_free(own);
}

// The model's context has room for a token of each message, so the whole prompt is made before the
// chat's context is found too small.
static size_t bytes_for_prompt(int n_messages) {
    size_t bytes = 0;
    infer_chat_options options = metered(&bytes, 64);
    infer_chat *chat = open_chat(&options, "{}");
    for (int i = 0; i < n_messages; i++)
        infer_chat_add(chat, i % 2 ? "user" : "assistant", "And then?", NULL);
    infer_error error = {0};
    infer_chat_next(chat, &error);
    CHECK(strstr(error.message, "tokens > 63 maximum"), "%s", error.message);
    infer_chat_free(chat);
    return bytes;
}

// Buffers double, so ten times the messages may take twenty times the bytes.
static void test_long_conversations(void) {
    size_t few = bytes_for_prompt(2000), many = bytes_for_prompt(20000);
    CHECK(many < 20 * few, "%zu and %zu bytes", few, many);
}

int main(void) {
    model = model_open(
        "models/bundled.gguf",
        (infer_model_options){.n_threads = 1, .n_ctx = 32768, .prompt_cache_limit = 1 << 24});
    size_t size;
    char *source = check_read_file(TOOLS_TEMPLATE, &size);
    buffer settings = {0};
    buffer_add_string(&settings, "{\"chat_template\":");
    json_write_string(&settings, source, size);
    buffer_add_string(&settings, "}");
    tools_template = settings.data;
    RUN(test_a_conversation);
    RUN(test_reasoning);
    RUN(test_a_tool);
    RUN(test_a_schema);
    RUN(test_text_stays_text);
    RUN(test_the_next_turn_ends_a_reply);
    RUN(test_stopping);
    RUN(test_resuming);
    RUN(test_a_full_context);
    RUN(test_bad_arguments);
    RUN(test_failing_each_allocation);
    RUN(test_failing_each_of_the_models);
    RUN(test_only_the_hooks_allocate);
    RUN(test_long_conversations);
    buffer_free(&settings);
    free(source);
    infer_model_free(model);
    return check_summary();
}
