// tokenizer.c: picks the tokenizer that a file names, and takes text through it: special tokens are
// cut out, what lies between them is split into pieces, and each piece is merged.
#include "tokenizer/tokenizer.h"

#include "tokenizer/merge.h"
#include "tokenizer/pretokenizer.h"
#include "tokenizer/wordpiece.h"

enum { TOKENIZER_MAX_INPUT = 1 << 29 }; // bytes; keeps every count within an int

typedef struct tokenizer_kind {
    const char *model, *pre; // tokenizer.ggml.model and .pre; a NULL `pre` matches any
    const char *aliases;     // other values of `pre` that mean the same, separated by spaces
    pretokenizer split;
    bool ignore_merges; // a piece that is itself a token is not merged
    bool add_bos;       // the default for tokenizer.ggml.add_bos_token
    bool force_bos;     // BOS is added whatever the file says
    vocabulary_style style;
} tokenizer_kind;

static const tokenizer_kind tokenizer_kinds[] = {
    {"gpt2", "gpt-2",
     "a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v2-de jina-v2-es mellum "
     "modern-bert mpt olmo phi-2 trillion",
     PRETOKENIZER_GPT2, .style.byte_level = true},
    {"gpt2", "smollm", "codeshell command-r exaone mellum2 minerva-7b refact starcoder",
     PRETOKENIZER_SMOLLM, .style.byte_level = true},
    {"gpt2", "llama-bpe", "falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0 pixtral",
     PRETOKENIZER_LLAMA3, .style.byte_level = true, .ignore_merges = true, .add_bos = true},
    {"gpt2", "smaug-bpe", "dbrx", PRETOKENIZER_LLAMA3, .style.byte_level = true},
    {"gpt2", "qwen2", "deepseek-r1-qwen f2llmv2 hunyuan kormo megrez solar-open stablelm2",
     PRETOKENIZER_QWEN2, .style.byte_level = true},
    {"gpt2", "qwen35", "", PRETOKENIZER_QWEN35, .style.byte_level = true},
    {"gpt2", "glm4", "chatglm-bpe", PRETOKENIZER_LLAMA3,
     .style = {.byte_level = true, .stops = {"<|user|>", "<|observation|>"}},
     .ignore_merges = true},
    {"gpt2", "minimax-m2", "", PRETOKENIZER_GPT4O,
     .style = {.byte_level = true, .stops = {"[e~[", "<fim_pad>", "<reponame>"}}},
    {"gpt2", "gpt-4o", "", PRETOKENIZER_GPT4O,
     .style = {.byte_level = true, .stops = {"<|return|>", "<|call|>"}, .not_stop = "<|end|>"},
     .ignore_merges = true},
    {"gpt2", "kimi-k2", "", PRETOKENIZER_KIMI,
     .style = {.byte_level = true, .stops = {"[EOS]", "[EOT]"}}, .ignore_merges = true},
    {"gpt2", "joyai-llm", "deepseek-v3 hunyuan-dense", PRETOKENIZER_DEEPSEEK,
     .style = {.byte_level = true, .stops = {"<｜end▁of▁sentence｜>"}}},
    {"gpt2", "inkling2", "", PRETOKENIZER_GPT4O,
     .style = {.byte_level = true,
               .stops = {"<|content_model_end_sampling|>"},
               .not_stop = "<|end_message|>"},
     .ignore_merges = true},
    {"llama", NULL, "", PRETOKENIZER_NONE, .style.scored = true, .add_bos = true},
    {"gemma4", NULL, "", PRETOKENIZER_NONE,
     .style = {.stops = {"<eos>", "<turn|>", "<|tool_response>"}, .not_stop = "</s>"},
     .force_bos = true},
    {"bert", NULL, "", PRETOKENIZER_NONE, .style.wordpiece = true},
};

struct tokenizer {
    const tokenizer_kind *kind;
    vocabulary vocabulary;
    wordpiece wordpiece;
    allocator allocator;
    infer_token added_bos; // what INFER_TOKENIZE_BOS adds, or -1
    infer_token added_eos; // see tokenizer_added_eos
    infer_token unknown;   // for bytes that have no token, or -1
    bool add_space_prefix; // text gets a leading space, and again after each special token
    bool ignore_merges;    // see tokenizer_kind
    infer_token *suppressed;
    int n_suppressed;
};

