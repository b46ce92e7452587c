// parser.c: takes in a reply, and reads its reasoning, its content and the markers between.
#include "chat/reply/state.h"
#include "common/scan.h"
#include "common/text.h"

#include <string.h>

reply_parser *reply_parser_new(const reply_options *options) {
    reply_parser *p = heap_zeroed(options->heap, 1, sizeof *p);
    if (!p) return NULL;
    p->options = *options;
    p->dialect = options->dialect;
    p->partial = p->input = p->output = p->value = p->key = (buffer){.heap = options->heap};
    p->keys.heap = options->heap;
    p->place = options->in_reasoning ? IN_REASONING : IN_CONTENT;
    if (options->prefill) markdown_add(&p->markdown, options->prefill, strlen(options->prefill));
    return p;
}

void reply_parser_free(reply_parser *parser) {
    if (!parser) return;
    buffer_free(&parser->partial);
    buffer_free(&parser->input);
    buffer_free(&parser->output);
    buffer_free(&parser->value);
    buffer_free(&parser->key);
    key_set_free(&parser->keys);
    heap_free(parser->options.heap, parser);
}

static bool has_failed(const reply_parser *p) {
    return p->partial.failed || p->input.failed || p->output.failed || p->value.failed ||
           p->key.failed || p->keys.failed;
}

// ---- Events

static void flush(reply_parser *p) {
    if (!p->output.size || has_failed(p)) return;
    p->options.hook(p->options.user, p->event, p->output.data, p->output.size);
    p->output.size = 0;
}

void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size) {
    if (p->tentative.is_open) return;
    if (event != p->event) flush(p);
    p->event = event;
    buffer_add(&p->output, text, size);
}

void reply_end_call(reply_parser *p) {
    flush(p);
    if (!has_failed(p) && !p->tentative.is_open)
        p->options.hook(p->options.user, REPLY_CALL_END, "", 0);
    p->summary.n_calls++;
    p->place = AFTER_CALL;
}

void reply_abandon_call(reply_parser *p) {
    if (p->tentative.is_open) {
        tentative_break_off(p);
        return;
    }
    p->summary.has_cut_call = true;
    p->place = IN_CONTENT;
    p->has_text = true;
}

// ---- Steps

bool reply_see(reply_parser *p, const char **at, const char *pattern) {
    if (!pattern || p->is_waiting) return false;
    marker_verdict verdict = marker_match(&p->scan, pattern, *at);
    p->is_waiting = verdict == MARKER_UNDECIDED;
    if (verdict == MARKER_PRESENT) *at = p->scan.after;
    return verdict == MARKER_PRESENT;
}

static void begin_text(reply_parser *p, reply_place place) {
    p->place = place;
    p->has_text = false;
    p->markdown = (markdown){0};
}

// Reads a marker that begins or ends reasoning or a message, unless it is shown as code.
static bool read_divider(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    const char *after = at;
    bool may_open = !p->has_text || d->thinks_anywhere;
    bool may_close = may_open || p->place == IN_REASONING;
    bool opens = may_open && reply_see(p, &after, d->think_open);
    bool closes = !opens && ((may_close && reply_see(p, &after, d->think_close)) ||
                             reply_see(p, &after, d->markup));
    if (!(opens || closes) || (p->has_text && calls_is_in_code(p, at))) return false;
    begin_text(p, opens ? IN_REASONING : IN_CONTENT);
    p->at = after;
    return true;
}

// Within JSON content, the only marker is one that ends the reply.
static bool read_content_close(reply_parser *p) {
    const char *at = p->at;
    if (!reply_see(p, &at, p->dialect->content_close) || !reply_see(p, &at, "!")) return false;
    p->at = at;
    return true;
}

// Whitespace before a marker goes with it.
static void step_text(reply_parser *p) {
    bool is_thinking = p->place == IN_REASONING;
    if (is_thinking || !p->has_text || !p->options.json_content) {
        const char *at = p->at;
        reply_see(p, &at, "~");
        if (calls_begin(p, at) || read_divider(p, at) || p->is_waiting) return;
    } else if (read_content_close(p) || p->is_waiting) {
        return;
    }
    reply_event event = is_thinking ? REPLY_REASONING : REPLY_CONTENT;
    if (p->options.trace) p->options.trace(p->options.trace_user, event, reply_offset(p, p->at));
    char c = reply_plain(p->at++);
    reply_emit(p, event, &c, 1);
    markdown_add(&p->markdown, &c, 1);
    p->has_text = true;
    p->follows_call = false;
}

