// GEMM micro-kernels: a register tile of a few input rows times one packed panel. They neither allocate nor schedule.
//
// Every output is summed in input order by the same operations, whatever the tile's shape. A row's result therefore
// depends neither on the thread count nor on the rows beside it. Those for quantised weights are in byte_tiles.h.
#pragma once
#include <type_traits>

#include "formats.h"

namespace visum {

constexpr int TILE_ROWS = 6;
constexpr int PREFETCH_DISTANCE = 4096;  // one stream fetched this far ahead outruns several left to the hardware

using TileSums = float[TILE_ROWS][PANEL];

// Weights that will be wanted soon. A tile spreads their prefetches over its work, so that reading overlaps arithmetic.
struct Lookahead {
    const uint8_t* next;
    int64_t bytes;

    // Makes `fetch` cover the bytes in this many calls.
    INLINE void spread_over(int64_t fetches) { bytes = uint32_t(bytes + fetches - 1) / uint32_t(fetches); }
    INLINE void fetch() { __builtin_prefetch(next), next += bytes; }
};

// How many vectors of outputs a tile of ROWS rows computes at once. Few rows take the whole panel in one pass.
constexpr int ONE_PASS_ROWS = 2;
template <int ROWS>
constexpr int VECTORS = ROWS <= ONE_PASS_ROWS ? PANEL / LANES : TILE_VECTORS;

// Calls visit with the smallest tile height that covers `rows`. The operand must have a spare row for it to read.
template <int TALLEST = TILE_ROWS, class Visit>
INLINE void with_height(int64_t rows, const Visit& visit) {
    if (rows == 1) return visit(std::integral_constant<int, 1>{});
    if (rows == 2) return visit(std::integral_constant<int, 2>{});
    if (rows <= 4) return visit(std::integral_constant<int, 4>{});
    visit(std::integral_constant<int, TALLEST>{});
}

// The two products whose input lanes need no scale of their own.
struct FloatDot {
    using Sum = Floats;
    static constexpr int PER_LANE = 1;
    static INLINE Sum add(Sum sums, Floats line, const uint8_t* lane) {
        return fma(line, splat(load<float>(lane)), sums);
    }
    static INLINE Floats finish(Sum sums) { return sums; }
};

#ifdef WORD_PRODUCTS
struct WordDot {
    using Sum = Ints;
    static constexpr int PER_LANE = 2;
    static INLINE Sum add(Sum sums, Ints line, const uint8_t* lane) {
        return dot_words(sums, line, splat(load<int32_t>(lane)));
    }
    static INLINE Floats finish(Sum sums) { return to_floats(sums); }
};
using FastDot = WordDot;
#else
using FastDot = FloatDot;
#endif

// sums[row][vector] += the product of each of the row's lanes with line(step, vector).
template <class Dot, int ROWS, int COUNT, class Line>
INLINE void accumulate(typename Dot::Sum (&sums)[ROWS][COUNT], const uint8_t* rows, int64_t stride, int64_t steps,
                       const Line& line) {
    UNROLL_BY(2) for (int64_t step = 0; step < steps; step++) {
        typename Dot::Sum weights[COUNT];
        UNROLL for (int v = 0; v < COUNT; v++) weights[v] = line(step, v);
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < COUNT; v++) {
                sums[r][v] = Dot::add(sums[r][v], weights[v], rows + r * stride + 4 * step);
            }
        }
    }
}

template <int ROWS, int COUNT>
INLINE void store_tile(const Floats (&sums)[ROWS][COUNT], int output, TileSums& out) {
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < COUNT; v++) store(&out[r][output + v * LANES], sums[r][v]);
    }
}

// Rows of floats.
template <class Format, int ROWS>
void float_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, Lookahead ahead, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, SIZE = Format::BLOCK_BYTES;
    ahead.spread_over(inputs * PANEL / (COUNT * LANES) * divide_up(COUNT * LANES * SIZE, 64));
    for (int output = 0; output < PANEL; output += COUNT * LANES) {
        Floats sums[ROWS][COUNT] = {};
        accumulate<FloatDot>(sums, rows, stride, inputs, [&](int64_t step, int v) {
            if (v * LANES * SIZE % 64 == 0) ahead.fetch();
            return Format::widen(panel + (step * PANEL + output + v * LANES) * SIZE);
        });
        store_tile(sums, output, out);
    }
}

#ifdef WORD_PRODUCTS
// Rows of int16, each followed by a float scale for every chunk.
template <int ROWS>
void word_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, Lookahead ahead, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, CHUNK = WordChunks::CHUNK;
    ahead.bytes -= ahead.bytes % inputs;  // scales aside: a step of 65 bytes would skip lines
    ahead.spread_over(inputs);
    for (int first = 0; first < inputs; first += CHUNK, panel += WordChunks::panel_bytes(CHUNK)) {
        for (int output = 0; output < PANEL; output += COUNT * LANES) {
            const uint8_t* scales = panel + 4 * output;
            Ints sums[ROWS][COUNT] = {};
            const int steps = std::min(CHUNK, inputs - first) / 2;
            accumulate<WordDot>(sums, rows + 2 * first, stride, steps, [&](int64_t step, int v) {
                if (v * LANES % 16 == 0) ahead.fetch();
                return load<Ints>(scales + (1 + step) * LINE + 4 * v * LANES);
            });
            UNROLL for (int r = 0; r < ROWS; r++) {
                const float row_scale = load<float>(rows + r * stride + 2 * inputs + 4 * (first / CHUNK));
                UNROLL for (int v = 0; v < COUNT; v++) {
                    float* total = &out[r][output + v * LANES];
                    const Floats scale = load(scales + 4 * v * LANES) * row_scale;
                    store(total, fma(to_floats(sums[r][v]), scale, first ? load(total) : Floats{}));
                }
            }
        }
        if constexpr (ROWS <= ONE_PASS_ROWS) ahead.fetch(), ahead.fetch();
    }
}
#endif

}  // namespace visum