// ---- Loading

static bool tokenizer_has_pre(const tokenizer_kind *kind, const char *pre) {
    if (!kind->pre || strcmp(kind->pre, pre) == 0) return true;
    for (const char *rest = kind->aliases; *rest;) {
        text alias = {rest, strcspn(rest, " ")};
        if (text_is(alias, pre)) return true;
        rest += alias.size;
        if (*rest == ' ') rest++;
    }
    return false;
}

static bool tokenizer_choose(tokenizer *t, const gguf *g, infer_error *err) {
    const char *model = NULL, *pre = "";
    if (!gguf_get_string(g, VOCABULARY_KEY("model"), &model, err) ||
        !gguf_get_string(g, VOCABULARY_KEY("pre"), &pre, err))
        return false;
    if (!model) return FAIL(err, INFER_ERROR_FORMAT, "%s is missing", VOCABULARY_KEY("model"));

    char models[128] = "", pres[256] = "";
    for (int i = 0; i < COUNT_OF(tokenizer_kinds); i++) {
        t->kind = &tokenizer_kinds[i];
        if (i == 0 || strcmp(t->kind->model, tokenizer_kinds[i - 1].model) != 0)
            list_append(models, sizeof models, t->kind->model);
        if (strcmp(t->kind->model, model) != 0) continue;
        if (tokenizer_has_pre(t->kind, pre)) return true;
        list_append(pres, sizeof pres, t->kind->pre);
    }
    if (!*pres)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "tokenizer '%.80s' is not supported; infer runs %s", model, models);
    if (!*pre)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "%s is missing, as in old files: convert the model again; infer runs %s",
                    VOCABULARY_KEY("pre"), pres);
    return FAIL(err, INFER_ERROR_UNSUPPORTED,
                "pre-tokenizer '%.80s' is not supported; infer runs %s", pre, pres);
}

