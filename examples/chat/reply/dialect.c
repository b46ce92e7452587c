// dialect.c: the table of families. markers.h explains its patterns.
#include "chat/reply/markers.h"

#include <string.h>

#define THINK_TAGS                                                                                 \
    .think_open = "<think>$", .think_close = "</think>$", .think_end = "</think>",                 \
    .think_closing = "\n</think>\n\n", .think_token = "<think>"
#define HARMONY_CHANNEL "<|channel|>[commentary;analysis]"
#define XML_BODY "^~(<parameter=;</function>)"
#define JSON_NAME "{~\"name\"~:~\"*\"~"
#define DSML_OPEN "<" MARKER_DSML
#define DSML_CLOSE "</" MARKER_DSML
#define DSML_KEY DSML_OPEN "parameter name=\"*\""
#define INKLING_HEADER "<|message_model|>"
#define INKLING_END "<|end_message|>"
#define INKLING_CALL "<|content_invoke_tool_json|>~{~\"name\"~:~\""

static const call_notation qwen3_notation = {"<tool_call>\n{\"name\": \"",
                                             "\", \"arguments\": ", .close = "}\n</tool_call>"};
static const call_notation qwen_xml_notation = {
    "<tool_call>\n<function=",        ">\n", "</function>\n</tool_call>", "<parameter=", ">\n",
    .after_value = "\n</parameter>\n"};
static const call_notation glm_notation = {"<tool_call>",
                                           "\n",
                                           "</tool_call>",
                                           "<arg_key>",
                                           "</arg_key>\n<arg_value>",
                                           .after_value = "</arg_value>\n"};
static const call_notation minimax_notation = {"<minimax:tool_call>\n<invoke name=\"",
                                               "\">\n",
                                               "</invoke>\n</minimax:tool_call>",
                                               "<parameter name=\"",
                                               "\">",
                                               .after_value = "</parameter>\n"};
static const call_notation kimi_notation = {
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.", ":0<|tool_call_argument_begin|>",
    .close = "<|tool_call_end|><|tool_calls_section_end|>"};
static const call_notation llama3_notation = {"{\"name\": \"",
                                              "\", \"parameters\": ", .close = "}"};
