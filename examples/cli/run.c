// run.c: the run command: one prompt, one reply.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/reply.h"

static bool read_prompt(const cli_options *options, buffer *text, infer_error *error) {
    if (!input_read_prompt(text, options->prompt, options->file, error)) return false;
    return text->size || options->raw ||
           FAILURE(error, INFER_ERROR_ARGUMENT,
                   "the prompt is empty; give one with -p TEXT, with -f FILE or on stdin");
}

static bool tokenize_raw(const infer_model *model, const buffer *text, token_list *prompt,
                         infer_error *error) {
    unsigned flags = INFER_TOKENIZE_BOS | INFER_TOKENIZE_SPECIAL;
    return tokens_add_text(prompt, model, text->data, text->size, flags, error) &&
           (prompt->count ||
            FAILURE(error, INFER_ERROR_ARGUMENT,
                    "the prompt is empty, and the model starts from no BOS token"));
}

static bool answer(replier *r, const token_list *prompt, infer_error *error) {
    reply outcome;
    interrupt_catch(false);
    if (!replier_answer(r, prompt, &outcome, error)) return false;
    if (outcome.end == REPLY_INTERRUPTED)
        return FAILURE(error, INFER_ERROR_CANCELLED, "interrupted");
    if (!outcome.begun)
        return FAILURE(error, INFER_ERROR_CONTEXT_FULL,
                       "the prompt's %d tokens leave no room for a reply in a context of %d; "
                       "shorten it or raise -c",
                       prompt->count, r->n_ctx);
    if (outcome.end == REPLY_CONTEXT_FULL)
        note("The reply was cut short: the context of %d tokens is full. A larger -c gives more.",
             r->n_ctx);
    return true;
}

bool command_run(const cli_options *options, infer_error *error) {
    buffer text = {0};
    token_list prompt = {0};
    replier r = {0};
    // The model is checked before the user types a prompt, and the prompt before the weights load.
    bool ok = replier_open(&r, options, error);
    if (ok) ok = read_prompt(options, &text, error);
    if (ok) ok = replier_load(&r, error);
    if (ok && options->raw) ok = tokenize_raw(r.model, &text, &prompt, error);
    if (ok && !options->raw) ok = format_add_turn(&r.format, &prompt, r.model, text.data, error);
    if (ok) ok = answer(&r, &prompt, error);
    replier_close(&r);
    tokens_free(&prompt);
    buffer_free(&text);
    return ok;
}
