// draft_cases.h: drafters, and the logits that other implementations compute with them.
// fixtures/make_drafts.py writes this file.
#ifndef DRAFT_CASES_H
#define DRAFT_CASES_H

#include "infer.h"

typedef struct draft_case {
    const char *name, *target;
    const char *draft;         // NULL: the target's own MTP head
    const infer_token *tokens; // the last has not been through the target
    int n_tokens;
    int n_rows;         // chained greedy MTP drafts, or the rows of a block after its first
    const char *logits; // little-endian f32, n_rows x n_vocab
} draft_case;

// clang-format off
static const infer_token draft_prompt[] = {
    256, 44, 213, 288, 225, 1, 26, 273, 178, 118, 294, 213, 22, 107, 95, 33, 67, 76, 209, 174, 146,
    13, 59, 213, 275, 90, 117, 41, 90, 28, 143, 171, 82, 92, 205, 176, 266, 147, 12, 36,
};

static const infer_token draft_second_prompt[] = {
    121, 191, 115, 81, 92, 138, 22, 1, 37, 300, 195, 274, 151, 242, 2, 219, 190, 285, 217, 254, 267,
    113, 172, 267, 79, 113, 258, 171, 121, 219, 299, 101, 269, 89, 230, 229, 132, 142, 153, 150,
};

static const draft_case draft_cases[] = {
    {"qwen35-mtp", "tests/fixtures/models/qwen35.gguf",
     NULL,
     draft_prompt, 40, 3, "tests/fixtures/drafts/qwen35-mtp.f32"},
    {"qwen35moe-mtp", "tests/fixtures/drafts/qwen35moe-mtp.gguf",
     NULL,
     draft_prompt, 40, 3, "tests/fixtures/drafts/qwen35moe-mtp.f32"},
    {"glm-dsa-mtp", "tests/fixtures/drafts/glm-dsa-mtp.gguf",
     NULL,
     draft_prompt, 40, 3, "tests/fixtures/drafts/glm-dsa-mtp.f32"},
    {"dflash", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash.f32"},
    {"dflash-window", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash-window.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash-window.f32"},
    {"dflash-causal", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash-causal.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash-causal.f32"},
    {"qwen4exp-mtp", "tests/fixtures/models/qwen4exp.gguf",
     "tests/fixtures/drafts/qwen4exp-mtp.gguf",
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/qwen4exp-mtp.f32"},
    {"qwen4exp-mtp-shared", "tests/fixtures/models/qwen4exp.gguf",
     "tests/fixtures/drafts/qwen4exp-mtp-shared.gguf",
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/qwen4exp-mtp-shared.f32"},
    {"glm5-next-mtp", "tests/fixtures/models/glm5-next.gguf",
     NULL,
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/glm5-next-mtp.f32"},
    {"glm4moe-mtp", "tests/fixtures/models/glm4moe.gguf",
     NULL,
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/glm4moe-mtp.f32"},
};
// clang-format on

#endif
