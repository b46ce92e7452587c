// panel.h: the layout in which the CPU multiplies matrices.
//
// A panel is 32 rows with their fields interleaved: what lies at byte `o` of each row lies at byte
// 32 o of the panel, as 32 words, halves or bytes side by side. So a panel is no larger than its
// rows, it is read from start to end, and each vector lane has a row to itself. No sum crosses
// lanes, which is why every tier and every batch size adds in the same order.
#ifndef INFER_PANEL_H
#define INFER_PANEL_H

#include "model/format.h"

enum { PANEL_ROWS = 32 };

// Interleaves rows, which are in the layout of a GGUF file, into a panel.
INFER_PRIVATE void panel_pack(uint8_t *panel, const uint8_t *const rows[PANEL_ROWS],
                              const format *f, size_t row_bytes);

// The reverse.
INFER_PRIVATE void panel_unpack(uint8_t *const rows[PANEL_ROWS], const uint8_t *panel,
                                const format *f, size_t row_bytes);

// Copies bytes [from, to) of one row out of a panel. The range must be whole blocks.
INFER_PRIVATE void panel_extract(uint8_t *out, const uint8_t *panel, int row, const format *f,
                                 size_t from, size_t to);

#endif
