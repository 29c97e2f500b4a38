// The GEMM's micro-kernels for quantised weights, and the 8-bit rows that they take.
#pragma once
#include <functional>

#include "microkernels.h"
#include "rows.h"

namespace visum {

// 32 inputs in 8 bits, with the sums that take a format's offset or minimum out of the products.
struct ByteGroup {
    int8_t levels[GROUP];
    float scale;
    float negated_sum;  // of the values
    // -128 times a sum of levels. With NARROW_SUMS: for each half, those that go into the two words of a lane.
    // Otherwise: all of them, and the first half.
    int32_t corrections[2];

    // What takes `OFFSET` off every weight, for the steps from FIRST to END. They make up a half or the whole.
    template <int OFFSET, int FIRST, int END>
    INLINE Ints correction() const {
        constexpr int SHIFT = 7 - std::countr_zero(unsigned(OFFSET));
        if constexpr (NARROW_SUMS) {
            const Words first = Words(splat(corrections[FIRST / 4])) >> SHIFT;
            return Ints(END - FIRST == 4 ? first : first + (Words(splat(corrections[1])) >> SHIFT));
        }
        return splat((END == 4 ? corrections[1] : corrections[0] - (FIRST ? corrections[1] : 0)) >> SHIFT);
    }

    template <int FIRST, int END>
    INLINE Floats negated_sum_of() const {
        if constexpr (END - FIRST == 8) return splat(negated_sum);
        return to_floats(widen_sums(correction<1, FIRST, END>())) * scale;
    }
};

// What must fit in 127 steps. vpmaddubsw saturates the sum of two neighbouring products, so with NARROW_SUMS the sum of
// two neighbours must fit too: 128 * 255 is safe. And the eight magnitudes that go into one 16-bit sum may come to 255
// after rounding, since a weight's is at most 128. The sum may wrap on the way there.
INLINE float group_extent(const float* values) {
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };  // as integers, a NaN is the largest
    Ints largest{};
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        const Floats value = load(values + i);
        largest = larger(largest, Ints(abs(value)));
        if constexpr (NARROW_SUMS) largest = larger(largest, Ints(abs(value + swap_neighbours(value))));
    }
    auto four = reduce_to_four(largest, larger);
    UNROLL for (int half = 0; NARROW_SUMS && half < GROUP; half += 16) {
        Floats total = abs(load(values + half));
        UNROLL for (int i = LANES; i < 16; i += LANES) total += abs(load(values + half + i));
        const auto steps = reduce_to_four(total, std::plus{});
        four = larger(four, decltype(four)((steps + swap_neighbours(steps)) * (127.0f / 251)));
    }
    return std::bit_cast<float>(reduce(four, larger));
}

INLINE void quantise_group(const float* values, ByteGroup& group) {
    const float step = level_step(group_extent(values), 127), inverse = 1 / step;
    Bits halves{};  // the first half's sums, plus the second's times 2^16
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        const Ints levels = round_to_int(load(values + i) * inverse);
        store_bytes(group.levels + i, levels);
        halves += Bits(levels) << (i & 16);
    }
    auto words = reduce_to_four(halves, std::plus{});
    words += swap_neighbours(words);
    const uint32_t low = words[0], high = words[2];
    const auto first_of = [](uint32_t both) { return int32_t(int16_t(both)); };
    const auto second_of = [](uint32_t both) { return int32_t(both + 0x8000) >> 16; };
    const auto pair = [](int32_t a, int32_t b) { return int32_t(uint16_t(-128 * a) | uint32_t(-128 * b) << 16); };
    const int32_t first = first_of(low + high), sum = first + second_of(low + high);
    group.scale = step;
    group.negated_sum = float(-sum) * step;
    group.corrections[0] = NARROW_SUMS ? pair(first_of(low), first_of(high)) : -128 * sum;
    group.corrections[1] = NARROW_SUMS ? pair(second_of(low), second_of(high)) : -128 * first;
}

// The exact sums of some steps' products.
template <class Format, int FIRST, int END, int ROWS, int COUNT>
INLINE void sum_steps(Ints (&sums)[ROWS][COUNT], const ByteGroup* const (&inputs)[ROWS], const uint8_t* lines,
                      int output) {
    UNROLL for (int r = 0; r < ROWS; r++) {
        Ints start{};
        if constexpr (Format::OFFSET > 0) start = inputs[r]->template correction<Format::OFFSET, FIRST, END>();
        UNROLL for (int v = 0; v < COUNT; v++) sums[r][v] = start;
    }
    UNROLL_STEPS for (int step = FIRST; step < END; step++) {
        Ints weights[COUNT];
        UNROLL for (int v = 0; v < COUNT; v++) weights[v] = Format::levels(lines, step, output + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            dot_bytes(sums[r], weights, splat(load<int32_t>(inputs[r]->levels + 4 * step)));
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < COUNT; v++) sums[r][v] = widen_sums(sums[r][v]);
    }
}

