// The micro-kernel for ARM's i8mm extension. smmla multiplies two rows by two outputs over eight inputs, so a vector of
// sums is [row][output], two by two. The float operations on each sum are byte_tile's, and so are the results.
#pragma once
#include "byte_tiles.h"

namespace visum {

// From two steps of four outputs to eight inputs of the first two outputs, and eight of the other two.
inline void pair_outputs(Ints (&steps)[2]) {
    const Ints first = vzip1q_s32(steps[0], steps[1]);
    steps[1] = vzip2q_s32(steps[0], steps[1]), steps[0] = first;
}

template <class Format, int ROWS>
void i8mm_tile(const uint8_t* rows, int64_t stride, const uint8_t* panel, int inputs, Lookahead ahead, TileSums& out) {
    constexpr int PAIRS = ROWS / 2, COUNT = 4, SUB_BLOCK = Format::SUB_BLOCK;  // COUNT pairs of outputs
    const auto by_row = [](Floats first, Floats second) {
        return vcombine_f32(vget_low_f32(first), vget_low_f32(second));
    };
    ahead.spread_over(inputs / GROUP * PANEL / (2 * COUNT));
    for (int output = 0; output < PANEL; output += 2 * COUNT) {
        Floats totals[PAIRS][COUNT] = {};
        for (int group = 0; group < inputs / GROUP; group++) {
            ahead.fetch();
            const uint8_t* header = panel + group * Format::PACKED_BYTES;
            const auto input = [&](int r) { return reinterpret_cast<const ByteGroup*>(rows + r * stride) + group; };
            const auto factors = [&](int which, int sub, int v) {
                return Floats(vdupq_n_u64(load<uint64_t>(header + Format::factors_at(which, sub, output + 2 * v))));
            };
            const auto add_sub_block = [&]<int FIRST>() __attribute__((always_inline)) {
                Ints sums[PAIRS][COUNT] = {};
                UNROLL for (int i = FIRST; i < FIRST + SUB_BLOCK; i += 8) {
                    const uint8_t* lines = header + Format::HEADER + i / 4 * LINE + 4 * output;
                    UNROLL for (int p = 0; p < PAIRS; p++) {
                        const int8x16_t both =
                            vcombine_s8(vld1_s8(input(2 * p)->levels + i), vld1_s8(input(2 * p + 1)->levels + i));
                        UNROLL for (int v = 0; v < COUNT; v++) {
                            sums[p][v] =
                                vmmlaq_s32(sums[p][v], both, load<int8x16_t>(lines + v % 2 * LINE + v / 2 * 16));
                        }
                    }
                }
                UNROLL for (int p = 0; p < PAIRS; p++) {
                    const ByteGroup &first = *input(2 * p), &second = *input(2 * p + 1);
                    const Floats scales = by_row(splat(first.scale), splat(second.scale));
                    UNROLL for (int v = 0; v < COUNT; v++) {
                        totals[p][v] =
                            fma(to_floats(sums[p][v]), factors(0, FIRST / SUB_BLOCK, v) * scales, totals[p][v]);
                        if constexpr (Format::HAS_MINIMUM) {
                            constexpr int START = FIRST / 4, END = START + SUB_BLOCK / 4;
                            const Floats negated =
                                by_row(first.negated_sum_of<START, END>(), second.negated_sum_of<START, END>());
                            totals[p][v] = fma(factors(1, FIRST / SUB_BLOCK, v), negated, totals[p][v]);
                        }
                    }
                }
            };
            add_sub_block.template operator()<0>();
            if constexpr (SUB_BLOCK < GROUP) add_sub_block.template operator()<SUB_BLOCK>();
        }
        UNROLL for (int p = 0; p < PAIRS; p++) {
            UNROLL for (int v = 0; v < COUNT; v++) {
                store(&out[2 * p][output + 2 * v], vget_low_f32(totals[p][v]));
                store(&out[2 * p + 1][output + 2 * v], vget_high_f32(totals[p][v]));
            }
        }
    }
}

}  // namespace visum
