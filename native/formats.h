// The weight formats of GGUF files: how each is read from the file, and how it lies in memory once packed.
//
// A matrix that is packed for the GEMM is a series of panels of 32 outputs, each read from start to end as one stream.
// Within a panel, a "line" holds 4 bytes for each of the 32 outputs, so that one broadcast input lane multiplies a
// whole line.
#pragma once
#include "api.h"
#include "simd.h"

namespace visum {

constexpr int PANEL = 32;
constexpr int LINE = 4 * PANEL;
constexpr int GROUP = 32;  // inputs that share an 8-bit scale; every row is padded to whole groups

// Float formats. A panel is [input][output] at the stored width, or WordChunks.
struct F32 {
    static constexpr int BLOCK = 1, BLOCK_BYTES = 4;
    static INLINE Floats widen(const uint8_t* from) { return load(from); }
};

struct F16 {
    static constexpr int BLOCK = 1, BLOCK_BYTES = 2;
    static INLINE Floats widen(const uint8_t* from) { return load_halves(from); }
};

struct BF16 {
    static constexpr int BLOCK = 1, BLOCK_BYTES = 2;
    static INLINE Floats widen(const uint8_t* from) { return Floats(Bits(load_words(from)) << 16); }
};

// For each chunk of inputs: a line of float scales, and then a line of int16 pairs for every two inputs.
// 256 products of a 12-bit weight and a 13-bit input just fit a 32-bit sum.
struct WordChunks {
    static constexpr int CHUNK = 256, WEIGHT_LEVELS = 2047, INPUT_LEVELS = 4095;
    static constexpr int64_t panel_bytes(int64_t inputs) { return (divide_up(inputs, CHUNK) + inputs / 2) * LINE; }
};

// Whether float weights become WordChunks.
constexpr bool uses_words([[maybe_unused]] bool exact) {
#ifdef WORD_PRODUCTS
    return !exact;
#else
    return false;
#endif
}

// One block of any quantised format: weight = scale * sub_scale * (level - OFFSET) - minimum * sub_minimum.
struct Block {
    uint8_t levels[256];
    uint16_t scale, minimum;  // halves
    int8_t sub_scales[16], sub_minimums[16];
};

// A packed block is a header, then BITS lines for each group. The header has, for the panel's 32 outputs: the scales,
// the minimums, and in 256-input blocks one byte for each sub-scale and sub-minimum. A group's levels are split into
// planes of 8, 4, 2 or 1 bits; each step of four inputs takes the next field from every byte of a plane.
template <int BITS_, int OFFSET_, bool HAS_MINIMUM_, int SUB_BLOCK_, int BLOCK_, int BLOCK_BYTES_>
struct Quantised {
    static constexpr int BITS = BITS_, OFFSET = OFFSET_, SUB_BLOCK = SUB_BLOCK_, BLOCK = BLOCK_;
    static constexpr int BLOCK_BYTES = BLOCK_BYTES_;
    static constexpr bool HAS_MINIMUM = HAS_MINIMUM_, HAS_SUB_SCALES = BLOCK > SUB_BLOCK;
    static constexpr int LOW_BITS = std::bit_floor(unsigned(BITS)), HIGH_BITS = BITS - LOW_BITS;
    static constexpr int SUB_SCALES_AT = 2 * PANEL * (1 + HAS_MINIMUM);
    static constexpr int SUB_SCALES_BYTES = HAS_SUB_SCALES ? BLOCK / SUB_BLOCK * PANEL : 0;
    static constexpr bool NIBBLE_SCALES = BITS == 2;  // a sub-scale and its sub-minimum share a byte
    static constexpr int HEADER = SUB_SCALES_AT + SUB_SCALES_BYTES * (1 + (HAS_MINIMUM && !NIBBLE_SCALES));
    static constexpr int PACKED_BYTES = HEADER + BLOCK / GROUP * BITS * LINE;
    static constexpr bool IS_UNPACKED = false;

