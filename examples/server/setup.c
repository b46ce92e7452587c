// setup.c: see setup.h. Each command sets the agent up for one run, and changes none of its files.
#include "server/setup.h"

#include <string.h>

enum {
    MAX_REPLY_TOKENS = 32000,
    PATIENCE_MS = 3600000, // a long prompt can take many minutes
};

// Agents keep this much of the context free for a reply.
static int reply_tokens(const setup_facts *f) {
    return f->n_ctx / 4 < MAX_REPLY_TOKENS ? f->n_ctx / 4 : MAX_REPLY_TOKENS;
}

static const char *shell_key(const setup_facts *f) {
    return f->needs_key ? "\"$INFER_API_KEY\"" : "none";
}

static void write_codex(buffer *out, const setup_facts *f) {
    buffer_format(out,
                  "codex -m %s -c model_provider=infer \\\n"
                  "    -c 'model_providers.infer={name=\"infer\", base_url=\"http://%s/v1\", "
                  "wire_api=\"responses\"%s}' \\\n"
                  "    -c model_context_window=%d -c model_auto_compact_token_limit=%d \"$@\"\n",
                  f->model, f->address, f->needs_key ? ", env_key=\"INFER_API_KEY\"" : "", f->n_ctx,
                  f->n_ctx - reply_tokens(f));
}

// Claude Code heeds the context only for a model that it does not know.
static void write_claude(buffer *out, const setup_facts *f) {
    buffer_format(out,
                  "ANTHROPIC_BASE_URL='http://%s' ANTHROPIC_AUTH_TOKEN=%s \\\n"
                  "    ANTHROPIC_MODEL=%s ANTHROPIC_DEFAULT_OPUS_MODEL=%s \\\n"
                  "    ANTHROPIC_DEFAULT_SONNET_MODEL=%s ANTHROPIC_DEFAULT_HAIKU_MODEL=%s \\\n"
                  "    CLAUDE_CODE_MAX_CONTEXT_TOKENS=%d CLAUDE_CODE_MAX_OUTPUT_TOKENS=%d \\\n"
                  "    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 ENABLE_TOOL_SEARCH=true \\\n"
                  "    API_TIMEOUT_MS=%d claude \"$@\"\n",
                  f->address, shell_key(f), f->model, f->model, f->model, f->model, f->n_ctx,
                  reply_tokens(f), PATIENCE_MS);
}

static void write_opencode(buffer *out, const setup_facts *f) {
    buffer_format(out,
                  "OPENCODE_CONFIG_CONTENT='{\"model\": \"infer/%s\", \"provider\": {\"infer\": {\n"
                  "    \"npm\": \"@ai-sdk/openai-compatible\",\n"
                  "    \"options\": {\"baseURL\": \"http://%s/v1\", \"apiKey\": \"%s\"},\n"
                  "    \"models\": {\"%s\": {\"limit\": {\"context\": %d, \"output\": %d}}}}}}' "
                  "opencode \"$@\"\n",
                  f->model, f->address, f->needs_key ? "{env:INFER_API_KEY}" : "none", f->model,
                  f->n_ctx, reply_tokens(f));
}

// aider learns a model's context only from a file.
static void write_aider(buffer *out, const setup_facts *f) {
    buffer_format(
        out,
        "metadata=$(mktemp) &&\n"
        "    echo '{\"openai/%s\": {\"litellm_provider\": \"openai\", \"mode\": \"chat\",\n"
        "    \"max_input_tokens\": %d, \"max_output_tokens\": %d}}' >\"$metadata\" &&\n"
        "    OPENAI_API_BASE='http://%s/v1' OPENAI_API_KEY=%s \\\n"
        "    aider --model openai/%s --model-metadata-file \"$metadata\" \"$@\"\n",
        f->model, f->n_ctx - reply_tokens(f), reply_tokens(f), f->address, shell_key(f), f->model);
}

bool setup_write(buffer *out, const char *agent, const setup_facts *facts) {
    static const struct {
        const char *name, *title;
        void (*write)(buffer *out, const setup_facts *f);
    } agents[] = {
        {"codex", "Codex CLI", write_codex},
        {"claude", "Claude Code", write_claude},
        {"opencode", "opencode", write_opencode},
        {"aider", "aider", write_aider},
    };
    bool is_known = false;
    for (size_t i = 0; i < LENGTH_OF(agents); i++) {
        if (*agent && strcmp(agent, agents[i].name) != 0) continue;
        buffer_format(out, "%s# %s\n", is_known ? "\n" : "", agents[i].title);
        agents[i].write(out, facts);
        is_known = true;
    }
    return is_known;
}
