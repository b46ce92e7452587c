// setup.h: the shell commands that start coding agents on this server.
#ifndef SETUP_H
#define SETUP_H

#include "common/util.h"

typedef struct setup_facts {
    const char *address; // "HOST:PORT", in numbers
    int n_ctx;
    bool needs_key;    // the commands then take it from the variable INFER_API_KEY
    const char *model; // a name that needs no quoting in a shell or in JSON
} setup_facts;

// Appends one agent's command, or with "" all of them. Returns false if there is no such agent.
bool setup_write(buffer *out, const char *agent, const setup_facts *facts);

#define SETUP_AGENTS "codex, claude, opencode and aider"

#endif
