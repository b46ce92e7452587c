// listing.c: a model has the fields of OpenAI and Anthropic, and the `status` of llama.cpp's
// router.
#include "router/listing.h"

#include "server/answer.h"

static const char *status_name(const routed_model *m) {
    if (m->state == MODEL_LOADED) return "loaded";
    if (m->state == MODEL_PLANNING || m->state == MODEL_LOADING) return "loading";
    return m->is_asleep ? "sleeping" : "unloaded";
}

static void write_status(buffer *out, const routed_model *m) {
    buffer_format(out, ",\"status\":{\"value\":\"%s\"", status_name(m));
    if (m->state == MODEL_UNLOADED && m->failure.code) {
        buffer_format(out, ",\"failed\":true,\"exit_code\":%d,\"error\":", m->exit_code);
        answer_write_text(out, m->failure.message);
    }
    buffer_add_string(out, "}");
}

// Clients look for the context under each of its names.
void listing_write_model(buffer *out, const routed_model *m) {
    buffer_add_string(out, "{\"id\":");
    answer_write_text(out, m->name);
    buffer_add_string(out, ",\"display_name\":");
    answer_write_text(out, m->name);
    buffer_add_string(out, ",\"object\":\"model\",\"type\":\"model\",\"owned_by\":\"infer\","
                           "\"lifecycle\":\"active\",\"created\":0,"
                           "\"created_at\":\"1970-01-01T00:00:00Z\"");
    if (m->n_ctx)
        buffer_format(out,
                      ",\"context_length\":%d,\"max_model_len\":%d,\"max_input_tokens\":%d,"
                      "\"meta\":{\"n_ctx\":%d}",
                      m->n_ctx, m->n_ctx, m->n_ctx, m->n_ctx);
    write_status(out, m);
    buffer_add_string(out, "}");
}

void listing_write_all(buffer *out, const routed_model *models) {
    buffer_add_string(out, "{\"object\":\"list\",\"has_more\":false,\"data\":[");
    for (const routed_model *m = models; m; m = m->next) {
        json_write_comma(out);
        listing_write_model(out, m);
    }
    buffer_add_string(out, "]}");
}
