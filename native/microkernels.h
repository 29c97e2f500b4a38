// GEMM micro-kernels: a register tile of a few input rows times one packed panel. They neither allocate nor schedule.
//
// Every output is summed in input order by the same operations, whatever the tile's shape. A row's result therefore
// depends neither on the thread count nor on the rows beside it.
#pragma once
#include <type_traits>

#include "formats.h"

namespace visum {

constexpr int TILE_ROWS = 6;
constexpr int PREFETCH_DISTANCE = 4096;  // one stream fetched this far ahead outruns several left to the hardware

using TileSums = float[TILE_ROWS][PANEL];

// How many vectors of outputs a tile of ROWS rows computes at once. Few rows take the whole panel in one pass.
template <int ROWS>
constexpr int VECTORS = ROWS <= 2 ? PANEL / LANES : TILE_VECTORS;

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
    static constexpr int PER_LANE = 1, HEIGHT = TILE_ROWS;
    static INLINE Sum add(Sum sums, Floats line, const uint8_t* lane) {
        return fma(line, splat(load<float>(lane)), sums);
    }
    static INLINE Floats finish(Sum sums) { return sums; }
};

struct WordDot {
    using Sum = Ints;
    static constexpr int PER_LANE = 2, HEIGHT = WINOGRAD ? 4 : TILE_ROWS;
    static INLINE Sum add(Sum sums, Ints line, const uint8_t* lane) {
        return dot_words(sums, line, splat(load<int32_t>(lane)));
    }
    static INLINE Floats finish(Sum sums) { return to_floats(sums); }
};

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

// Where to find `winograd_term` of each row, and of each lane's column.
struct WinogradTerms {
    const void* rows;
    int64_t stride;
    const void* lanes;
};

// As `accumulate`, from zero. Without VNNI the multipliers are the bottleneck, so tall 16-bit tiles use Winograd's
// identity, which is exact in integers: a0 w0 + a1 w1 = (a1 + w0)(a0 + w1) - a0 a1 - w0 w1. `steps` must then be even.
template <class Dot, int ROWS, int COUNT, class Line>
INLINE void multiply(typename Dot::Sum (&sums)[ROWS][COUNT], const uint8_t* rows, int64_t stride, int64_t steps,
                     const WinogradTerms& own, const Line& line) {
    if constexpr (WINOGRAD && Dot::PER_LANE == 2 && ROWS > 2) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const uint32_t of_row = load<uint32_t>(static_cast<const uint8_t*>(own.rows) + r * own.stride);
            UNROLL for (int v = 0; v < COUNT; v++) {
                sums[r][v] = Ints(-of_row - load<Bits>(static_cast<const Bits*>(own.lanes) + v));
            }
        }
        for (int64_t step = 0; step < steps; step += 2) {
            Pairs first[COUNT], second[COUNT];
            UNROLL for (int v = 0; v < COUNT; v++) {
                first[v] = Pairs(line(step, v)), second[v] = Pairs(line(step + 1, v));
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                const uint8_t* lanes = rows + r * stride + 4 * step;
                const Pairs a0 = Pairs(splat(load<int32_t>(lanes))), a1 = Pairs(splat(load<int32_t>(lanes + 4)));
                UNROLL for (int v = 0; v < COUNT; v++) {
                    sums[r][v] = dot_words(sums[r][v], Ints(a1 + first[v]), Ints(a0 + second[v]));
                }
            }
        }
    } else {
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < COUNT; v++) sums[r][v] = typename Dot::Sum{};
        }
        accumulate<Dot>(sums, rows, stride, steps, line);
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
void float_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, SIZE = Format::BLOCK_BYTES;
    for (int output = 0; output < PANEL; output += COUNT * LANES) {
        Floats sums[ROWS][COUNT] = {};
        accumulate<FloatDot>(sums, rows, stride, inputs, [&](int64_t step, int v) {
            const uint8_t* weights = panel + (step * PANEL + output + v * LANES) * SIZE;
            if (v * LANES * SIZE % 64 == 0) __builtin_prefetch(weights + PREFETCH_DISTANCE);
            return Format::widen(weights);
        });
        store_tile(sums, output, out);
    }
}

// Rows of int16, each followed by a float scale and the Winograd terms of every chunk.
template <int ROWS>
void word_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, CHUNK = WordChunks::CHUNK;
    for (int first = 0; first < inputs; first += CHUNK, panel += WordChunks::panel_bytes(CHUNK)) {
        for (int output = 0; output < PANEL; output += COUNT * LANES) {
            const uint8_t* scales = panel + 4 * output;
            const uint8_t* row_scales = rows + 2 * inputs + 8 * (first / CHUNK);
            const int steps = std::min(CHUNK, inputs - first) / 2;
            const WinogradTerms own{row_scales + 4, stride, scales + LINE};
            Ints sums[ROWS][COUNT];
            multiply<WordDot>(sums, rows + 2 * first, stride, steps, own, [&](int64_t step, int v) {
                const uint8_t* weights = scales + (WordChunks::HEADER_LINES + step) * LINE + 4 * v * LANES;
                if (v * LANES % 16 == 0) __builtin_prefetch(weights + PREFETCH_DISTANCE);
                return load<Ints>(weights);
            });
            UNROLL for (int r = 0; r < ROWS; r++) {
                const float row_scale = load<float>(row_scales + r * stride);
                UNROLL for (int v = 0; v < COUNT; v++) {
                    float* total = &out[r][output + v * LANES];
                    const Floats scale = load(scales + 4 * v * LANES) * row_scale;
                    store(total, fma(to_floats(sums[r][v]), scale, first ? load(total) : Floats{}));
                }
            }
        }
    }
}