    // The levels of one step, for the outputs from `output` on.
    static INLINE Ints levels(const uint8_t* group, int step, int output) {
        Bits joined = field<LOW_BITS, 0>(group + 4 * output, step);
        if constexpr (HIGH_BITS > 0) joined |= field<HIGH_BITS, LOW_BITS>(group + LOW_BITS * LINE + 4 * output, step);
        return Ints(joined);
    }

    // `which` is 0 for scales and 1 for minimums.
    static INLINE Floats factors(const uint8_t* header, int which, int sub_block, int output) {
        const Floats shared = load_halves(header + 2 * (which * PANEL + output));
        if constexpr (!HAS_SUB_SCALES) return shared;
        const uint8_t* own = header + SUB_SCALES_AT + sub_block * PANEL + output;
        if constexpr (NIBBLE_SCALES) return shared * to_floats(load_bytes(own) >> 4 * which & 15);
        return shared * to_floats(load_signed_bytes(own + which * SUB_SCALES_BYTES));
    }

    static int level_value(uint8_t level) { return level - OFFSET; }

  protected:
    template <int WIDTH, int PLACE>
    static INLINE Bits field(const uint8_t* plane, int step) {
        const Bits bits = load<Bits>(plane + step * WIDTH / 8 * LINE);
        const int shift = step * WIDTH % 8 - PLACE;
        return (shift >= 0 ? bits >> shift : bits << -shift) & ((1u << WIDTH) - 1) * 0x01010101u << PLACE;
    }

    // Adds the file's WIDTH-bit fields to COUNT levels, at bit PLACE. Each RUN of bytes gives all its lowest fields,
    // then all the next ones.
    template <int WIDTH, int RUN, int PLACE, int COUNT>
    static INLINE void spread(const uint8_t* __restrict packed, uint8_t* __restrict levels) {
        for (int first = 0; first < COUNT; first += RUN * 8 / WIDTH, packed += RUN) {
            UNROLL for (int part = 0; part < 8 / WIDTH; part++) {
                for (int i = 0; i < RUN; i++) {
                    uint8_t& level = levels[first + part * RUN + i];
                    level = uint8_t((PLACE ? level : 0) | (packed[i] >> part * WIDTH & ((1 << WIDTH) - 1)) << PLACE);
                }
            }
        }
    }
};

struct Q8_0 : Quantised<8, BYTE_BIAS, false, 32, 32, 34> {
    static INLINE void read(const uint8_t* __restrict from, Block& block) {
        block.scale = load<uint16_t>(from);
        for (int i = 0; i < 32; i++) block.levels[i] = uint8_t(from[2 + i] + BYTE_BIAS);
    }
    static int level_value(uint8_t level) { return int8_t(level - BYTE_BIAS); }
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int BITS, bool HAS_MINIMUM>
struct Legacy
    : Quantised<BITS, HAS_MINIMUM ? 0 : 1 << (BITS - 1), HAS_MINIMUM, 32, 32, 2 + 2 * HAS_MINIMUM + 4 * BITS> {
    static INLINE void read(const uint8_t* from, Block& block) {
        block.scale = load<uint16_t>(from);
        if constexpr (HAS_MINIMUM) block.minimum = load<uint16_t>(from + 2) ^ 0x8000;  // these formats add it
        Legacy::template spread<4, 16, 0, 32>(from + Legacy::BLOCK_BYTES - 16, block.levels);
        if constexpr (BITS == 5) Legacy::template spread<1, 1, 4, 32>(from + Legacy::BLOCK_BYTES - 20, block.levels);
    }
};

// IQ4_NL and IQ4_XS: four bits choose from levels that lie closer together near zero.
template <int BLOCK, int BLOCK_BYTES>
struct NonLinear : Quantised<4, BYTE_BIAS, false, 32, BLOCK, BLOCK_BYTES> {
    static constexpr auto biased = [](int value) { return uint8_t(value + BYTE_BIAS); };
    static constexpr uint8_t TABLE[16] = {
        biased(-127), biased(-104), biased(-83), biased(-65), biased(-49), biased(-35), biased(-22), biased(-10),
        biased(1),    biased(13),   biased(25),  biased(38),  biased(53),  biased(69),  biased(89),  biased(113)};

