// The seam between the GEMM and its micro-kernels. A method states its tile, and brings the packers of its two
// operands.
#pragma once

#include "microkernels.h"

namespace visum {

enum Encoding { FLOATS, WORDS, BYTES, ENCODINGS };

using Tile = void (*)(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, Lookahead ahead,
                      TileSums& out);

// How one matrix is multiplied. All the methods for a weight type and precision give the same bits.
struct Method {
    Encoding encoding;  // of the rows
    int64_t panel_bytes;
    int height;
    Tile tiles[TILE_ROWS];  // by the number of rows, less one
    // If not null, the tiles take a panel as this rewrites it in a task's scratch.
    void (*unpack)(const uint8_t* panel, int inputs, uint8_t* to);
    int64_t unpacked_bytes;

    const uint8_t* prepare(const uint8_t* panels, int64_t count, int inputs, uint8_t* scratch) const {
        if (!unpack) return panels;
        return unpack(panels, int(count) * inputs, scratch), scratch;
    }
    int64_t prepared_bytes() const { return unpack ? unpacked_bytes : panel_bytes; }

    // For the tile that starts at `row`, of the `rows` that go through a panel before those go through `next`.
    Lookahead lookahead(const uint8_t* panel, const uint8_t* next, int64_t row, int64_t rows) const {
        if (rows <= ONE_PASS_ROWS && !unpack) return {panel + PREFETCH_DISTANCE, panel_bytes};
        const int64_t share = uint32_t(panel_bytes) / uint32_t(divide_up(rows, height));
        return {next + uint32_t(row) / uint32_t(height) * share, share};
    }
};

// The quickest for about this many rows. `inputs` is a multiple of GROUP. It throws for an unknown type.
Method method_for(int type, int inputs, bool exact, int64_t rows);

int64_t row_stride(Encoding encoding, int64_t inputs);
void encode_row(Encoding encoding, const float* values, int inputs, uint8_t* to);

}  // namespace visum