// 32 inputs in 8 bits, with the sums that take a format's offset or minimum out of the products.
struct ByteGroup {
    int8_t levels[GROUP];
    float scale;
    float negated_sum;       // of the values
    int32_t correction;      // -128 times the sum of the levels
    int32_t low_correction;  // the same for the first 16

    template <int SUB_BLOCK>
    INLINE int32_t correction_of(int sub) const {
        return SUB_BLOCK == GROUP ? correction : sub ? correction - low_correction : low_correction;
    }

    template <int SUB_BLOCK>
    INLINE float negated_sum_of(int sub) const {
        return SUB_BLOCK == GROUP ? negated_sum : float(correction_of<SUB_BLOCK>(sub) >> 7) * scale;
    }
};

// Adds one sub-block's products to a tile.
template <class Format, int ROWS, int COUNT>
INLINE void add_sub_block(Floats (&totals)[ROWS][COUNT], const uint8_t* rows, int64_t stride, const uint8_t* header,
                          int group, int sub, int output) {
    constexpr int SUB_BLOCK = Format::SUB_BLOCK, STEPS = SUB_BLOCK / 4,
                  NARROW = std::min(narrow_steps(Format::LARGEST), STEPS);
    const auto input = [&](int r) -> const ByteGroup& {
        return *reinterpret_cast<const ByteGroup*>(rows + r * stride);
    };
    const uint8_t* lines = header + Format::HEADER + group * Format::BITS * LINE;

    Ints sums[ROWS][COUNT] = {}, narrow[ROWS][COUNT] = {};
    if constexpr (Format::OFFSET > 0) {
        constexpr int SHIFT = 7 - std::countr_zero(unsigned(Format::OFFSET));
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < COUNT; v++) {
                sums[r][v] = splat(input(r).template correction_of<SUB_BLOCK>(sub) >> SHIFT);
            }
        }
    }
    UNROLL_STEPS for (int step = 0; step < STEPS; step++) {
        Ints weights[COUNT];
        UNROLL for (int v = 0; v < COUNT; v++) {
            weights[v] = Format::levels(lines, sub * STEPS + step, output + v * LANES);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            const Ints lane = splat(load<int32_t>(input(r).levels + 4 * (sub * STEPS + step)));
            UNROLL for (int v = 0; v < COUNT; v++) {
                Ints& running = NARROW ? narrow[r][v] : sums[r][v];
                running = dot_bytes<Format::LARGEST>(running, weights[v], lane);
                if constexpr (NARROW > 0) {
                    if ((step + 1) % NARROW == 0) sums[r][v] += widen_sums(running), running = Ints{};
                }
            }
        }
    }
    const int sub_block = group * (GROUP / SUB_BLOCK) + sub;
    UNROLL for (int v = 0; v < COUNT; v++) {
        const Floats scale = Format::factors(header, 0, sub_block, output + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            totals[r][v] = fma(to_floats(sums[r][v]), scale * input(r).scale, totals[r][v]);
        }
        if constexpr (Format::HAS_MINIMUM) {
            const Floats minimum = Format::factors(header, 1, sub_block, output + v * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                totals[r][v] = fma(minimum, splat(input(r).template negated_sum_of<SUB_BLOCK>(sub)), totals[r][v]);
            }
        }
    }
}

// Rows of ByteGroups. The weights are unpacked in registers, once for all the rows.
template <class Format, int ROWS>
void byte_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, GROUPS = Format::BLOCK / GROUP, GROUP_BYTES = Format::PACKED_BYTES / GROUPS;
    for (int output = 0; output < PANEL; output += COUNT * LANES) {
        Floats totals[ROWS][COUNT] = {};
        const uint8_t *row_groups = rows, *header = panel;
        for (int block = 0; block < inputs / Format::BLOCK; block++, header += Format::PACKED_BYTES) {
            UNROLL_BY(1) for (int group = 0; group < GROUPS; group++, row_groups += sizeof(ByteGroup)) {
                if (output == 0) {
                    const uint8_t* ahead = header + group * GROUP_BYTES + PREFETCH_DISTANCE;
                    UNROLL for (int line = 0; line < GROUP_BYTES; line += 64) __builtin_prefetch(ahead + line);
                }
                UNROLL for (int sub = 0; sub < GROUP / Format::SUB_BLOCK; sub++) {
                    add_sub_block<Format>(totals, row_groups, stride, header, group, sub, output);
                }
            }
        }
        store_tile(totals, output, out);
    }
}

// Expands a quantised panel to an F32 one, for exact products.
template <class Format>
void widen_panel(const uint8_t* header, int inputs, float* to) {
    for (int block = 0; block < inputs / Format::BLOCK; block++, header += Format::PACKED_BYTES) {
        for (int first = 0; first < Format::BLOCK; first += 4, to += 4 * PANEL) {
            const uint8_t* lines = header + Format::HEADER + first / GROUP * Format::BITS * LINE;
            for (int output = 0; output < PANEL; output += LANES) {
                const Bits levels = Bits(Format::levels(lines, first % GROUP / 4, output));
                const Floats scale = Format::factors(header, 0, first / Format::SUB_BLOCK, output);
                Floats minimum{};
                if constexpr (Format::HAS_MINIMUM)
                    minimum = Format::factors(header, 1, first / Format::SUB_BLOCK, output);
                UNROLL for (int i = 0; i < 4; i++) {
                    const Ints value = Ints(((levels >> 8 * i) - unsigned(Format::OFFSET)) << 24) >> 24;
                    store(to + i * PANEL + output, scale * to_floats(value) - minimum);
                }
            }
        }
    }
}

}  // namespace visum