    static INLINE void read(const uint8_t* from, Block& block) {
        block.scale = load<uint16_t>(from);
        NonLinear::template spread<4, 16, 0, BLOCK>(from + BLOCK_BYTES - BLOCK / 2, block.levels);
        if constexpr (BLOCK > GROUP) {
            uint8_t scales[8];
            NonLinear::template spread<4, 1, 0, 8>(from + 4, scales);
            NonLinear::template spread<2, 1, 4, 8>(from + 2, scales);
            for (int i = 0; i < 8; i++) block.sub_scales[i] = int8_t(scales[i] - 32);
        }
    }
    static INLINE Ints levels(const uint8_t* group, int step, int output) {
        return lookup(TABLE, NonLinear::Quantised::levels(group, step, output));
    }
    static int level_value(uint8_t level) { return Q8_0::level_value(TABLE[level]); }
};

// In no file: what the lattice types (IQ1, IQ2 and IQ3_XXS) are widened to. Its levels count eighths.
struct Q8_WIDE : Quantised<8, BYTE_BIAS, false, 16, 256, 274> {
    static INLINE void read(const uint8_t* __restrict from, Block& block) {
        block.scale = load<uint16_t>(from);
        std::memcpy(block.sub_scales, from + 2, 16);
        for (int i = 0; i < 256; i++) block.levels[i] = uint8_t(from[18 + i] + BYTE_BIAS);
    }
    static INLINE Floats factors(const uint8_t* header, int which, int sub_block, int output) {
        return Quantised::factors(header, which, sub_block, output) * 0.125f;
    }
    static float level_value(uint8_t level) { return float(Q8_0::level_value(level)) * 0.125f; }
};

struct Q2_K : Quantised<2, 0, true, 16, 256, 84> {
    static INLINE void read(const uint8_t* from, Block& block) {
        for (int i = 0; i < 16; i++) block.sub_scales[i] = from[i] & 15, block.sub_minimums[i] = int8_t(from[i] >> 4);
        spread<2, 32, 0, 256>(from + 16, block.levels);
        block.scale = load<uint16_t>(from + 80), block.minimum = load<uint16_t>(from + 82);
    }
};

struct Q3_K : Quantised<3, 4, false, 16, 256, 110> {
    static INLINE void read(const uint8_t* from, Block& block) {
        spread<2, 32, 0, 256>(from + 32, block.levels);
        spread<1, 32, 2, 256>(from, block.levels);
        uint8_t scales[16];
        spread<4, 8, 0, 16>(from + 96, scales);
        spread<2, 4, 4, 16>(from + 104, scales);
        for (int i = 0; i < 16; i++) block.sub_scales[i] = int8_t(scales[i] - 32);
        block.scale = load<uint16_t>(from + 108);
    }
};

// Q4_K and Q5_K.
template <int BITS>
struct SixBitScaled : Quantised<BITS, 0, true, 32, 256, 16 + 32 * BITS> {
    static INLINE void read(const uint8_t* from, Block& block) {
        block.scale = load<uint16_t>(from), block.minimum = load<uint16_t>(from + 2);
        for (int i = 0; i < 4; i++) {
            const int first = from[4 + i], second = from[8 + i], shared = from[12 + i];
            block.sub_scales[i] = int8_t(first & 63), block.sub_scales[4 + i] = int8_t((shared & 15) | first >> 6 << 4);
            block.sub_minimums[i] = int8_t(second & 63),
            block.sub_minimums[4 + i] = int8_t(shared >> 4 | second >> 6 << 4);
        }
        SixBitScaled::template spread<4, 32, 0, 256>(from + SixBitScaled::BLOCK_BYTES - 128, block.levels);
        if constexpr (BITS == 5) SixBitScaled::template spread<1, 32, 4, 256>(from + 16, block.levels);
    }
};

struct Q6_K : Quantised<6, 32, false, 16, 256, 210> {
    static INLINE void read(const uint8_t* from, Block& block) {
        spread<4, 64, 0, 256>(from, block.levels);
        spread<2, 32, 4, 256>(from + 128, block.levels);
        std::memcpy(block.sub_scales, from + 192, 16);
        block.scale = load<uint16_t>(from + 208);
    }
};

// In no file, and only in a task's scratch: a panel of any of these with a byte for each level and a float for each
// factor. Many rows then share the unpacking, and get the same sums as from the packed panel.
template <bool HAS_MINIMUM_, int SUB_BLOCK_>
struct Unpacked {
    static constexpr bool HAS_MINIMUM = HAS_MINIMUM_, IS_UNPACKED = true;
    static constexpr int BITS = 8, OFFSET = HAS_MINIMUM ? 0 : BYTE_BIAS, SUB_BLOCK = SUB_BLOCK_, BLOCK = GROUP;
    static constexpr int HEADER = (1 + HAS_MINIMUM) * GROUP / SUB_BLOCK * LINE, PACKED_BYTES = HEADER + BITS * LINE;

