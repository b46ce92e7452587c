// thoughts.c: two labels replace the model's own markers, whatever its family.
#include "cli/thoughts.h"

#include <stdio.h>
#include <stdlib.h>

// Each piece undoes its own dimming, so the terminal is never left dim.
static void print_piece(const thought_printer *p, const char *text, size_t size, bool is_dim) {
    if (is_dim && p->dims) fputs("\033[2m", stdout);
    fwrite(text, 1, size, stdout);
    if (is_dim && p->dims) fputs("\033[22m", stdout);
}

static void print_event(void *user, reply_event event, const char *text, size_t size) {
    static const char opening[] = "[thinking]\n", closing[] = "\n[end of thinking]\n\n";
    thought_printer *p = user;
    bool is_thought = event == REPLY_REASONING;
    if (is_thought && !p->in_thought) {
        if (p->has_begun) putchar('\n');
        print_piece(p, opening, sizeof opening - 1, true);
    }
    if (!is_thought && p->in_thought) print_piece(p, closing, sizeof closing - 1, true);
    print_piece(p, text, size, is_thought);
    p->in_thought = is_thought;
    p->has_begun = true;
}

bool thoughts_open(thought_printer *p, const chat_dialect *dialect, bool in_reasoning,
                   infer_error *error) {
    const char *no_color = getenv("NO_COLOR");
    *p = (thought_printer){.dims = !no_color || !*no_color};
    p->parser = reply_parser_new(&(reply_options){
        .dialect = dialect, .in_reasoning = in_reasoning, .hook = print_event, .user = p});
    return p->parser || FAILURE_MEMORY(error);
}

void thoughts_close(thought_printer *p, bool is_cut) {
    if (p->parser) reply_parser_finish(p->parser, is_cut, &(reply_summary){0});
    reply_parser_free(p->parser);
}
