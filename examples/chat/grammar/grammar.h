// grammar.h: enforces tool_choice, strict tools and response_format while a reply is sampled.
#ifndef GRAMMAR_H
#define GRAMMAR_H

#include "chat/reply/dialect.h"
#include "common/json.h"

typedef struct grammar_vocabulary grammar_vocabulary; // a model's tokens, ordered for masking
typedef struct reply_grammar reply_grammar;           // the rules and the state of one reply

// Make one for a model, which must outlive it. It never changes, so all threads may share it.
CHAT_PRIVATE grammar_vocabulary *grammar_vocabulary_new(const infer_model *model,
                                                        const heap_hooks *heap, infer_error *error);
CHAT_PRIVATE void grammar_vocabulary_free(grammar_vocabulary *vocabulary); // accepts NULL
CHAT_PRIVATE size_t grammar_vocabulary_bytes(const grammar_vocabulary *vocabulary);

typedef enum tool_choice { TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED } tool_choice;

// What it points to must outlive the grammar.
typedef struct grammar_options {
    const chat_dialect *dialect; // from dialect_with_tokens
    bool in_reasoning;           // from dialect_starts_in_reasoning
    const json *tools;           // as in reply_options, but given even with TOOL_CHOICE_NONE
    tool_choice choice;
    const char *tool_name;     // with TOOL_CHOICE_REQUIRED, the tool to call, once; NULL: any
    bool single_call;          // parallel_tool_calls is false; a forced reply then has one call
    bool json_content;         // response_format is json_object or json_schema
    const json *schema;        // of the content; NULL: any object
    bool skips_reasoning;      // from dialect_skips_reasoning
    const json *allowed_tools; // a list in the form of `tools`: those that may be called; NULL: all
    const heap_hooks *heap;
} grammar_options;

// Whether the options constrain anything. If not, grammar_new needs no vocabulary.
CHAT_PRIVATE bool grammar_is_needed(const grammar_options *options);

// Sets *grammar, to NULL if the options constrain nothing. What cannot be enforced, such as a
// keyword of the schema or a tool that is not in the list, is INFER_ERROR_ARGUMENT and is named.
CHAT_PRIVATE bool grammar_new(reply_grammar **grammar, const grammar_vocabulary *vocabulary,
                              const grammar_options *options, infer_error *error);
CHAT_PRIVATE void grammar_free(reply_grammar *grammar); // after its sampler; accepts NULL

// Sets `user`, `mask` and `accept` for the sampler of one reply. With NULL it does nothing.
CHAT_PRIVATE void grammar_attach(reply_grammar *grammar, infer_sampler_options *options);

#endif