static const call_notation lfm2_notation = {
    "<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "", "=", "", .between = ", "};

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
        .think_closing = "<|end|><|start|>assistant",
        .answer_opening = "<|channel|>final<|message|>",
        .reasoning_key = "thinking",
        .preamble = {"<|channel|>commentary<|message|>", "<|end|><|start|>assistant"},
        .efforts = "low medium high",
    },
    {
        .name = "inkling",
        .sign = "<|content_invoke_tool_json|>",
        .header = INKLING_HEADER,
        .think_open = "[" INKLING_HEADER "[;*];]<|content_thinking|>",
        .think_close = INKLING_END,
        .think_end = INKLING_END,
        .thinks_anywhere = true,
        .content_open = INKLING_HEADER "<|content_text|>",
        .content_close = INKLING_END,
        .markup = "((" INKLING_HEADER "(;*);)<|content_text|>;" INKLING_HEADER "!)",
        .call_open = INKLING_HEADER "[*" INKLING_CALL "&;" INKLING_CALL "*]\"~"
                                    "[,~\"[args;arguments]\"~:~^{;^}]",
        .call_close = "[}~;][" INKLING_END ";]",
        .call_signs = {INKLING_HEADER, "<|content_invoke_tool_json|>"},
        .markup_signs = {INKLING_HEADER, "<|content_text|>"},
        .think_closing = INKLING_END,
        .think_token = "<|content_thinking|>",
        .answer_opening = INKLING_HEADER "<|content_text|>",
        .least_effort = "none",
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
        .think_closing = "\n<channel|>",
        .think_token = "<|channel>",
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
        .numbers_calls = true, // it is trained on such ids, and soon goes astray on any others
        .own_numbers_sign = "':' + loop.index0",
        .notation = &kimi_notation,
    },
    {
        .name = "deepseek",
        .sign = MARKER_DSML,
        .think_open = "<think>$",
        .think_close = "</think>$",
        .think_end = "</think>",
        .calls_open = DSML_OPEN "tool_calls>",
        .calls_close = DSML_CLOSE "tool_calls>",
        .call_open =
            DSML_OPEN "invoke name=\"*\">^~(" DSML_OPEN "parameter ;" DSML_CLOSE "invoke>)",
        .last_close = DSML_CLOSE "tool_calls>",
        .call_close = "[" DSML_CLOSE "invoke>;^" DSML_CLOSE "tool_calls>]",
        .arguments = STYLE_TAGS,
        .key_open = DSML_KEY "[ string=\"(true;false)\";]>",
        .string_key_open = DSML_KEY " string=\"true\">",
        .json_key_open = DSML_KEY " string=\"false\">",
        .value_close = DSML_CLOSE "parameter>",
        .before_key = "\n",
        .value_end = DSML_CLOSE "parameter>",
        .call_signs = {DSML_OPEN},
        .think_closing = "</think>",
        .think_token = "<think>",
        .efforts = "low high max",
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
        .notation = &minimax_notation,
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
        .notation = &glm_notation,
        .efforts = "low high max", // GLM-5.3's template takes any other word for the last
        .least_effort = "low",
    },
    {
        .name = "qwen-xml",
        .sign = "<function=",
        THINK_TAGS,
        .call_open = "<tool_call>~[<function=*>" XML_BODY ";<parameter=*>" XML_BODY ";" JSON_NAME
                     ",~\"(arguments;parameters)\"~:~^{]",
        .loose_open = "(<function=;<parameter=)*>" XML_BODY,
        .last_close = "</tool_call>",
        .call_close = "[</function>(~</tool_call>;);</tool_call>]",
        .arguments = STYLE_TAGS,
        .key_open = "<parameter=*>[\n;]",
        .value_close = "(\n;)</parameter>",
        .before_key = "\n",
        .value_end = "</parameter>",
        .call_signs = {"<tool_call>", "<function="},
        .json_close = "}",
        .notation = &qwen_xml_notation,
    },
    {
        .name = "qwen3",
        .sign = "<tool_call>",
        THINK_TAGS,
        .call_open = "<tool_call>~" JSON_NAME "[,~\"[arguments;parameters]\"~:~^{;^}]",
        .call_close = "[}~;][</tool_call>;}~</tool_call>;]",
        .call_signs = {"<tool_call>"},
        .notation = &qwen3_notation,
    },
    {
        .name = "llama3",
        .sign = "<|start_header_id|>ipython",
        THINK_TAGS,
        .call_open = "(<|python_tag|>~;){~[;\"type\"~:~\"function\"~,~]\"name\"~:~\"*\"~,~"
                     "\"[parameters;arguments]\"~:~^{",
        .call_close = "[}(~@;);]",
        .call_signs = {"<|python_tag|>", "{\"name\":"},
        .needs_known_tool = true,
        .notation = &llama3_notation,
    },
    {
        .name = "lfm2",
        .sign = "List of tools: ", // most of its templates cannot write a call
        THINK_TAGS,
        .call_open = "<|tool_call_start|>~[" MARKER_OPEN_SQUARE "~;]*^" MARKER_OPEN_ROUND,
        .next_open = ",~*^" MARKER_OPEN_ROUND,
        .last_close = "<|tool_call_end|>",
        .call_close = "[" MARKER_CLOSE_SQUARE "~;,~" MARKER_CLOSE_SQUARE "~;][<|tool_call_end|>;]",
        .arguments = STYLE_PYTHON,
        .call_signs = {"<|tool_call_start|>"},
        .reasoning_key = "thinking",
        .notation = &lfm2_notation,
    },
    {.name = "plain", .sign = "", THINK_TAGS},
};

const chat_dialect *dialect_detect(const char *template_source) {
    const chat_dialect *dialect = dialects;
    while (!strstr(template_source ? template_source : "", dialect->sign)) dialect++;
    return dialect;
}

const chat_dialect *dialect_for_any_model(void) { return dialect_detect("<tool_call>"); }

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
    if (dialect->header || dialect_starts_in_reasoning(dialect, prompt, size)) return false;
    return !template_source || !strstr(template_source, dialect->think_end) ||
           ends_in(prompt, size, dialect->think_end);
}
