// marker_model.h: a vocabulary that has tokens for the markers of every dialect.
#ifndef MARKER_MODEL_H
#define MARKER_MODEL_H

#include "chat/prompt/tokens.h"
#include "common/util.h"
#include "models.h"

enum { MARKER_STOP = 256, MARKER_VOCABULARY = MARKER_STOP + 33 };

// A model without weights. Its tokens are the 256 bytes, a stop token and those markers. It refers
// to `file`, which starts empty and which the caller frees after the model.
infer_model *marker_model(buffer *file);

// The tokens of a literal, in which a marker is its token unless a \b breaks it up.
token_list marker_tokens(const infer_model *model, const char *literal);

#endif
