// reply_calls.c: tells calls from text that only shows one. A call in reasoning, in Markdown's code
// or without its opener goes on trial: it counts only if nothing but further calls follows it.
#include "server/reply_state.h"
#include "server/schema.h"

#include <string.h>

// ---- Openings

static call_opening see_opening(reply_parser *p, const chat_dialect *d, const char **at) {
    const char *next = *at;
    bool has_calls_open = reply_see(p, &next, d->calls_open);
    if (has_calls_open) reply_see(p, &next, "~");
    bool is_proper = reply_see(p, &next, d->call_open);
    if (!is_proper && !reply_see(p, &next, d->loose_open)) return OPENING_NONE;
    *at = next;
    bool lacks_calls_open = d->calls_open && d->last_close && !has_calls_open;
    return is_proper && !lacks_calls_open ? OPENING_PROPER : OPENING_LOOSE;
}

call_opening calls_see_opening(reply_parser *p, const char **at) {
    return see_opening(p, p->dialect, at);
}

static bool is_plausible_name(const char *name, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (!marker_is_word(name + i, 1) && !is_one_of(name[i], ":/")) return false;
    return true;
}

// Whether the name that was just seen can be called. A tool that was not declared is still called,
// so that the client can tell the model. In reasoning, that is more likely to be an example.
static bool is_callable(const reply_parser *p) {
    return tool_find(p->options.tools, p->scan.name, p->scan.name_size) ||
           (p->place != IN_REASONING && is_plausible_name(p->scan.name, p->scan.name_size));
}

static void start_call(reply_parser *p, const char *arguments) {
    reply_emit(p, REPLY_CALL_START, p->scan.name, p->scan.name_size);
    p->schema = tool_parameters(tool_find(p->options.tools, p->scan.name, p->scan.name_size));
    p->trial.inner_opening = 0;
    p->at = arguments;
    arguments_begin(p);
}

// ---- Trials

static void trial_begin(reply_parser *p, bool is_quoted, bool needs_close) {
    p->trial = (call_trial){.is_open = true,
                            .is_quoted = is_quoted,
                            .needs_close = needs_close,
                            .start = reply_offset(p, p->at),
                            .place = p->place,
                            .summary = p->summary,
                            .n_searched = p->n_searched};
}

// No trial begins in what one has found to be text, which keeps parsing linear. The exception is
// the last opening within an unfinished call, which may be the real call after half a draft.
void trial_end(reply_parser *p, bool found_calls) {
    const call_trial *t = &p->trial;
    size_t end = reply_offset(p, p->at);
    if (found_calls && !t->needs_close && p->summary.n_calls > t->summary.n_calls) {
        p->calls_until = end;
        p->n_searched = t->n_searched;
    } else if (p->place < IN_JSON) {
        p->text_until = p->quoted_until = end;
    } else {
        p->text_until = t->inner_opening ? t->inner_opening : end;
    }
    p->at = reply_text_at(p, t->start);
    p->place = t->place;
    p->summary = t->summary;
    p->trial.is_open = false;
}

void trial_pass_closers(reply_parser *p, const char *end) {
    const char *close = p->dialect->last_close;
    bool is_closed = close && memmem(p->at, (size_t)(end - p->at), close, strlen(close));
    p->at = end;
    p->place = p->trial.place;
    if (is_closed) p->trial.needs_close = false;
    if (is_closed && !p->trial.is_quoted) trial_end(p, true);
}

// </think> may follow the last call, but a call before it is a draft of any call after it.
void trial_step(reply_parser *p) {
    const char *at = p->at;
    call_opening opening = calls_see_opening(p, &at);
    if (opening == OPENING_PROPER && !p->trial.is_quoted) {
        trial_end(p, true);
    } else if (opening && is_callable(p) && !p->trial.has_divider) {
        start_call(p, at);
    } else if (!opening && (reply_see(p, &p->at, p->dialect->think_close) ||
                            reply_see(p, &p->at, p->dialect->markup))) {
        p->trial.has_divider = p->trial.place == IN_REASONING;
    } else if (is_one_of(*p->at, WHITESPACE)) {
        p->at++;
    } else if (!p->is_waiting) {
        trial_end(p, false);
    }
}

// ---- In text

static markdown markdown_at(const reply_parser *p, const char *at) {
    markdown m = p->markdown;
    markdown_add(&m, p->at, (size_t)(at - p->at));
    return m;
}

bool calls_is_in_code(const reply_parser *p, const char *at) {
    return p->place == IN_CONTENT && reply_offset(p, at) >= p->calls_until &&
           markdown_is_quoting(markdown_at(p, at));
}

// What follows an opener that is spelled in ordinary tokens is not a call that lacks its opener.
static void pass_spelled_opening(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    if (!d->n_tokens || !d->last_close) return;
    if (see_opening(p, d->spelled, &at) == OPENING_PROPER && reply_offset(p, at) > p->text_until)
        p->text_until = reply_offset(p, at);
}

// gpt-oss ends a message before it calls, so in code the trial begins at that marker.
static bool see_end_of_message(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    return d->markup && (reply_see(p, &at, d->think_close) || reply_see(p, &at, d->markup));
}

bool calls_begin(reply_parser *p, const char *at) {
    if (!json_first(p->options.tools) || p->summary.has_cut_call) return false;
    size_t offset = reply_offset(p, at);
    const char *arguments = at;
    call_opening opening = calls_see_opening(p, &arguments);
    if (!opening) {
        pass_spelled_opening(p, at);
        if (offset < p->text_until || !see_end_of_message(p, at) || !calls_is_in_code(p, at))
            return false;
        trial_begin(p, true, false);
        return true;
    }
    if (!is_callable(p) || offset < p->quoted_until) return false;
    bool is_quoted = p->place == IN_REASONING || calls_is_in_code(p, at);
    bool is_loose = opening == OPENING_LOOSE && !p->follows_call;
    if (offset < p->calls_until || !(is_quoted || is_loose)) {
        start_call(p, arguments);
        return true;
    }
    if (offset < p->text_until) return false;
    bool is_in_sentence = markdown_at(p, at).line.has_words;
    trial_begin(p, is_quoted, is_loose && is_in_sentence);
    return true;
}
