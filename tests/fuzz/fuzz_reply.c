// The reply parser under libFuzzer. Its events must keep their promises, and be the same however
// the reply is cut up. The first byte of an input picks the options, and the second the chunks.
#include "fuzz_corpus.h"
#include "marker_model.h"
#include "replies.h"

static json *tools;
static const chat_dialect *dialects[2][N_FAMILIES]; // without tokens for markers, and with

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    tools = json_of(TOOLS);
    buffer file = {0};
    infer_model *model = marker_model(&file);
    for (int family = 0; family < N_FAMILIES; family++) {
        dialects[0][family] = family_dialect(family);
        dialects[1][family] = dialect_with_tokens(family_dialect(family), model, NULL, NULL);
        char *reply = with_quotes(sample_replies[family]);
        buffer seed = {0};
        buffer_add(&seed, (uint8_t[]){(uint8_t)family, 0}, 2);
        buffer_add_string(&seed, reply);
        corpus_add(*argc, *argv, (size_t)family, seed.data, seed.size);
        buffer_free(&seed);
        free(reply);
    }
    infer_model_free(model);
    buffer_free(&file);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    int flags = data[0] / N_FAMILIES;
    reply_options options = {dialects[flags / 8 % 2][data[0] % N_FAMILIES],
                             flags & 4 ? NULL : tools, .in_reasoning = flags & 1};
    reply_text reply = {options, (const char *)data + 2, size - 2, flags & 2};
    const char *fault = chunking_fault(reply, 0, 1 + data[1] % 32, data[1]);
    if (fault) fprintf(stderr, "broken: %s\n", fault), abort();
    return 0;
}
