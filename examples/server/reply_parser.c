// reply_parser.c: reads reasoning, content and the markers around calls.
#include "common/text.h"
#include "server/reply_state.h"
#include "server/schema.h"

#include <stdlib.h>
#include <string.h>

reply_parser *reply_parser_new(const reply_options *options) {
    reply_parser *p = calloc(1, sizeof *p);
    if (!p) return NULL;
    p->options = *options;
    p->dialect = options->dialect;
    p->place = options->in_reasoning ? IN_REASONING : IN_CONTENT;
    return p;
}

void reply_parser_free(reply_parser *parser) {
    if (!parser) return;
    buffer_free(&parser->partial);
    buffer_free(&parser->input);
    buffer_free(&parser->output);
    buffer_free(&parser->value);
    free(parser);
}

static bool has_failed(const reply_parser *p) {
    return p->partial.failed || p->input.failed || p->output.failed || p->value.failed;
}

// ---- Events

static void flush(reply_parser *p) {
    if (!p->output.size || has_failed(p)) return;
    p->options.hook(p->options.user, p->event, p->output.data, p->output.size);
    p->output.size = 0;
}

void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size) {
    if (event != p->event) flush(p);
    p->event = event;
    buffer_add(&p->output, text, size);
}

void reply_end_call(reply_parser *p) {
    flush(p);
    if (!has_failed(p)) p->options.hook(p->options.user, REPLY_CALL_END, "", 0);
    p->summary.n_calls++;
    p->place = AFTER_CALL;
}

void reply_abandon_call(reply_parser *p) {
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

// A tool that was not declared is still called, so that the client can tell the model. In
// reasoning, that is more likely to be an example.
static bool start_call(reply_parser *p, const char *at) {
    if (!json_first(p->options.tools) || p->summary.has_cut_call) return false;
    if (reply_see(p, &at, p->dialect->calls_open)) reply_see(p, &at, "~");
    if (!reply_see(p, &at, p->dialect->call_open)) return false;
    const char *name = p->scan.name;
    size_t size = p->scan.name_size;
    const json *tool = tool_find(p->options.tools, name, size);
    if (!tool && (p->place == IN_REASONING || !marker_is_word(name, size))) return false;
    reply_emit(p, REPLY_CALL_START, name, size);
    p->at = at;
    p->schema = tool_parameters(tool);
    arguments_begin(p);
    return true;
}

// Whitespace before a marker goes with it.
static void step_text(reply_parser *p) {
    const chat_dialect *d = p->dialect;
    const char *at = p->at;
    reply_see(p, &at, "~");
    if (start_call(p, at)) return;
    bool may_switch = !p->has_text || d->thinks_anywhere, is_thinking = p->place == IN_REASONING;
    if (may_switch && reply_see(p, &at, d->think_open)) {
        p->place = IN_REASONING;
    } else if (((may_switch || is_thinking) && reply_see(p, &at, d->think_close)) ||
               reply_see(p, &at, d->markup)) {
        p->place = IN_CONTENT;
        p->has_text = false;
    } else if (!p->is_waiting) {
        reply_emit(p, is_thinking ? REPLY_REASONING : REPLY_CONTENT, p->at, 1);
        p->has_text = true;
        at = p->at + 1;
    }
    if (!p->is_waiting) p->at = at;
}

static void step_after_call(reply_parser *p) {
    const char *at = p->at;
    const char *closers[] = {"~", p->dialect->call_close, "~", p->dialect->calls_close, "~"};
    for (size_t i = 0; i < LENGTH_OF(closers); i++) reply_see(p, &at, closers[i]);
    if (p->is_waiting) return;
    p->at = at;
    p->place = IN_CONTENT;
    p->has_text = false; // so that a late end of the reasoning is dropped
}

// Reads what it can of the input, and keeps the rest.
static void read_input(reply_parser *p, bool is_final) {
    buffer_add(&p->input, "", 0);
    if (has_failed(p)) return;
    p->at = p->input.data;
    p->scan = (marker_scan){.end = p->at + p->input.size, .is_final = is_final};
    for (p->is_waiting = false; p->at < p->scan.end && !p->is_waiting && !has_failed(p);) {
        if (p->place >= IN_JSON)
            arguments_step(p);
        else if (p->place == AFTER_CALL)
            step_after_call(p);
        else
            step_text(p);
    }
    p->input.size = (size_t)(p->scan.end - p->at);
    memmove(p->input.data, p->at, p->input.size);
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
    read_input(parser, false);
    flush(parser);
    return !has_failed(parser);
}

// If the reply was cut, half a character or half of a call's marker is not the model's text.
bool reply_parser_finish(reply_parser *parser, bool is_cut, reply_summary *summary) {
    reply_parser *p = parser;
    if (!is_cut) take_characters(p, p->partial.size);
    read_input(p, !is_cut || p->place < AFTER_CALL);
    if (p->place == BEFORE_KEY && !is_cut) {
        reply_emit(p, REPLY_ARGUMENTS, "}", 1);
        reply_end_call(p);
    }
    if (p->place >= IN_JSON) reply_abandon_call(p);
    flush(p);
    *summary = p->summary;
    return !has_failed(p);
}