    static constexpr int factors_at(int which, int sub_block, int output) {
        return (sub_block * (1 + HAS_MINIMUM) + which) * LINE + 4 * output;
    }
    static INLINE Floats factors(const uint8_t* header, int which, int sub_block, int output) {
        return load(header + factors_at(which, sub_block, output));
    }
    static INLINE Ints levels(const uint8_t* group, int step, int output) {
        return load<Ints>(group + step * LINE + 4 * output);
    }
};

template <class Format>
constexpr bool IS_FLOAT = Format::BLOCK == 1;

// Calls visit(Format{}) for a GGUF type number. It throws for any other, so check a type before a task uses it.
template <class Visit>
auto with_format(int type, const Visit& visit) {
    switch (type) {
        case 0: return visit(F32{});
        case 1: return visit(F16{});
        case 2: return visit(Legacy<4, false>{});
        case 3: return visit(Legacy<4, true>{});
        case 6: return visit(Legacy<5, false>{});
        case 7: return visit(Legacy<5, true>{});
        case 8: return visit(Q8_0{});
        case 10: return visit(Q2_K{});
        case 11: return visit(Q3_K{});
        case 12: return visit(SixBitScaled<4>{});
        case 13: return visit(SixBitScaled<5>{});
        case 14: return visit(Q6_K{});
        case 20: return visit(NonLinear<32, 18>{});
        case 23: return visit(NonLinear<256, 136>{});
        case 30: return visit(BF16{});
        case 1000: return visit(Q8_WIDE{});
        default: throw Unsupported{};
    }
}

template <class Format>
constexpr int64_t panel_bytes(int64_t inputs, bool exact) {
    inputs = round_up(inputs, GROUP);
    if constexpr (IS_FLOAT<Format>) {
        return uses_words(exact) ? WordChunks::panel_bytes(inputs) : inputs * PANEL * Format::BLOCK_BYTES;
    } else {
        return inputs / Format::BLOCK * Format::PACKED_BYTES;
    }
}

// Dequantises `count` values as the file stores them.
template <class Format>
void read_floats(const uint8_t* from, int64_t count, float* to) {
    if constexpr (IS_FLOAT<Format>) {
        int64_t i = 0;
        for (; i + LANES <= count; i += LANES) store(to + i, Format::widen(from + i * Format::BLOCK_BYTES));
        if (i == count) return;
        uint8_t tail[4 * LANES] = {};
        std::memcpy(tail, from + i * Format::BLOCK_BYTES, size_t(count - i) * Format::BLOCK_BYTES);
        store_some(to + i, Format::widen(tail), count - i);
    } else {
        for (; count > 0; count -= Format::BLOCK, from += Format::BLOCK_BYTES) {
            Block block{.levels = {}, .scale = 0, .minimum = 0, .sub_scales = {1}, .sub_minimums = {1}};
            Format::read(from, block);
            const uint16_t halves[LANES] = {block.scale, block.minimum};
            const Floats factors = load_halves(halves);
            for (int i = 0; i < Format::BLOCK; i++) {
                const int sub = i / Format::SUB_BLOCK;
                *to++ = factors[0] * block.sub_scales[sub] * float(Format::level_value(block.levels[i])) -
                        factors[1] * block.sub_minimums[sub];
            }
        }
    }
}

}  // namespace visum
