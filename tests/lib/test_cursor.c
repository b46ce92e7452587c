// A session's counters, through the stories of docs/architecture.md. `make sanitize` also checks
// their invariants in every other suite.
#include "engine/cursor.h"

#include "check.h"

typedef enum move_kind { END, PROMPT, STEP, DRAFT, SAMPLE, ACCEPT, REWIND, FORGET } move_kind;

typedef struct move {
    move_kind kind;
    int n;
} move;

static void apply(session_cursor *c, move m) {
    switch (m.kind) {
    case PROMPT: cursor_set_prompt(c, m.n); break;
    case STEP: cursor_advance(c, m.n, 0); break;
    case DRAFT: cursor_advance(c, 1, m.n); break;
    case SAMPLE: cursor_accept(c, false); break;
    case ACCEPT: cursor_accept(c, true); break;
    case REWIND: cursor_rewind(c, m.n); break;
    case FORGET: cursor_forget(c); break;
    case END: break;
    }
}

#define PLAIN                                                                                      \
    { .n_ctx = 4096 }
#define RECURRENT                                                                                  \
    { .n_ctx = 4096, .is_recurrent = true }
#define WINDOWED                                                                                   \
    { .n_ctx = 4096, .window = 128, .window_slack = 512 }

// A prompt of 100 tokens, a sampled token, and two accepted tokens of a draft of three.
#define REPLY                                                                                      \
    {PROMPT, 100}, {STEP, 100}, {SAMPLE, 0}, {DRAFT, 3}, {ACCEPT, 0}, { ACCEPT, 0 }

static void test_moves(void) {
    static const struct {
        const char *name;
        cursor_limits limits;
        move moves[10];
        struct {
            int n_tokens, n_evaluated, checkpoint, n_verified, n_replayed;
            bool has_logits, restore;
        } expected;
    } cases[] = {
        {"half a prompt", RECURRENT, {{PROMPT, 100}, {STEP, 50}}, {100, 50, 0, 0, 0, false, false}},
        {"a prompt", RECURRENT, {{PROMPT, 100}, {STEP, 100}}, {100, 100, 92, 0, 0, true, false}},
        {"accepted drafts", RECURRENT, {REPLY}, {103, 103, 92, 1, 2, true, false}},
        {"a rejected one", RECURRENT, {REPLY, {SAMPLE, 0}}, {104, 103, 92, 0, 2, true, false}},
        {"the next step",
         RECURRENT,
         {REPLY, {SAMPLE, 0}, {STEP, 1}},
         {104, 104, 92, 0, 0, true, false}},
        {"back within the draft",
         RECURRENT,
         {REPLY, {REWIND, 102}},
         {103, 102, 92, 0, 1, false, false}},
        {"back to the checkpoint",
         RECURRENT,
         {REPLY, {REWIND, 97}},
         {103, 92, 92, 0, 0, false, true}},
        {"back before it", RECURRENT, {REPLY, {REWIND, 91}}, {103, 0, 0, 0, 0, false, true}},
        {"a KV cache goes back anywhere",
         PLAIN,
         {REPLY, {REWIND, 91}},
         {103, 91, 0, 0, 0, false, false}},
        {"a window goes back by its slack",
         WINDOWED,
         {{PROMPT, 1000}, {STEP, 1000}, {REWIND, 488}},
         {1000, 488, 0, 0, 0, false, false}},
        {"and no further",
         WINDOWED,
         {{PROMPT, 1000}, {STEP, 1000}, {REWIND, 487}},
         {1000, 0, 0, 0, 0, false, false}},
        {"lost state is rebuilt with its checkpoint",
         RECURRENT,
         {REPLY, {FORGET, 0}, {STEP, 103}},
         {103, 103, 92, 0, 0, true, false}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        session_cursor c = cursor_start(cases[i].limits);
        for (const move *m = cases[i].moves; m->kind != END; m++) apply(&c, *m);
        CHECK(c.n_tokens == cases[i].expected.n_tokens &&
                  c.n_evaluated == cases[i].expected.n_evaluated &&
                  c.checkpoint == cases[i].expected.checkpoint,
              "%s: %d tokens, %d evaluated, a checkpoint at %d", cases[i].name, c.n_tokens,
              c.n_evaluated, c.checkpoint);
        CHECK(c.n_verified == cases[i].expected.n_verified &&
                  c.n_replayed == cases[i].expected.n_replayed,
              "%s: %d verified, %d replayed", cases[i].name, c.n_verified, c.n_replayed);
        CHECK(c.has_logits == cases[i].expected.has_logits &&
                  c.restore == cases[i].expected.restore,
              "%s", cases[i].name);
    }
}

int main(void) {
    RUN(test_moves);
    return check_summary();
}
