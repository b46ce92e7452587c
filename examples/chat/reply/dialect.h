// dialect.h: how each family of models marks its reasoning and its tool calls.
#ifndef DIALECT_H
#define DIALECT_H

#include "common/util.h"

typedef struct chat_dialect chat_dialect; // a row of a constant table

// Recognises a family by the source of its chat template. An unknown template, or NULL, gets the
// plain dialect, which has <think> and no calls. The result is never NULL and lives for ever.
CHAT_PRIVATE const chat_dialect *dialect_detect(const char *template_source);

// The dialect that a model is asked to call tools in, if its template has none. It is Qwen3's.
CHAT_PRIVATE const chat_dialect *dialect_for_any_model(void);

// Such as "qwen3" or "plain". docs/replies.md lists them.
CHAT_PRIVATE const char *dialect_name(const chat_dialect *dialect);

// A copy, for the caller to free to `heap`, in which a marker that the vocabulary has a control or
// user-defined token for is that token and nothing else. It is what the parser and the grammar
// take.
CHAT_PRIVATE chat_dialect *dialect_with_tokens(const chat_dialect *dialect,
                                               const infer_model *model, const heap_hooks *heap,
                                               infer_error *error);

// Whether the token is one of the markers of such a copy.
CHAT_PRIVATE bool dialect_has_token(const chat_dialect *dialect, infer_token token);

// Whether a rendered prompt leaves the reply inside reasoning.
CHAT_PRIVATE bool dialect_starts_in_reasoning(const chat_dialect *dialect, const char *prompt,
                                              size_t size);

// Whether the reply is to have none: the template knows no reasoning, or the prompt has ended it.
CHAT_PRIVATE bool dialect_skips_reasoning(const chat_dialect *dialect, const char *template_source,
                                          const char *prompt, size_t size);

#endif
