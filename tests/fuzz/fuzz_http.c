// The server's HTTP reader under libFuzzer, and each API's way from a body to a prompt.
#include "fuzz_corpus.h"
#include "http_source.h"
#include "replies.h"
#include "served.h"

static served bundled;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    static const char *const seeds[] = {
        "POST /v1/completions?a HTTP/1.1\r\nExpect: 100-continue\r\nOrigin: o\r\n"
        "Content-Length: 16\r\n\r\n{\"prompt\":[1,2]}GET /health HTTP/1.0\r\n\r\n",
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        "e;a\r\n{\"prompt\":\"a\"}\r\n0\r\nT: 1\r\n\r\n",
        "{\"messages\":[{\"role\":\"developer\",\"content\":\"x-anthropic-billing-header: "
        "cch=1;\"},"
        "{\"role\":\"user\",\"content\":[{\"type\":\"text\",\"text\":\"a\"}]},"
        "{\"role\":\"assistant\",\"reasoning\":\"r\",\"tool_calls\":[{\"id\":\"1\",\"function\":"
        "{\"name\":\"f\",\"arguments\":\"{}\"}}]},{\"role\":\"tool\",\"tool_call_id\":\"1\"},"
        "{\"role\":\"system\",\"content\":\"s\"}],\"tools\":[{\"function\":{\"name\":\"f\"}}],"
        "\"stop\":[\"a\"],\"seed\":1,\"logit_bias\":{\"1\":2},\"reasoning_effort\":\"low\","
        "\"chat_template_kwargs\":{\"a\":1},\"tool_choice\":\"none\",\"top_k\":1}",
        "{\"system\":\"s\",\"messages\":[{\"role\":\"assistant\",\"content\":[{\"type\":"
        "\"thinking\","
        "\"thinking\":\"t\"},{\"type\":\"tool_use\",\"id\":\"1\",\"name\":\"f\",\"input\":{\"a\":1}"
        "}]},"
        "{\"role\":\"user\",\"content\":[{\"type\":\"tool_result\",\"content\":\"r\"}]},"
        "{\"role\":\"assistant\",\"content\":\"p\"}],\"tools\":[{\"name\":\"f\",\"input_schema\":{}"
        "}],"
        "\"tool_choice\":{\"type\":\"auto\"},\"thinking\":{\"type\":\"disabled\"}}",
        "{`instructions`:`i`,`input`:[{`role`:`user`,`content`:[{`type`:`input_image`},"
        "{`type`:`input_file`,`file_data`:`data:text/plain;base64,YWI=`}]},"
        "{`type`:`reasoning`,`content`:[{`type`:`reasoning_text`,`text`:`r`}],`summary`:[]},"
        "{`type`:`function_call`,`call_id`:`1`,`namespace`:`n`,`name`:`f`,`arguments`:`{}`},"
        "{`type`:`custom_tool_call`,`call_id`:`2`,`name`:`c`,`input`:`x`},"
        "{`type`:`function_call_output`,`call_id`:`1`,`output`:[{`type`:`input_text`,`text`:`o`}]},"
        "{`type`:`additional_tools`,`tools`:[{`type`:`function`,`name`:`g`,`strict`:true}]},"
        "{`role`:`user`,`content`:`u`}],`tools`:[{`type`:`custom`,`name`:`c`,`format`:"
        "{`type`:`grammar`,`definition`:`d`}},{`type`:`namespace`,`name`:`n`,`tools`:"
        "[{`type`:`function`,`name`:`f`}]}],`reasoning`:{`effort`:`high`},`text`:{`format`:"
        "{`type`:`json_object`}},`tool_choice`:{`type`:`allowed_tools`,`mode`:`auto`,`tools`:"
        "[{`type`:`custom`,`name`:`c`}]}}",
        "{`messages`:[{`role`:`user`,`content`:[{`type`:`tool_result`,`content`:[{`type`:`image`},"
        "{`type`:`tool_reference`,`tool_name`:`f`}]},{`type`:`document`,`title`:`t`,`source`:"
        "{`type`:`content`,`content`:[{`type`:`text`,`text`:`d`}]}},{`type`:`search_result`}]}],"
        "`tools`:[{`name`:`f`,`defer_loading`:true}],`output_config`:{`effort`:`max`},"
        "`thinking`:{`type`:`enabled`,`budget_tokens`:9}}",
    };
    for (size_t i = 0; i < LENGTH_OF(seeds); i++) {
        char *seed = with_quotes(seeds[i]);
        corpus_add(*argc, *argv, i, seed, strlen(seed));
        free(seed);
    }
    if (!served_open(&bundled, TOOLS_TEMPLATE, NULL)) abort();
    return 0;
}

static void make_prompts(const char *body, size_t size) {
    const api *apis[] = {&openai_chat, &openai_completion, &openai_responses, &anthropic_messages,
                         NULL};
    for (size_t i = 0; apis[i]; i++) {
        token_prompt p = {0};
        infer_error error = {0};
        bool ok = served_prompt(&p, &bundled, apis[i], body, size, &error);
        if (ok ? p.tokens.count < 1 : refusal_status(&(refusal){.cause = error}) != 400) abort();
        for (int m = 0; ok && m < p.n_marks; m++)
            if (p.marks[m] < 0 || p.marks[m] > p.tokens.count) abort();
        prompt_free(&p);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *bytes = (const char *)data;
    buffer body = {0};
    buffer whole = http_source_describe(bytes, size, SIZE_MAX, &body);
    buffer cut = http_source_describe(bytes, size, 1 + size % 7, &body);
    if (strcmp(whole.data, cut.data) != 0) abort();
    make_prompts(body.size ? body.data : bytes, body.size ? body.size : size);
    buffer_free(&whole);
    buffer_free(&cut);
    buffer_free(&body);
    return 0;
}
