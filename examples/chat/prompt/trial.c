// trial.c: see trial.h.
#include "chat/prompt/trial.h"

enum { TRIAL_STEPS = 1000000, TRIAL_MEMORY = 16 << 20 };

const char *trial_render(trials *t, const char *messages, const char *parameters) {
    static const struct tm some_day = {.tm_year = 125, .tm_mday = 1};
    buffer text = {.heap = t->input.heap};
    buffer_format(&text, "{\"messages\":[%s]", messages);
    if (parameters)
        buffer_format(&text,
                      ",\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"ZqTool\","
                      "\"description\":\"ZqPurpose\",\"parameters\":{\"type\":\"object\",%s}}}]",
                      parameters);
    buffer_add_string(&text, "}");
    infer_error fault = {0};
    json *body = json_parse_buffer(&text, &fault);

    template_input input = t->input;
    input.messages = json_get(body, "messages");
    input.tools = json_get(body, "tools");
    input.now = &some_day;
    if (!input.memory_limit) input.memory_limit = TRIAL_MEMORY;
    if (!input.step_limit) input.step_limit = TRIAL_STEPS;
    chat_prompt_free(&t->earlier);
    t->earlier = t->latest;
    t->latest = (chat_prompt){0};
    bool ok = body && chat_render(&t->latest, t->parsed, NULL, &input, &fault);
    json_free(body);
    t->is_out_of_memory |= fault.code == INFER_ERROR_MEMORY;
    return ok ? t->latest.text.data : "";
}

bool trials_end(trials *t, infer_error *error) {
    chat_prompt_free(&t->latest);
    chat_prompt_free(&t->earlier);
    return !t->is_out_of_memory || FAILURE_MEMORY(error);
}
