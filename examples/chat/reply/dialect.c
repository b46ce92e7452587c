// dialect.c: the table of families. markers.h explains its patterns.
#include "chat/reply/markers.h"

#include <string.h>

#define THINK_TAGS .think_open = "<think>$", .think_close = "</think>$", .think_end = "</think>"
#define HARMONY_CHANNEL "<|channel|>[commentary;analysis]"
#define XML_BODY "^~(<parameter=;</function>)"

static const chat_dialect dialects[] = {
    {
        .name = "gpt-oss",
        .sign = "<|channel|>",
        .think_open = "<|channel|>analysis<|message|>",
        .think_close = "<|end|>[<|start|>assistant;]",
        .think_end = "<|end|>",
        .thinks_anywhere = true,
        .content_open = "<|channel|>final( <|constrain|>json;)<|message|>",
        .markup = "(<|start|>assistant;<|channel|>(final;commentary)(~<|constrain|>*; json;)"
                  "<|message|>)",
        .call_open = "(to=functions.*" HARMONY_CHANNEL ";" HARMONY_CHANNEL " to=functions.*"
                     "[;" HARMONY_CHANNEL "])"
                     "(( ;)<|constrain|>[json;];[ json; code];)<|message|>~^{",
        .call_close = "",
        .call_signs = {"<|start|>assistant to", "<|channel|>commentary to",
                       "<|channel|>analysis to", "to=functions."},
        .markup_signs = {"<|start|>", "<|channel|>"},
    },
    {
        .name = "gemma4",
        .sign = "<|tool_call>",
        .think_open = "[;<|channel>]<|channel>thought$",
        .think_close = "<channel|>$",
        .think_end = "<channel|>",
        .thinks_anywhere = true,
        .call_open = "<|tool_call>call:*^{",
        .call_close = "<tool_call|>",
        .arguments = STYLE_BARE,
        .quote = "<|\"|>",
        .call_signs = {"<|tool_call>"},
    },
    {
        .name = "kimi",
        .sign = "<|tool_call_begin|>",
        THINK_TAGS,
        .calls_open = "<|tool_calls_section_begin|>",
        .calls_close = "<|tool_calls_section_end|>",
        .call_open = "<|tool_call_begin|>~[functions.*[:#;];functions_*_#;*[:#;]]"
                     "~<|tool_call_argument_begin|>~^{",
        .call_close = "<|tool_call_end|>",
        .call_signs = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"},
    },
    {
        .name = "minimax",
        .sign = "<minimax:tool_call>",
        THINK_TAGS,
        .calls_open = "<minimax:tool_call>",
        .calls_close = "</minimax:tool_call>",
        .call_open = "<invoke name=[\"*\";*]>^~(<parameter ;</invoke>)",
        .last_close = "</minimax:tool_call>",
        .call_close = "[</invoke>;^</minimax:tool_call>]",
        .arguments = STYLE_TAGS,
        .key_open = "<parameter name=[\"*\";*]>",
        .value_close = "</parameter>",
        .before_key = "\n",
        .value_end = "</parameter>",
        .call_signs = {"<minimax:tool_call>", "<invoke name="},
    },
    {
        .name = "glm",
        .sign = "<arg_key>",
        THINK_TAGS,
        .call_open = "<tool_call>~*^~(<arg_key>;</tool_call>)",
        .call_close = "</tool_call>",
        .arguments = STYLE_TAGS,
        .key_open = "<arg_key>*</arg_key>[~<arg_value>;~</arg_key>~<arg_value>;$]",
        .value_close = "</arg_value>",
        .before_key = "(\n;)",
        .value_end = "</arg_value>",
        .call_signs = {"<tool_call>"},
    },
    {
        .name = "qwen-xml",
        .sign = "<function=",
        THINK_TAGS,
        .call_open = "<tool_call>~[<function=;<parameter=]*>" XML_BODY,
        .loose_open = "(<function=;<parameter=)*>" XML_BODY,
        .last_close = "</tool_call>",
        .call_close = "[</function>(~</tool_call>;);</tool_call>]",
        .arguments = STYLE_TAGS,
        .key_open = "<parameter=*>[\n;]",
        .value_close = "(\n;)</parameter>",
        .before_key = "\n",
        .value_end = "</parameter>",
        .call_signs = {"<tool_call>", "<function="},
    },
    {
        .name = "qwen3",
        .sign = "<tool_call>",
        THINK_TAGS,
        .call_open = "<tool_call>~{~\"name\"~:~\"*\"~[,~\"[arguments;parameters]\"~:~^{;^}]",
        .call_close = "[}~;][</tool_call>;}~</tool_call>;]",
        .call_signs = {"<tool_call>"},
    },
    {.name = "plain", .sign = "", THINK_TAGS},
};

const chat_dialect *dialect_detect(const char *template_source) {
    const chat_dialect *dialect = dialects;
    while (!strstr(template_source ? template_source : "", dialect->sign)) dialect++;
    return dialect;
}

const char *dialect_name(const chat_dialect *dialect) { return dialect->name; }

// Whether a marker is the last thing in a prompt, whitespace aside.
static bool ends_in(const char *prompt, size_t size, const char *pattern) {
    while (size && is_one_of(prompt[size - 1], WHITESPACE)) size--;
    for (size_t tail = 1; tail <= size && tail <= strlen(pattern); tail++) {
        marker_scan scan = {.end = prompt + size, .is_final = true};
        if (marker_match(&scan, pattern, scan.end - tail) && scan.after == scan.end) return true;
    }
    return false;
}

bool dialect_starts_in_reasoning(const chat_dialect *dialect, const char *prompt, size_t size) {
    return ends_in(prompt, size, dialect->think_open);
}

bool dialect_skips_reasoning(const chat_dialect *dialect, const char *template_source,
                             const char *prompt, size_t size) {
    if (dialect_starts_in_reasoning(dialect, prompt, size)) return false;
    return !template_source || !strstr(template_source, dialect->think_end) ||
           ends_in(prompt, size, dialect->think_end);
}
