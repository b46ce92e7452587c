// calls.c: tells calls from text that only shows one. A call in reasoning, in Markdown's
// code, in mid-line or without its opener is tentative: what follows it decides whether it counts.
#include "chat/reply/state.h"
#include "common/schema.h"

#include <string.h>

// How far after a call a fence or a backtick is looked for, which keeps parsing linear.
enum { MAX_LOOKAHEAD = 8192 };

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
    if (tool_find(p->options.tools, p->scan.name, p->scan.name_size)) return true;
    return p->place != IN_REASONING && !p->dialect->needs_known_tool &&
           is_plausible_name(p->scan.name, p->scan.name_size);
}

static void start_call(reply_parser *p, const char *arguments) {
    reply_emit(p, REPLY_CALL_START, p->scan.name, p->scan.name_size);
    p->schema = tool_parameters(tool_find(p->options.tools, p->scan.name, p->scan.name_size));
    p->tentative.inner_opening = 0;
    p->at = arguments;
    arguments_begin(p);
}

bool calls_continue(reply_parser *p) {
    const char *at = p->at;
    if (!p->dialect->next_open || !reply_see(p, &at, "~")) return false;
    if (!reply_see(p, &at, p->dialect->next_open) || !is_callable(p)) return false;
    start_call(p, at);
    return true;
}

// ---- Tentative calls

// Whether any text after a call in this place makes it a quotation.
static bool must_be_last(markdown_place where) { return where.in_block || where.in_sentence; }

static bool may_be_quoted(markdown_place where) {
    return must_be_last(where) || where.after_sentence || where.in_span || where.may_be_fenced;
}

// Whether a loose call lacks tokens. DeepSeek's does not, since each of its tags holds one.
static bool has_marker_tokens(const chat_dialect *d) {
    return d->last_close && d->last_close[0] == MARKER_TOKEN[0];
}

// A call that follows another before their closing marker shares its opener.
static bool lacks_opener(const reply_parser *p, call_opening opening, bool follows_call) {
    if (opening != OPENING_LOOSE) return false;
    return !follows_call || (p->is_closed && has_marker_tokens(p->dialect));
}

static void tentative_begin(reply_parser *p, markdown_place where, bool is_loose) {
    bool is_in_line = where.in_sentence || where.after_sentence;
    p->tentative =
        (tentative_call){.is_open = true,
                         .where = where,
                         .is_loose = is_loose,
                         .needs_close = is_loose && (is_in_line || has_marker_tokens(p->dialect)),
                         .start = reply_offset(p, p->at),
                         .place = p->place,
                         .summary = p->summary,
                         .n_searched = p->n_searched};
}

