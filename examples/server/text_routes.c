// text_routes.c: llama.cpp's /tokenize, /detokenize and /apply-template. Each makes a prompt as a
// request for a reply does, and answers with that prompt instead of running it.
#include "server/answer.h"

#include "common/text.h"

static bool add_id(token_list *tokens, const json *id, const char *field, const infer_model *model,
                   infer_error *error) {
    int64_t number = json_natural(id);
    int n_vocab = infer_model_describe(model)->n_vocab;
    if (number < 0 || number >= n_vocab)
        return BAD_REQUEST(error, "%s has an item that is not a token id below %d", field, n_vocab);
    return tokens_add(tokens, &(infer_token){(infer_token)number}, 1, error);
}

// ---- /tokenize

static bool read_content(request *r, const service *s, infer_error *error) {
    (void)s;
    const json *content = json_get(r->body, "content");
    bool is_set = false;
    return request_read_bool(r->body, "add_special", &is_set, error) &&
           request_read_bool(r->body, "parse_special", &is_set, error) &&
           request_read_bool(r->body, "with_pieces", &is_set, error) &&
           (json_is(content, JSON_STRING) || json_is(content, JSON_ARRAY) ||
            BAD_REQUEST(error, "content must be a string, or a list of strings and token ids"));
}

static bool tokenize_content(token_prompt *p, const request *r, const service *s,
                             infer_error *error) {
    const json *content = json_get(r->body, "content");
    bool is_list = content->type == JSON_ARRAY;
    unsigned flags = 0;
    if (json_bool(json_get(r->body, "add_special"), false)) flags |= INFER_TOKENIZE_BOS;
    if (json_bool(json_get(r->body, "parse_special"), true)) flags |= INFER_TOKENIZE_SPECIAL;
    for (const json *item = is_list ? json_first(content) : content; item;
         item = is_list ? json_next(item) : NULL) {
        bool ok = item->type == JSON_STRING
                      ? tokens_add_text(&p->tokens, s->model, item->text, item->size, flags, error)
                      : add_id(&p->tokens, item, "content", s->model, error);
        if (!ok) return false;
        flags &= ~(unsigned)INFER_TOKENIZE_BOS;
    }
    return true;
}

// A piece that is not whole characters is a list of bytes.
static void write_piece(buffer *out, infer_token token, const infer_model *model) {
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    buffer_format(out, "{\"id\":%d,\"piece\":", token);
    if (utf8_valid_size(text, size) == size)
        json_write_string(out, text, size);
    else
        answer_write_bytes(out, text, size);
    buffer_add_string(out, "}");
}

static void write_tokens(answer *a) {
    const token_list *tokens = &a->prompt->tokens;
    bool has_pieces = json_bool(json_get(a->request->body, "with_pieces"), false);
    buffer_add_string(&a->out, "{\"tokens\":[");
    for (int i = 0; i < tokens->count && !a->out.failed; i++) {
        json_write_comma(&a->out);
        if (has_pieces)
            write_piece(&a->out, tokens->ids[i], a->service->model);
        else
            buffer_format(&a->out, "%d", tokens->ids[i]);
    }
    buffer_add_string(&a->out, "]}");
}

const api llama_tokenize = {
    .read = read_content,
    .make_prompt = tokenize_content,
    .write_whole = write_tokens,
    .write_refusal = openai_write_refusal,
};

// ---- /detokenize

static bool read_tokens(request *r, const service *s, infer_error *error) {
    (void)s;
    return json_is(json_get(r->body, "tokens"), JSON_ARRAY) ||
           BAD_REQUEST(error, "tokens must be a list of token ids");
}

static bool take_tokens(token_prompt *p, const request *r, const service *s, infer_error *error) {
    for (const json *id = json_first(json_get(r->body, "tokens")); id; id = json_next(id))
        if (!add_id(&p->tokens, id, "tokens", s->model, error)) return false;
    return true;
}

static void write_only_member(buffer *out, const char *key, const buffer *text) {
    buffer valid = {.heap = out->heap};
    utf8_add_valid(&valid, text->data, text->size);
    out->failed |= text->failed || valid.failed;
    buffer_format(out, "{\"%s\":", key);
    json_write_string(out, valid.data, valid.size);
    buffer_add_string(out, "}");
    buffer_free(&valid);
}

static void write_content(answer *a) {
    const token_list *tokens = &a->prompt->tokens;
    buffer content = {.heap = a->out.heap};
    for (int i = 0; i < tokens->count; i++) {
        size_t size;
        const char *text = infer_token_text(a->service->model, tokens->ids[i], &size);
        buffer_add(&content, text, size);
    }
    write_only_member(&a->out, "content", &content);
    buffer_free(&content);
}

const api llama_detokenize = {
    .read = read_tokens,
    .make_prompt = take_tokens,
    .write_whole = write_content,
    .write_refusal = openai_write_refusal,
};

// ---- /apply-template

static bool read_chat(request *r, const service *s, infer_error *error) {
    r->wants_prompt_text = true;
    return request_read_chat(r, s, error);
}

static void write_prompt(answer *a) { write_only_member(&a->out, "prompt", &a->prompt->text); }

const api llama_apply_template = {
    .read = read_chat,
    .make_prompt = request_prompt_from_messages,
    .write_whole = write_prompt,
    .write_refusal = openai_write_refusal,
};
