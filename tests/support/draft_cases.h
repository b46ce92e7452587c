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
    int n_rows;              // chained greedy MTP drafts, or the rows of a block after its first
    const char *logits;      // little-endian f32, n_rows x n_vocab
    const infer_token *path; // DFlash 2's greedy draft, of n_rows; else NULL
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
     draft_prompt, 40, 3, "tests/fixtures/drafts/qwen35-mtp.f32", NULL},
    {"qwen35moe-mtp", "tests/fixtures/drafts/qwen35moe-mtp.gguf",
     NULL,
     draft_prompt, 40, 3, "tests/fixtures/drafts/qwen35moe-mtp.f32", NULL},
    {"glm-dsa-mtp", "tests/fixtures/drafts/glm-dsa-mtp.gguf",
     NULL,
     draft_prompt, 40, 3, "tests/fixtures/drafts/glm-dsa-mtp.f32", NULL},
    {"dflash", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash.f32", NULL},
    {"dflash-window", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash-window.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash-window.f32", NULL},
    {"dflash-causal", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash-causal.gguf",
     draft_prompt, 40, 7, "tests/fixtures/drafts/dflash-causal.f32", NULL},
    {"qwen4exp-mtp", "tests/fixtures/models/qwen4exp.gguf",
     "tests/fixtures/drafts/qwen4exp-mtp.gguf",
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/qwen4exp-mtp.f32", NULL},
    {"qwen4exp-mtp-shared", "tests/fixtures/models/qwen4exp.gguf",
     "tests/fixtures/drafts/qwen4exp-mtp-shared.gguf",
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/qwen4exp-mtp-shared.f32", NULL},
    {"glm5-next-mtp", "tests/fixtures/models/glm5-next.gguf",
     NULL,
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/glm5-next-mtp.f32", NULL},
    {"glm4moe-mtp", "tests/fixtures/models/glm4moe.gguf",
     NULL,
     draft_second_prompt, 40, 3, "tests/fixtures/drafts/glm4moe-mtp.f32", NULL},
    {"deepseek4-mtp", "tests/fixtures/models/deepseek4.gguf",
     "tests/fixtures/drafts/deepseek4-mtp.gguf",
     (const infer_token[]){
         147, 27, 94, 68, 224, 92, 229, 46, 149, 263, 124, 178, 93, 274, 98, 166, 216, 220, 232,
         191, 104, 89, 2, 187, 86, 256, 262, 168, 292, 146, 120, 281, 158, 73, 108, 269, 202, 153,
         36, 267, 285, 75, 59, 20, 33, 123, 238, 2, 136, 3, 154, 266, 215, 261, 211, 55, 0, 140,
         291, 166, 196, 122, 296, 299, 213, 46, 198, 218, 169, 299, 95, 31, 271, 294, 109, 88, 76,
         36, 46, 266, 201, 63, 235, 271, 92, 209, 238, 88, 85, 24, 89, 95, 42, 46, 85, 86, 130, 55,
         243, 94, 39, 208, 296, 261, 110, 292, 239, 232, 217, 29, 24, 292, 300, 195, 212, 60, 220,
         128, 50, 55, 63, 76, 212, 113, 183, 141, 80, 122,
     }, 128, 3, "tests/fixtures/drafts/deepseek4-mtp.f32", NULL},
    {"dflash2-qwen35", "tests/fixtures/models/qwen35.gguf",
     "tests/fixtures/drafts/dflash2-qwen35.gguf",
     (const infer_token[]){
         261, 283, 177, 131, 290, 85, 234, 21, 3, 28, 177, 155, 193, 182, 208, 34, 108, 160, 4, 167,
         300, 157, 175, 63, 14, 127, 195, 135, 248, 56, 269, 212, 30, 59, 231, 76, 167, 258, 43,
         259,
     }, 40, 7, "tests/fixtures/drafts/dflash2-qwen35.f32", (const infer_token[]){
         6, 66, 151, 38, 248, 258, 151,
     }},
    {"dflash2-qwen4exp", "tests/fixtures/models/qwen4exp.gguf",
     "tests/fixtures/drafts/dflash2-qwen4exp.gguf",
     (const infer_token[]){
         282, 264, 225, 230, 97, 293, 148, 54, 231, 122, 293, 192, 293, 267, 61, 16, 34, 237, 157,
         255, 138, 293, 61, 239, 293, 194, 19, 80, 109, 2, 137, 77, 173, 61, 28, 249, 77, 104, 219,
         58,
     }, 40, 7, "tests/fixtures/drafts/dflash2-qwen4exp.f32", (const infer_token[]){
         145, 136, 68, 152, 233, 291, 20,
     }},
    {"dflash2-glm5-next", "tests/fixtures/models/glm5-next.gguf",
     "tests/fixtures/drafts/dflash2-glm5-next.gguf",
     (const infer_token[]){
         169, 26, 93, 193, 44, 174, 279, 98, 58, 106, 187, 220, 114, 59, 46, 128, 212, 233, 247,
         206, 75, 85, 106, 1, 196, 147, 254, 298, 100, 130, 196, 229, 122, 105, 68, 166, 197, 130,
         27, 101,
     }, 40, 7, "tests/fixtures/drafts/dflash2-glm5-next.f32", (const infer_token[]){
         270, 274, 209, 274, 154, 285, 285,
     }},
    {"dflash2-inkling2_loop", "tests/fixtures/models/inkling2_loop.gguf",
     "tests/fixtures/drafts/dflash2-inkling2_loop.gguf",
     (const infer_token[]){
         129, 69, 73, 15, 264, 237, 223, 57, 247, 239, 272, 46, 190, 116, 185, 69, 127, 228, 73,
         107, 15, 160, 219, 268, 82, 137, 280, 183, 142, 145, 105, 22, 290, 159, 244, 272, 1, 191,
         197, 107,
     }, 40, 7, "tests/fixtures/drafts/dflash2-inkling2_loop.f32", (const infer_token[]){
         39, 288, 288, 105, 39, 180, 250,
     }},
};
// clang-format on

#endif