// Adds the products of the sub-block that starts at step FIRST of a group to a tile.
template <class Format, int FIRST, int ROWS, int COUNT>
INLINE void add_sub_block(Floats (&totals)[ROWS][COUNT], const ByteGroup* const (&inputs)[ROWS], const uint8_t* header,
                          int group, int output) {
    constexpr int END = FIRST + Format::SUB_BLOCK / 4;
    // Narrow sums hold only four steps of 8-bit weights. Two wide sums alone would wait on each other's latency.
    constexpr bool HALVED = END - FIRST == 8 && (NARROW_SUMS ? Format::OFFSET == 128 : ROWS * COUNT <= 2);
    const uint8_t* lines = header + Format::HEADER + group * Format::BITS * LINE;
    Ints sums[ROWS][COUNT], later[ROWS][COUNT] = {};
    sum_steps<Format, FIRST, HALVED ? 4 : END>(sums, inputs, lines, output);
    if constexpr (HALVED) sum_steps<Format, 4, 8>(later, inputs, lines, output);
    const int sub_block = (group * GROUP + 4 * FIRST) / Format::SUB_BLOCK;
    UNROLL for (int v = 0; v < COUNT; v++) {
        const Floats scale = Format::factors(header, 0, sub_block, output + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            totals[r][v] = fma(to_floats(sums[r][v] + later[r][v]), scale * inputs[r]->scale, totals[r][v]);
        }
        if constexpr (Format::HAS_MINIMUM) {
            const Floats minimum = Format::factors(header, 1, sub_block, output + v * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                totals[r][v] = fma(minimum, inputs[r]->template negated_sum_of<FIRST, END>(), totals[r][v]);
            }
        }
    }
}

// Rows of ByteGroups. The weights are unpacked in registers, once for all the rows.
template <class Format, int ROWS>
void byte_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, Lookahead ahead, TileSums& out) {
    constexpr int COUNT = VECTORS<ROWS>, GROUPS = Format::BLOCK / GROUP, PASSES = PANEL / (COUNT * LANES);
    // Many tiles share an unpacked panel, and each fetches little.
    constexpr int FETCHES = divide_up(Format::IS_UNPACKED ? 256 : Format::PACKED_BYTES / GROUPS, 64 * PASSES);
    ahead.spread_over(inputs / GROUP * PASSES * FETCHES);
    for (int output = 0; output < PANEL; output += COUNT * LANES) {
        Floats totals[ROWS][COUNT] = {};
        const uint8_t *row_groups = rows, *header = panel;
        for (int block = 0; block < inputs / Format::BLOCK; block++, header += Format::PACKED_BYTES) {
            UNROLL_BY(1) for (int group = 0; group < GROUPS; group++, row_groups += sizeof(ByteGroup)) {
                UNROLL for (int fetch = 0; fetch < FETCHES; fetch++) ahead.fetch();
                const ByteGroup* own[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) own[r] =
                    reinterpret_cast<const ByteGroup*>(row_groups + r * stride);
                add_sub_block<Format, 0>(totals, own, header, group, output);
                if constexpr (Format::SUB_BLOCK < GROUP) add_sub_block<Format, 4>(totals, own, header, group, output);
            }
        }
        store_tile(totals, output, out);
    }
}

template <class Format>
using UnpackedOf = Unpacked<Format::HAS_MINIMUM, Format::SUB_BLOCK>;

// `arrange` may exchange the levels of two steps, for a tile that wants them in another order.
template <class Format, auto arrange = nullptr>
void unpack_panel(const uint8_t* header, int inputs, uint8_t* to) {
    using Wide = UnpackedOf<Format>;
    constexpr int SUB_BLOCKS = GROUP / Format::SUB_BLOCK, GROUPS = Format::BLOCK / GROUP;
    using Levels = uint8_t __attribute__((vector_size(4 * LANES)));
    for (int block = 0; block < inputs / Format::BLOCK; block++, header += Format::PACKED_BYTES) {
        UNROLL_BY(1) for (int group = 0; group < GROUPS; group++, to += Wide::PACKED_BYTES) {
            const uint8_t* lines = header + Format::HEADER + group * Format::BITS * LINE;
            UNROLL_BY(1) for (int output = 0; output < PANEL; output += LANES) {
                UNROLL for (int sub = 0; sub < SUB_BLOCKS; sub++) {
                    UNROLL for (int which = 0; which <= Format::HAS_MINIMUM; which++) {
                        const Floats factors = Format::factors(header, which, group * SUB_BLOCKS + sub, output);
                        store(to + Wide::factors_at(which, sub, output), factors);
                    }
                }
                UNROLL for (int step = 0; step < 8; step += 2) {
                    Ints pair[2];
                    UNROLL for (int i = 0; i < 2; i++) {
                        const Levels levels = Levels(Format::levels(lines, step + i, output));
                        pair[i] = Ints(levels + uint8_t(Wide::OFFSET - Format::OFFSET));
                    }
                    if constexpr (!std::is_null_pointer_v<decltype(arrange)>) arrange(pair);
                    UNROLL for (int i = 0; i < 2; i++)
                        store(to + Wide::HEADER + (step + i) * LINE + 4 * output, pair[i]);
                }
            }
        }
    }
}

// Expands a quantised panel to an F32 one, for exact products.
template <class Format>
void widen_panel(const uint8_t* header, int inputs, uint8_t* widened) {
    float* to = reinterpret_cast<float*>(widened);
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
