// replies.h: parses a reply into a transcript, and checks the promises of parser.h on the
// way.
#ifndef REPLIES_H
#define REPLIES_H

#include "chat/jinja/jinja.h"
#include "chat/prompt/template.h"
#include "chat/reply/markers.h"
#include "chat/reply/parser.h"
#include "check.h"

#include <string.h>

// Literals are written with ` for ", which spares them their backslashes. The caller frees it.
char *with_quotes(const char *text);
json *json_of(const char *literal);

#define TOOL(name, parameters) "{`function`: {`name`: `" name "`, `parameters`: " parameters "}}"
#define EDIT_TOOL                                                                                  \
    TOOL("edit", "{`type`: `object`, `required`: [`s`], `properties`: {`s`: {`type`: `string`},"   \
                 "`n`: {`type`: `integer`}, `x`: {`type`: `number`}, `b`: {`type`: `boolean`},"    \
                 "`a`: {`type`: `array`, `items`: {`type`: `string`}}, `o`: {`type`: `object`},"   \
                 "`u`: {`anyOf`: [{`type`: `string`}, {`type`: `null`}]},"                         \
                 "`v`: {`type`: [`string`, `array`]}, `e`: {`enum`: [`1`, `true`]},"               \
                 "`r`: {`$ref`: `#/$defs/id`}}, `$defs`: {`id`: {`type`: `string`}}}")
#define TOOLS "[" EDIT_TOOL "," TOOL("ls", "{`type`: `object`, `properties`: {}}") "]"

#define DSML_CALLS(calls) "<｜DSML｜tool_calls>\n" calls "</｜DSML｜tool_calls>"
#define DSML_INVOKE(name, members)                                                                 \
    "<｜DSML｜invoke name=\"" name "\">\n" members "</｜DSML｜invoke>\n"
#define DSML_KEY_TAG(key, is_string) "<｜DSML｜parameter name=\"" key "\" string=\"" is_string "\">"
#define DSML_MEMBER(key, is_string, text) DSML_KEY_TAG(key, is_string) text "</｜DSML｜parameter>\n"
#define LFM2_CALLS(calls) "<|tool_call_start|>[" calls "]<|tool_call_end|>"
#define INKLING_PART(kind, text) "<|message_model|><|content_" kind "|>" text "<|end_message|>"
#define INKLING_CALL(name, arguments)                                                              \
    "<|message_model|>" name "<|content_invoke_tool_json|>{\"name\":\"" name                       \
    "\",\"args\":" arguments "}<|end_message|>"

// The families before PLAIN have a marker for calls. From QWEN_XML to DEEPSEEK, values are in tags.
enum {
    QWEN3,
    QWEN_XML,
    MINIMAX,
    GLM,
    DEEPSEEK,
    KIMI,
    GEMMA,
    GPT_OSS,
    LFM2,
    INKLING,
    PLAIN,
    LLAMA3,
    N_FAMILIES
};

const chat_dialect *family_dialect(int family);

// ---- Transcripts, such as "[think]Hm.[text]Here.[call]ls[arguments]{}[end]"

typedef struct transcript {
    buffer text, arguments;
    int last_event, n_ends;
    const char *fault; // the first promise that was broken
} transcript;

void transcript_add(void *user, reply_event event, const char *text, size_t size);
void transcript_free(transcript *t);

typedef struct reply_text {
    reply_options options; // without a hook
    const char *bytes;
    size_t size;
    bool is_cut;
} reply_text;

// If the dialect has tokens, a MARKER_TOKEN byte in a reply stands for the first byte of one.
bool transcript_feed(reply_parser *parser, const chat_dialect *dialect, const char *bytes,
                     size_t size);

// Feeds `first` bytes, then chunks of 1 to `most`. A call without an end adds "[cut]".
transcript transcribe(reply_text reply, size_t first, int most, uint64_t seed);

// What is wrong with the reply, whole or in these chunks; NULL if nothing.
const char *chunking_fault(reply_text reply, size_t first, int most, uint64_t seed);

// ---- A reply of each family, with reasoning, content and calls

extern const char *const sample_replies[N_FAMILIES];

// ---- Replies as the published templates write them

typedef struct published_reply {
    const char *name;
    int family;
    bool in_reasoning, skips_reasoning; // with thinking on
    const char *stop;
} published_reply;

#define PUBLISHED_ARGUMENTS                                                                        \
    "{`a`:[`x`,`y z`],`b`:true,`n`:-3,`o`:{`k`:[1.5]},`s`:` a\\t\\`b\\`\\n`}"

typedef void published_test(const published_reply *row, const char *source, const buffer *prompt,
                            const char *reply);

// Each reply is a call of `edit` with PUBLISHED_ARGUMENTS.
void published_run(const char *folder, published_test *test);

#endif