// No tentative call begins in what has proved to be text, which keeps parsing linear. The exception
// is the last opening within an unfinished call, which may be the real call after half a draft.
static void tentative_end(reply_parser *p, bool found_calls) {
    const tentative_call *t = &p->tentative;
    size_t end = reply_offset(p, p->at);
    bool has_calls = p->summary.n_calls > t->summary.n_calls || p->place >= IN_JSON;
    if (found_calls && has_calls && !t->needs_close && !t->where.starts_quote) {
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
    p->tentative.is_open = false;
}

// A call after a finished sentence is how some families write every call, so a broken one is
// reported as broken, and not as text.
void tentative_break_off(reply_parser *p) {
    const tentative_call *t = &p->tentative;
    bool is_in_call = p->place >= IN_JSON;
    bool is_in_code = t->where.in_span || t->where.may_be_fenced;
    bool is_likely_call = !must_be_last(t->where) && !is_in_code && !t->is_loose;
    tentative_end(p, is_likely_call || (!is_in_call && !p->is_cut));
}

void tentative_after_call(reply_parser *p) {
    p->place = p->tentative.place;
    if (!p->is_closed) return;
    p->tentative.is_loose = p->tentative.needs_close = false;
    if (!may_be_quoted(p->tentative.where)) tentative_end(p, true);
}

// Whether a line has ended between the last call and p->at.
static bool follows_line_end(const reply_parser *p) {
    const char *start = reply_text_at(p, p->tentative.start);
    for (const char *at = p->at; at > start && is_one_of(at[-1], WHITESPACE); at--)
        if (at[-1] == '\n') return true;
    return false;
}

// Whether the text at p->at closes code that was open at the calls. Inline code must close on this
// line. If too much text follows, or the reply is cut first, the calls are taken as quoted.
static bool closes_code(reply_parser *p) {
    markdown_place where = p->tentative.where;
    if (!where.in_span && !where.may_be_fenced) return false;
    size_t size = (size_t)(p->scan.end - p->at);
    if (size > MAX_LOOKAHEAD) size = MAX_LOOKAHEAD;
    const char *line_end = memchr(p->at, '\n', size);
    if (where.may_be_fenced || !line_end) {
        if (size == MAX_LOOKAHEAD) return true;
        p->is_waiting = !p->scan.is_final;
        if (p->is_waiting || p->is_cut) return true;
    }
    size_t line_size = line_end ? (size_t)(line_end - p->at) : size;
    return (where.in_span && markdown_has_spare_backtick(p->at, line_size)) ||
           (where.may_be_fenced && markdown_has_spare_fence(p->at, size));
}

// Decides the tentative calls at text that follows them, unless more of that text is needed.
static void judge_by_text(reply_parser *p) {
    const tentative_call *t = &p->tentative;
    bool is_quotation = must_be_last(t->where) || t->is_loose ||
                        (t->where.after_sentence && !follows_line_end(p)) || closes_code(p);
    if (!p->is_waiting) tentative_end(p, !is_quotation);
}

static void step_at_opening(reply_parser *p, call_opening opening, const char *arguments) {
    tentative_call *t = &p->tentative;
    bool is_loose = lacks_opener(p, opening, p->summary.n_calls > t->summary.n_calls);
    if (opening == OPENING_PROPER && !may_be_quoted(t->where)) {
        tentative_end(p, true);
    } else if (!is_callable(p) || t->has_divider || (is_loose && !must_be_last(t->where))) {
        judge_by_text(p);
    } else {
        t->needs_close |= is_loose;
        start_call(p, arguments);
    }
}

// </think> may follow the last call, but a call before it is a draft of any call after it.
void tentative_step(reply_parser *p) {
    const chat_dialect *d = p->dialect;
    const char *arguments = p->at;
    call_opening opening = calls_see_opening(p, &arguments);
    if (opening)
        step_at_opening(p, opening, arguments);
    else if (reply_see(p, &p->at, d->think_close) || reply_see(p, &p->at, d->markup))
        p->tentative.has_divider = p->tentative.place == IN_REASONING;
    else if (is_one_of(*p->at, WHITESPACE))
        p->at++;
    else if (!p->is_waiting)
        judge_by_text(p);
}

// ---- In text

static markdown_place locate(const reply_parser *p, const char *at) {
    if (p->dialect->header) return (markdown_place){0};
    markdown m = p->markdown;
    markdown_add(&m, p->at, (size_t)(at - p->at));
    markdown_place where = markdown_locate(m);
    where.in_block |= p->place == IN_REASONING;
    return where;
}

bool calls_is_in_code(const reply_parser *p, const char *at) {
    if (p->place != IN_CONTENT || reply_offset(p, at) < p->calls_until) return false;
    markdown_place where = locate(p, at);
    return where.in_block || where.in_span;
}

// What follows an opener that is spelled in ordinary tokens is not a call that lacks its opener.
static void pass_spelled_opening(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    if (!d->n_tokens || !d->last_close) return;
    if (see_opening(p, d->spelled, &at) == OPENING_PROPER && reply_offset(p, at) > p->text_until)
        p->text_until = reply_offset(p, at);
}

// gpt-oss ends a message before it calls, so in code or within a sentence a tentative call begins
// at that marker.
static bool begin_at_end_of_message(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    size_t offset = reply_offset(p, at);
    if (!d->markup || p->place != IN_CONTENT) return false;
    if (offset < p->text_until || offset < p->calls_until) return false;
    const char *after = at;
    if (!reply_see(p, &after, d->think_close) && !reply_see(p, &after, d->markup)) return false;
    markdown_place where = locate(p, at);
    where.after_sentence = false; // which is where a message usually ends
    if (may_be_quoted(where)) tentative_begin(p, where, false);
    return p->tentative.is_open;
}

bool calls_begin(reply_parser *p, const char *at) {
    if (!json_first(p->options.tools) || p->summary.has_cut_call) return false;
    size_t offset = reply_offset(p, at);
    const char *arguments = at;
    call_opening opening = calls_see_opening(p, &arguments);
    if (!opening) {
        pass_spelled_opening(p, at);
        return begin_at_end_of_message(p, at);
    }
    if (!is_callable(p) || offset < p->quoted_until) return false;
    markdown_place where = locate(p, at);
    bool is_loose = lacks_opener(p, opening, p->follows_call);
    if (offset < p->calls_until || !(may_be_quoted(where) || is_loose)) {
        start_call(p, arguments);
        return true;
    }
    if (offset < p->text_until) return false;
    tentative_begin(p, where, is_loose);
    start_call(p, arguments);
    return true;
}
