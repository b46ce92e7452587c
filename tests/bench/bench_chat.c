// bench_chat [TEMPLATE.jinja...]: the CPU time to add a conversation's messages and to make its
// prompt, at two lengths. The chat's context is tiny, so the prompt is refused once it has been
// made.
#include "chat/infer_chat.h"
#include "common/json.h"
#include "models.h"

#include <time.h>

enum { MESSAGES_IN_TURN = 4, N_RUNS = 5 };

static const char turn[] =
    "[{\"role\": \"user\", \"content\": \"What is in the file?\"},"
    "{\"role\": \"assistant\", \"reasoning_content\": \"I must look.\", \"tool_calls\": [{\"id\": "
    "\"a\", \"function\": {\"name\": \"read\", \"arguments\": {\"path\": \"a.c\"}}}]},"
    "{\"role\": \"tool\", \"tool_call_id\": \"a\", \"content\": \"int main(void) {}\"},"
    "{\"role\": \"assistant\", \"content\": \"An empty program.\"}]";

static double milliseconds_for(infer_model *model, const char *settings, int n_messages) {
    infer_error error = {0};
    infer_chat *chat =
        model_expect(infer_chat_new(model, &(infer_chat_options){.n_ctx = 64}, &error), &error);
    bool ok = infer_chat_configure(chat, settings, &error);
    clock_t start = clock();
    for (int i = 0; ok && i < n_messages; i += MESSAGES_IN_TURN)
        ok = infer_chat_add_json(chat, turn, &error);
    if (ok && infer_chat_add(chat, "user", "Thanks.", &error)) infer_chat_next(chat, &error);
    double milliseconds = 1e3 * (double)(clock() - start) / CLOCKS_PER_SEC;
    infer_chat_free(chat);
    if (!strstr(error.message, "tokens > 63 maximum")) model_expect(NULL, &error);
    return milliseconds;
}

static void measure(infer_model *model, const char *path) {
    size_t size;
    char *source = check_read_file(path, &size);
    if (!source) model_expect(NULL, &(infer_error){INFER_ERROR_ARGUMENT, "cannot read a template"});
    buffer settings = {0};
    buffer_add_string(&settings, "{\"chat_template\":");
    json_write_string(&settings, source, size);
    buffer_add_string(&settings, "}");
    double few = INFINITY, many = INFINITY;
    for (int run = 0; run < N_RUNS; run++) {
        few = fmin(few, milliseconds_for(model, settings.data, 2000));
        many = fmin(many, milliseconds_for(model, settings.data, 20000));
    }
    printf("%8.1f %8.1f %6.1f  %s\n", few, many, many / few, path);
    buffer_free(&settings);
    free(source);
}

int main(int argc, char **argv) {
    // Messages that outnumber the model's context would be refused without being rendered.
    infer_model_options options = {.n_threads = 1, .n_ctx = 32768};
    infer_model *model = model_open("models/bundled.gguf", options);
    printf("   2,000   20,000  ratio  (messages; the least ms of %d runs)\n", N_RUNS);
    if (argc < 2) measure(model, FIXTURES "tools.jinja");
    for (int i = 1; i < argc; i++) measure(model, argv[i]);
    infer_model_free(model);
    return 0;
}
