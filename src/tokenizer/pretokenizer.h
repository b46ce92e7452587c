// pretokenizer.h: splits text into pieces, such as words. No BPE merge crosses two pieces.
#ifndef INFER_PRETOKENIZER_H
#define INFER_PRETOKENIZER_H

#include "base/base.h"

typedef enum pretokenizer {
    PRETOKENIZER_NONE,
    PRETOKENIZER_GPT2,
    PRETOKENIZER_SMOLLM,
    PRETOKENIZER_LLAMA3,
    PRETOKENIZER_QWEN2,
    PRETOKENIZER_QWEN35,
    PRETOKENIZER_GPT4O,
    PRETOKENIZER_KIMI,
    PRETOKENIZER_DEEPSEEK,
} pretokenizer;

// Text is cut into sections, and each section into pieces as if it were the whole text. These give
// the size of the one that `rest` begins with, which is 0 only if `rest` is empty.
INFER_PRIVATE size_t pretokenizer_section(pretokenizer kind, text rest);
INFER_PRIVATE size_t pretokenizer_next(pretokenizer kind, text rest);

#endif
