// For each weight type and precision: which micro-kernels multiply it, and how their input rows are encoded.
#pragma once

#include "microkernels.h"

namespace visum {

enum Encoding { FLOATS, WORDS, BYTES, ENCODINGS };

using Tile = void (*)(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, TileSums& out);

// How one matrix is multiplied.
struct Method {
    Encoding encoding;
    int64_t panel_bytes;
    int height;
    Tile tiles[TILE_ROWS];  // by the number of rows, less one
    void (*widen)(const uint8_t* panel, int inputs, float* to);
};

// `inputs` is a multiple of GROUP. It throws for an unknown type.
Method method_for(int type, int inputs, bool exact);

int64_t row_stride(Encoding encoding, int64_t inputs);
void encode_row(Encoding encoding, const float* values, int inputs, uint8_t* to);

}  // namespace visum
