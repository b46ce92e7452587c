// gaps.h: what a chat template would leave out of a prompt, as trial renderings show.
#ifndef GAPS_H
#define GAPS_H

#include "chat/prompt/trial.h"

enum { GAPS_MAX_OPENING = 128 };

// Where a schema stands among a tool's parameters, and of what type it is.
typedef enum schema_place { PLACE_PARAMETER, PLACE_MEMBER, PLACE_ITEM, N_PLACES } schema_place;
typedef enum schema_kind { KIND_STRING, KIND_ARRAY, KIND_OBJECT, KIND_OTHER, N_KINDS } schema_kind;

// Templates that put a schema into a notation of their own know some of these, and no others.
typedef enum schema_keyword {
    KEYWORD_TYPE,
    KEYWORD_DESCRIPTION,
    KEYWORD_DEFAULT,
    KEYWORD_ENUM,
    KEYWORD_NULLABLE,
    KEYWORD_ITEMS,
    KEYWORD_PROPERTIES,
    KEYWORD_REQUIRED,
    N_KEYWORDS,
} schema_keyword;

// All zero for a template that shows everything. To raise on a thing counts as dropping it.
typedef struct template_gaps {
    bool drops_system, drops_tools, drops_calls, drops_results;
    bool drops_names;         // of users
    bool drops_later_calls;   // of a message that has several
    bool drops_stray_results; // which do not follow a call
    bool needs_results;       // after a call that has none, it opens no turn for the model
    bool drops_second_user;   // of two messages of the user's in a row
    bool needs_user_first;    // or it raises, or takes the first message for the user's
    bool needs_tool_list;     // it fails if `tools` is none
    bool drops_second_turn;   // of two replies in a row, only the first gets a turn

    // Text beside a call is dropped, or put after it. It belongs before `call_opening`.
    bool misplaces_text;
    bool opens_each_call; // and not only a message's first
    char call_opening[GAPS_MAX_OPENING];

    char reply_opening[GAPS_MAX_OPENING]; // if the template has no generation prompt

    bool drops_schema;                 // parts of one. Then these have a bit for each keyword:
    unsigned shown[N_PLACES][N_KINDS]; // that it shows there,
    unsigned dropped_names;            // and that a parameter cannot be named after
} template_gaps;

// `has_preamble`: in this dialect, text beside a call has a header of its own.
CHAT_PRIVATE template_gaps gaps_find(trials *t, bool has_preamble);

// The keyword of that name, or N_KEYWORDS.
CHAT_PRIVATE schema_keyword gaps_keyword(const char *name);

// The place of the next call that opens with `call_opening`, from byte `at` on; or SIZE_MAX.
CHAT_PRIVATE size_t gaps_find_call(const template_gaps *g, const chat_prompt *rendered, size_t at);

#endif