static bool tokenizer_read_settings(tokenizer *t, const gguf *g, tokenizer_info *info,
                                    infer_error *err) {
    vocabulary *v = &t->vocabulary;
    int last = v->n_tokens - 1, unknown = -1, bos = -1, eos = -1, eot = -1, eom = -1;
    int add_bos = t->kind->add_bos, add_eos = 0, add_space_prefix = v->style.scored;
    if (v->style.scored && last >= 2) { // SentencePiece's defaults
        unknown = 0;
        bos = 1;
        eos = 2;
    }
    const char *arch_name = "";
    if (!gguf_get_string(g, "general.architecture", &arch_name, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("unknown_token_id"), 0, last, &unknown, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("bos_token_id"), 0, last, &bos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eos_token_id"), 0, last, &eos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eot_token_id"), 0, last, &eot, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eom_token_id"), 0, last, &eom, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("add_bos_token"), 0, 1, &add_bos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("add_eos_token"), 0, 1, &add_eos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("add_space_prefix"), 0, 1, &add_space_prefix, err))
        return false;

    const int stops[] = {eos, eot, eom};
    const char *not_stop = v->style.not_stop;
    for (int i = 0; i < COUNT_OF(stops); i++)
        if (stops[i] >= 0 && !(not_stop && text_is(vocabulary_text(v, stops[i]), not_stop)))
            v->flags[stops[i]] |= INFER_TOKEN_STOP;
    t->added_bos = add_bos || t->kind->force_bos ? bos : -1;
    t->added_eos = add_eos ? eos : -1;
    t->unknown = unknown;
    t->add_space_prefix = add_space_prefix;
    // llama.cpp's converter takes SmolLM3's tokenizer for smaug-bpe, which merges every piece. But
    // its tokenizer.json sets ignore_merges, and its merges cannot make 588 of its tokens.
    t->ignore_merges = t->kind->ignore_merges || strcmp(arch_name, "smollm3") == 0;
    *info = (tokenizer_info){.n_tokens = v->n_tokens, .bos = bos, .eos = eos};
    return true;
}

// BERT's texts always begin with [CLS] and end with [SEP].
static bool tokenizer_read_wordpiece(tokenizer *t, const gguf *g, tokenizer_info *info,
                                     infer_error *err) {
    if (!wordpiece_load(&t->wordpiece, &t->vocabulary, g, err)) return false;
    info->bos = t->added_bos = t->wordpiece.start;
    info->eos = t->added_eos = t->wordpiece.separator;
    return true;
}

// Ids outside the vocabulary are ignored, as in llama.cpp.
static bool tokenizer_read_suppressed(tokenizer *t, const gguf *g, arena *a, infer_error *err) {
    const gguf_value *ids = gguf_find(g, VOCABULARY_KEY("suppress_tokens"));
    if (!ids || ids->count == 0) return true;
    if (!gguf_is(ids, GGUF_INTEGER) || ids->count > VOCABULARY_MAX_TOKENS)
        return FAIL(err, INFER_ERROR_FORMAT, "%.*s must be a list of token ids",
                    TEXT_ARGS(ids->name));
    t->suppressed = arena_reserve(a, (size_t)ids->count, sizeof *t->suppressed, err);
    if (!t->suppressed) return false;
    for (uint64_t i = 0; i < ids->count; i++) {
        double id = gguf_number_at(ids, i);
        if (id >= 0 && id < t->vocabulary.n_tokens)
            t->suppressed[t->n_suppressed++] = (infer_token)id;
    }
    return true;
}

const tokenizer *tokenizer_load(const gguf *g, arena *a, tokenizer_info *info, infer_error *err) {
    tokenizer *t = arena_alloc(a, 1, sizeof *t, err);
    if (!t || !tokenizer_choose(t, g, err)) return NULL;
    if (!vocabulary_load(&t->vocabulary, g, t->kind->style, a, err)) return NULL;
    if (!tokenizer_read_settings(t, g, info, err)) return NULL;
    if (t->kind->style.wordpiece && !tokenizer_read_wordpiece(t, g, info, err)) return NULL;
    if (!tokenizer_read_suppressed(t, g, a, err)) return NULL;
    t->allocator = a->allocator;
    return t;
}

// ---- Encoding

typedef struct tokenizer_job {
    const tokenizer *tokenizer;
    merger merger;
    infer_token *tokens;
    int capacity, count;
    infer_token last;
} tokenizer_job;

static void tokenizer_emit(void *user, infer_token token) {
    tokenizer_job *job = user;
    if (job->count < job->capacity) job->tokens[job->count] = token;
    job->count++;
    job->last = token;
}

// Byte fallback: emits a <0xNN> token for each byte. As in SentencePiece, one unknown token stands
// for a whole run of bytes that have no token.
static void tokenizer_emit_bytes(tokenizer_job *job, const char *bytes, int size) {
    const tokenizer *t = job->tokenizer;
    for (int i = 0; i < size; i++) {
        infer_token token = t->vocabulary.byte_tokens[(uint8_t)bytes[i]];
        if (token >= 0)
            tokenizer_emit(job, token);
        else if (t->unknown >= 0 && job->last != t->unknown)
            tokenizer_emit(job, t->unknown);
    }
}

static bool tokenizer_encode_piece(tokenizer_job *job, text piece, infer_error *err) {
    const tokenizer *t = job->tokenizer;
    infer_token whole = t->ignore_merges ? vocabulary_find(&t->vocabulary, piece) : -1;
    if (whole >= 0) {
        tokenizer_emit(job, whole);
        return true;
    }
    merger *m = &job->merger;
    if (!merge_piece(m, piece, t->add_space_prefix, err)) return false;
    for (int at = 0; at < m->size; at = m->symbols[at].next) {
        if (m->symbols[at].token >= 0)
            tokenizer_emit(job, m->symbols[at].token);
        else
            tokenizer_emit_bytes(job, m->bytes + at, m->symbols[at].next - at);
    }
    return true;
}

static text tokenizer_after(text t, size_t size) { return (text){t.data + size, t.size - size}; }

static bool tokenizer_encode_plain(tokenizer_job *job, text rest, infer_error *err) {
    if (job->tokenizer->kind->style.wordpiece) {
        wordpiece_encode(&job->tokenizer->wordpiece, rest, tokenizer_emit, job);
        return true;
    }
    pretokenizer split = job->tokenizer->kind->split;
    while (rest.size) {
        text section = {rest.data, pretokenizer_section(split, rest)};
        rest = tokenizer_after(rest, section.size);
        while (section.size) {
            text piece = {section.data, pretokenizer_next(split, section)};
            if (!tokenizer_encode_piece(job, piece, err)) return false;
            section = tokenizer_after(section, piece.size);
        }
    }
    return true;
}

static bool tokenizer_encode_all(tokenizer_job *job, text rest, bool with_control,
                                 infer_error *err) {
    const vocabulary *v = &job->tokenizer->vocabulary;
    for (size_t at = 0; at < rest.size;) {
        infer_token special = vocabulary_match_special(v, tokenizer_after(rest, at), with_control);
        if (special < 0) {
            at++;
            continue;
        }
        if (!tokenizer_encode_plain(job, (text){rest.data, at}, err)) return false;
        tokenizer_emit(job, special);
        rest = tokenizer_after(rest, at + vocabulary_text(v, special).size);
        at = 0;
    }
    return tokenizer_encode_plain(job, rest, err);
}

static bool tokenizer_check_arguments(text input, unsigned flags, const infer_token *tokens,
                                      int capacity, infer_error *err) {
    if (!input.data && input.size) return FAIL(err, INFER_ERROR_ARGUMENT, "the text is NULL");
    if (input.size > TOKENIZER_MAX_INPUT)
        return FAIL(err, INFER_ERROR_ARGUMENT, "the text has %zu bytes; the limit is %d",
                    input.size, TOKENIZER_MAX_INPUT);
    if (flags & ~(unsigned)(INFER_TOKENIZE_BOS | INFER_TOKENIZE_SPECIAL | INFER_TOKENIZE_PLAIN))
        return FAIL(err, INFER_ERROR_ARGUMENT, "unknown tokenizer flags in %#x", flags);
    if (flags & INFER_TOKENIZE_SPECIAL && flags & INFER_TOKENIZE_PLAIN)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "INFER_TOKENIZE_SPECIAL and INFER_TOKENIZE_PLAIN exclude each other");
    if (capacity < 0)
        return FAIL(err, INFER_ERROR_ARGUMENT, "capacity is %d; it must be at least 0", capacity);
    if (capacity && !tokens)
        return FAIL(err, INFER_ERROR_ARGUMENT, "capacity is %d, but tokens is NULL", capacity);
    return true;
}

