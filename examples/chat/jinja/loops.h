// loops.h: recognises the loops whose later passes cannot change anything.
// Plain Jinja has no `break`, so templates search the messages with a flag, once for each message.
// Run in full, such loops take time in the square of a conversation's length.
#ifndef JINJA_LOOPS_H
#define JINJA_LOOPS_H

#include "chat/jinja/syntax.h"

// The body is one `if` that does not depend on the pass, as in `{% if not search.found %}`. After a
// pass that takes an empty branch, all the others would too.
CHAT_PRIVATE bool loop_is_guarded(const node *loop);

// The body is `{% if TEST %}{% set search.found = CONSTANT %}{% endif %}`, and the test depends on
// the item alone. Only the first item that passes matters.
CHAT_PRIVATE bool loop_is_search(const node *loop);

#endif