static void step_after_call(reply_parser *p) {
    if (calls_continue(p)) return;
    const char *at = p->at;
    const char *json_close = p->has_tags ? NULL : p->dialect->json_close;
    const char *closers[] = {
        "~", json_close, "~", p->dialect->call_close, "~", p->dialect->calls_close, "~"};
    for (size_t i = 0; i < LENGTH_OF(closers); i++) reply_see(p, &at, closers[i]);
    if (p->is_waiting) return;
    const char *close = p->dialect->last_close;
    p->is_closed = close && bytes_find(p->at, (size_t)(at - p->at), close, strlen(close));
    p->at = at;
    if (p->tentative.is_open) {
        tentative_after_call(p);
    } else {
        begin_text(p, IN_CONTENT); // so that a late end of the reasoning is dropped
        p->follows_call = true;
    }
}

// ---- The input

// Reads what it can. If the reply was cut, half of a call's marker is not the model's text.
static void read_input(reply_parser *p, bool is_over) {
    buffer_add(&p->input, "", 0);
    if (has_failed(p)) return;
    p->at = reply_text_at(p, p->n_read);
    p->scan = (marker_scan){.end = p->input.data + p->input.size};
    for (p->is_waiting = false; p->at < p->scan.end && !p->is_waiting && !has_failed(p);) {
        p->scan.is_final = is_over && (!p->is_cut || p->place < AFTER_CALL);
        if (p->place >= IN_JSON)
            arguments_step(p);
        else if (p->place == AFTER_CALL)
            step_after_call(p);
        else if (p->tentative.is_open)
            tentative_step(p);
        else
            step_text(p);
    }
    p->n_read = reply_offset(p, p->at);
}

// Reads what was just added, and drops what will not be read again.
static bool read_more(reply_parser *p) {
    read_input(p, false);
    if (has_failed(p)) return false;
    size_t first_kept = p->place >= IN_JSON ? p->call_start : p->n_read;
    if (p->tentative.is_open) first_kept = p->tentative.start;
    size_t n_done = first_kept - p->n_dropped;
    p->n_dropped += n_done;
    p->input.size -= n_done;
    if (n_done) memmove(p->input.data, p->input.data + n_done, p->input.size);
    flush(p);
    return !has_failed(p);
}

// Only valid characters reach the input, and only whole.
static void take_characters(reply_parser *p, size_t size) {
    utf8_add_valid(&p->input, p->partial.data, size);
    p->partial.size -= size;
    if (size) memmove(p->partial.data, p->partial.data + size, p->partial.size);
}

bool reply_parser_feed(reply_parser *parser, const char *bytes, size_t size) {
    buffer_add(&parser->partial, bytes, size);
    take_characters(parser, utf8_whole_size(parser->partial.data, parser->partial.size));
    return read_more(parser);
}

bool reply_parser_feed_marker(reply_parser *parser, const char *text, size_t size) {
    take_characters(parser, parser->partial.size);
    buffer_add_string(&parser->input, MARKER_TOKEN);
    buffer_add(&parser->input, text + 1, size - 1);
    return read_more(parser);
}

bool reply_parser_feed_token(reply_parser *parser, const infer_model *model, infer_token token) {
    if (infer_token_flags(model, token) & INFER_TOKEN_STOP) return true;
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    return dialect_has_token(parser->dialect, token) ? reply_parser_feed_marker(parser, text, size)
                                                     : reply_parser_feed(parser, text, size);
}

size_t reply_parser_offset(const reply_parser *parser) {
    return parser->n_dropped + parser->input.size + parser->partial.size;
}

bool reply_parser_sees_next_turn(const reply_parser *parser, infer_token token) {
    const reply_parser *p = parser;
    if (token != p->dialect->turn_opener || p->place > AFTER_CALL || p->place == IN_REASONING)
        return false;
    markdown_place where = markdown_locate(p->markdown);
    return !where.in_block && !where.in_span;
}

bool reply_parser_is_reasoning(const reply_parser *parser) { return parser->place == IN_REASONING; }

bool reply_parser_is_amid_reasoning(const reply_parser *parser) {
    const reply_parser *p = parser;
    if (p->place != IN_REASONING || p->tentative.is_open || p->partial.size) return false;
    for (size_t i = p->n_read - p->n_dropped; i < p->input.size; i++)
        if (!is_one_of(p->input.data[i], WHITESPACE)) return false;
    return true;
}

// If the reply was cut, half a character is not the model's text, and nothing tells what would have
// followed a tentative call.
bool reply_parser_finish(reply_parser *parser, bool is_cut, reply_summary *summary) {
    reply_parser *p = parser;
    p->is_cut = is_cut;
    if (!is_cut) take_characters(p, p->partial.size);
    for (read_input(p, true); !has_failed(p); read_input(p, true)) {
        if (p->place == BEFORE_KEY && !is_cut) {
            reply_emit(p, REPLY_ARGUMENTS, "}", 1);
            reply_end_call(p);
        }
        if (!p->tentative.is_open) break;
        p->at = p->scan.end;
        tentative_break_off(p);
        p->n_read = reply_offset(p, p->at);
    }
    if (p->place >= IN_JSON && !has_failed(p)) reply_abandon_call(p);
    flush(p);
    *summary = p->summary;
    return !has_failed(p);
}
