// status.c: the bodies of /v1/models, /props and /slots.
#include "server/status.h"

#include "server/answer.h"

#include <inttypes.h>
#include <string.h>

static const char *truth(bool value) { return value ? "true" : "false"; }

static void write_member(buffer *out, const char *key, const char *text) {
    buffer_format(out, ",\"%s\":", key);
    answer_write_text(out, text);
}

// It has the fields of OpenAI, Anthropic and llama.cpp. Clients look for the context under each of
// its names.
void status_write_model(buffer *out, const service *s) {
    const infer_model_info *info = infer_model_describe(s->model);
    buffer_add_string(out, "{\"object\":\"model\",\"type\":\"model\"");
    write_member(out, "id", s->name);
    write_member(out, "display_name", s->name);
    buffer_format(out,
                  ",\"owned_by\":\"infer\",\"lifecycle\":\"active\",\"created\":0,"
                  "\"created_at\":\"1970-01-01T00:00:00Z\",\"context_length\":%d,"
                  "\"max_model_len\":%d,\"max_input_tokens\":%d",
                  info->n_ctx, info->n_ctx, info->n_ctx);
    buffer_format(out,
                  ",\"meta\":{\"n_ctx\":%d,\"n_ctx_train\":%d,\"n_vocab\":%d,\"n_embd\":%d,"
                  "\"n_params\":%" PRIu64 ",\"size\":%" PRIu64 "}}",
                  info->n_ctx, info->n_ctx_train, info->n_vocab, info->n_hidden, info->n_parameters,
                  info->file_bytes);
}

// `max_tokens` is -1 for no limit.
static void write_params(buffer *out, const infer_sampler_options *o, int max_tokens) {
    buffer_format(out,
                  ",\"params\":{\"temperature\":%g,\"top_k\":%d,\"top_p\":%g,\"min_p\":%g,"
                  "\"repeat_last_n\":%d,\"repeat_penalty\":%g,\"presence_penalty\":%g,"
                  "\"frequency_penalty\":%g,\"max_tokens\":%d,\"n_predict\":%d}",
                  o->temperature, o->top_k, o->top_p, o->min_p, o->penalty_window,
                  o->repeat_penalty > 0 ? o->repeat_penalty : 1, o->presence_penalty,
                  o->frequency_penalty, max_tokens, max_tokens);
}

// Clients choose by these what to send. They say what the server takes, which amends the messages
// where the template falls short.
static void write_capabilities(buffer *out, const chat_format *f) {
    const char *has_calls = truth(f->dialect->call_open != NULL);
    bool has_effort = strstr(f->source, "reasoning_effort") != NULL;
    buffer_format(out,
                  ",\"chat_template_caps\":{\"supports_string_content\":true,"
                  "\"supports_typed_content\":true,\"supports_system_role\":true,"
                  "\"supports_tools\":%s,\"supports_tool_calls\":%s,"
                  "\"supports_parallel_tool_calls\":%s,\"supports_reasoning_effort\":%s}",
                  has_calls, has_calls, has_calls, truth(has_effort));
    buffer_add_string(out, ",\"modalities\":{\"vision\":false,\"video\":false,\"audio\":false}");
}

void status_write_props(buffer *out, const service *s) {
    const infer_model_info *info = infer_model_describe(s->model);
    buffer_format(out, "{\"default_generation_settings\":{\"n_ctx\":%d", info->n_ctx);
    write_params(out, &s->defaults.sampling,
                 s->defaults.max_tokens > 0 ? s->defaults.max_tokens : -1);
    buffer_format(out, "},\"total_slots\":%d", info->n_sessions);
    write_member(out, "model_alias", s->name);
    write_member(out, "model_path", s->path);
    write_member(out, "pooling", info->pooling);
    write_member(out, "chat_template", s->format ? s->format->source : "");
    if (s->format) write_capabilities(out, s->format);
    write_member(out, "bos_token", infer_token_text(s->model, info->bos, NULL));
    write_member(out, "eos_token", infer_token_text(s->model, info->eos, NULL));
    write_member(out, "build_info", "infer " INFER_VERSION);
    buffer_format(out,
                  ",\"endpoint_slots\":%s,\"endpoint_metrics\":%s,\"endpoint_props\":false,"
                  "\"is_sleeping\":false}",
                  truth(s->shows_slots), truth(s->shows_metrics));
}

static void write_job(buffer *out, const slot_status *slot) {
    const double *work = slot->work.counts;
    double n_generated = work[WORK_GENERATED];
    buffer_format(out,
                  ",\"id_task\":%" PRIu64 ",\"n_prompt_tokens\":%d,"
                  "\"n_prompt_tokens_processed\":%.0f,\"n_prompt_tokens_cache\":%.0f",
                  slot->job_number, slot->n_prompt, work[WORK_READ], work[WORK_REUSED]);
    write_params(out, &slot->sampling, slot->n_max);
    buffer_format(out,
                  ",\"next_token\":[{\"has_next_token\":%s,\"n_remain\":%.0f,\"n_decoded\":%.0f}]",
                  truth(slot->is_busy), slot->n_max - n_generated, n_generated);
}

int status_write_slots(buffer *out, const service *s) {
    const infer_model_info *info = infer_model_describe(s->model);
    int n_free = 0;
    buffer_add_string(out, "[");
    for (int i = 0; i < info->n_sessions; i++) {
        slot_status slot = scheduler_describe_slot(s->scheduler, i);
        json_write_comma(out);
        buffer_format(out, "{\"id\":%d,\"n_ctx\":%d,\"speculative\":%s,\"is_processing\":%s", i,
                      info->n_ctx, truth(*info->drafters != '\0'), truth(slot.is_busy));
        if (slot.job_number) write_job(out, &slot);
        buffer_add_string(out, "}");
        n_free += !slot.is_busy;
    }
    buffer_add_string(out, "]");
    return n_free;
}