int tokenizer_encode(const tokenizer *t, text input, unsigned flags, infer_token *tokens,
                     int capacity, infer_error *err) {
    if (!tokenizer_check_arguments(input, flags, tokens, capacity, err)) return -1;
    tokenizer_job job = {
        .tokenizer = t,
        .merger = {.vocabulary = &t->vocabulary, .scratch = {.allocator = t->allocator}},
        .tokens = tokens,
        .capacity = capacity,
        .last = -1,
    };
    bool with_control = flags & INFER_TOKENIZE_SPECIAL;
    if (flags & INFER_TOKENIZE_BOS && t->added_bos >= 0) {
        // A chat template may have written the BOS token already.
        infer_token first = vocabulary_match_special(&t->vocabulary, input, with_control);
        if (first != t->added_bos) tokenizer_emit(&job, t->added_bos);
    }
    bool ok = flags & INFER_TOKENIZE_PLAIN ? tokenizer_encode_plain(&job, input, err)
                                           : tokenizer_encode_all(&job, input, with_control, err);
    arena_free(&job.merger.scratch);
    return ok ? job.count : -1;
}

text tokenizer_text(const tokenizer *t, infer_token token) {
    bool exists = token >= 0 && token < t->vocabulary.n_tokens;
    return exists ? vocabulary_text(&t->vocabulary, token) : text_of("");
}

unsigned tokenizer_flags(const tokenizer *t, infer_token token) {
    return token >= 0 && token < t->vocabulary.n_tokens ? t->vocabulary.flags[token] : 0;
}

infer_token tokenizer_added_eos(const tokenizer *t) { return t->added_eos; }

const infer_token *tokenizer_suppressed(const tokenizer *t, int *n_tokens) {
    *n_tokens = t->n_suppressed;
    return t->suppressed;
}
