// Unmasked attention, streamed over blocks of keys.
//
// Everything is transposed: a strip of 32 queries lies across the lanes, and keys and value channels are tile rows.
// The softmax then needs no step across lanes, and a head size such as 72 needs no padding.
#include "engine.h"
#include "functions.h"
#include "rows.h"
#include "tiles.h"

namespace visum {
namespace {

constexpr int LARGEST_HEAD = 256;  // as in backends/cpu
constexpr int KEY_SLOTS = 128;     // in a block: few enough for the 32-bit sums
constexpr int VALUE_LEVELS = 2047;
constexpr float WEIGHT_BITS = 12.999f;  // softmax weights as integers, relative to the largest in their block

template <class Dot>
class Heads {
    static constexpr bool WORDS = Dot::PER_LANE == 2, SHARED = WORDS && SHARES_PRODUCTS;
    static constexpr int ENTRY = 4 / Dot::PER_LANE, VALUE_STRIDE = KEY_SLOTS * ENTRY;
    static constexpr int KEYS = KEY_SLOTS / Dot::HEIGHT * Dot::HEIGHT;
    using Sum = typename Dot::Sum;

    // One head's keys and values for one block, rounded for the tiles.
    struct Packed {
        float* key_scales;    // [KEY_SLOTS]
        float* value_scales;  // [channels]
        uint32_t* own;        // [KEY_SLOTS + channels]: own_products of each key, then of each channel's values
        uint8_t* keys;        // [KEY_SLOTS][channels]
        uint8_t* values;      // [channels][KEY_SLOTS]
    };

    struct Scratch {
        alignas(64) uint8_t queries[LARGEST_HEAD][LINE];
        float scores[KEY_SLOTS][STRIP];
        uint8_t weights[KEY_SLOTS][LINE];
        float results[LARGEST_HEAD + TILE_ROWS][STRIP];
        float query_scales[STRIP], peaks[STRIP], totals[STRIP], kept[STRIP], added[STRIP];
        uint32_t own_of_queries[STRIP], own_of_weights[STRIP];
    };

  public:
    Heads(Run& run, const Op& op)
        : run_(run),
          op_(op),
          size_(op.head_size),
          channels_(int(round_up(size_ + size_ % 2, LANES))),
          block_bytes_(round_up(8 * (KEY_SLOTS + channels_) + 2 * KEY_SLOTS * channels_ * ENTRY, 64)) {
        const int longest = *std::max_element(run.call.views, run.call.views + run.call.view_count);
        packed_ = run.shared(op.heads * divide_up(longest, KEYS) * block_bytes_);
    }

    void attend_view(int64_t first_row, int rows) {
        const int blocks = int(divide_up(rows, KEYS)), strips = int(divide_up(rows, STRIP));
        run_.parallel(op_.heads * blocks, 0, [&](int task, uint8_t*) {
            const int head = task % op_.heads, block = task / op_.heads;
            pack(packed(head * blocks + block), head, first_row + block * KEYS, std::min(KEYS, rows - block * KEYS));
        });
        const int per_task = int(std::clamp<int64_t>(op_.heads * strips / (16 * run_.threads()), 1, 4));
        const int tasks_per_head = int(divide_up(strips, per_task));
        run_.parallel(op_.heads * tasks_per_head, sizeof(Scratch), [&](int task, uint8_t* memory) {
            Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
            const int head = task / tasks_per_head, first = task % tasks_per_head * per_task * STRIP;
            for (int query = first; query < std::min(rows, first + per_task * STRIP); query += STRIP) {
                const int queries = std::min(STRIP, rows - query);
                start_strip(scratch, head, first_row + query, queries);
                for (int block = 0; block < blocks; block++) {
                    const int keys = std::min(KEYS, rows - block * KEYS);
                    score(scratch, packed(head * blocks + block), keys);
                    weigh(scratch, keys);
                    mix(scratch, packed(head * blocks + block), keys);
                }
                finish_strip(scratch, head, first_row + query, queries);
            }
        });
    }

  private:
    Packed packed(int index) const {
        float* scales = reinterpret_cast<float*>(packed_ + index * block_bytes_);
        uint32_t* own = reinterpret_cast<uint32_t*>(scales + KEY_SLOTS + channels_);
        uint8_t* keys = reinterpret_cast<uint8_t*>(own + KEY_SLOTS + channels_);
        return {scales, scales + KEY_SLOTS, own, keys, keys + KEY_SLOTS * channels_ * ENTRY};
    }

    // `part` is 0 for Q, 1 for K and 2 for V.
    const float* source(int64_t row, int part, int head) const {
        return run_.value(op_.x).row(row) + (part * op_.heads + head) * size_;
    }

    // Writes one turned query or key as `channels_` entries, and returns their scale.
    float encode(int64_t row, int part, int head, int levels, uint8_t* to) const {
        alignas(64) float values[LARGEST_HEAD];
        const float* from = source(row, part, head);
        for (int c = 0; c < channels_; c += LANES) store(values + c, load_some(from + c, size_ - c));
        if (op_.second >= 0) rotate<true>(values, size_, run_.value(op_.second).row(row));
        if constexpr (WORDS) return quantise_words(values, channels_, levels, to);
        std::memcpy(to, values, size_t(channels_) * sizeof(float));
        return 1;
    }

    void pack(const Packed& block, int head, int64_t first_row, int keys) const {
        if (keys < KEYS) std::memset(block.key_scales, 0, size_t(block_bytes_));
        for (int key = 0; key < keys; key++) {
            for (int c = 0; c < size_; c += 16) {
                __builtin_prefetch(source(first_row + key, 2, head) + c);
                __builtin_prefetch(source(first_row + key + 8, 1, head) + c);
            }
            uint8_t* to = block.keys + key * channels_ * ENTRY;
            block.key_scales[key] = encode(first_row + key, 1, head, WordChunks::WEIGHT_LEVELS, to);
            if constexpr (SHARED) block.own[key] = own_products(to, channels_);
        }
        for (int c = 0; c < channels_; c += LANES) {
            const auto value = [&](int key) {
                return key < keys ? load_some(source(first_row + key, 2, head) + c, size_ - c) : Floats{};
            };
            Floats step = splat(1.0f);
            if constexpr (WORDS) {
                // Rounding would hide a key or value that is not finite, so the scale carries it to the result.
                Floats largest{}, poison{};
                for (int key = 0; key < keys; key++) {
                    largest = max(largest, abs(value(key)));
                    poison += value(key) + block.key_scales[key];
                }
                step = level_step(largest, VALUE_LEVELS) + poison * 0.0f;
            }
            store(block.value_scales + c, step);
            const Floats inverse = 1.0f / step;
            for (int key = 0; key < keys; key += Dot::PER_LANE) {
                alignas(64) int32_t lanes[LANES];
                if constexpr (WORDS)
                    store(lanes,
                          pair_words(round_to_int(value(key) * inverse), round_to_int(value(key + 1) * inverse)));
                else store(lanes, value(key));
                UNROLL for (int i = 0; i < LANES; i++) {
                    store(block.values + (c + i) * VALUE_STRIDE + key * ENTRY, lanes[i]);
                }
            }
        }
        for (int c = 0; SHARED && c < channels_; c++) {
            block.own[KEY_SLOTS + c] = own_products(block.values + c * VALUE_STRIDE, KEYS);
        }
    }

    void start_strip(Scratch& scratch, int head, int64_t first_row, int queries) const {
        for (int query = 0; query < STRIP; query++) {
            alignas(64) uint8_t entries[4 * LARGEST_HEAD];
            const int64_t row = first_row + std::min(query, queries - 1);
            for (int c = 0; c < size_; c += 16) {
                __builtin_prefetch(source(row + STRIP, 0, head) + c, 0, 2);
                __builtin_prefetch(run_.value(op_.out).row(row) + head * size_ + c, 1, 2);
            }
            scratch.query_scales[query] = encode(row, 0, head, WordChunks::INPUT_LEVELS, entries) * op_.scale * LOG2_E;
            for (int step = 0; step < channels_ / Dot::PER_LANE; step++) {
                std::memcpy(scratch.queries[step] + 4 * query, entries + 4 * step, 4);
            }
            if constexpr (SHARED) scratch.own_of_queries[query] = own_products(entries, channels_);
            scratch.peaks[query] = -3e38f, scratch.totals[query] = 0;
        }
        std::memset(scratch.results, 0, size_t(size_ + 1) * sizeof scratch.results[0]);
    }

    // Multiplies `count` rows by a strip in tiles, and hands each vector of sums to take(row, lane, sums).
    template <class Take>
    static INLINE void product(const uint8_t* rows, int stride, int count, const uint32_t* own_of_rows,
                               const uint8_t* strip, const uint32_t* own_of_lanes, int entries, const Take& take) {
        const int steps = int(round_up(entries, SHARED ? 4 : Dot::PER_LANE)) / Dot::PER_LANE;
        const auto tile = [&](int row, auto height) __attribute__((always_inline)) {
            constexpr int ROWS = height(), COUNT = VECTORS<ROWS>;
            for (int lane = 0; lane < STRIP; lane += COUNT * LANES) {
                Sum sums[ROWS][COUNT];
                multiply<Dot>(
                    sums, rows + row * stride, stride, steps, {own_of_rows + row, 4, own_of_lanes + lane},
                    [&](int64_t step, int v) { return load<Sum>(strip + step * LINE + 4 * (lane + v * LANES)); });
                UNROLL for (int r = 0; r < ROWS; r++) {
                    UNROLL for (int v = 0; v < COUNT; v++) take(row + r, lane + v * LANES, Dot::finish(sums[r][v]));
                }
            }
        };
        for (int row = 0; row < count; row += Dot::HEIGHT) {
            with_height<Dot::HEIGHT>(count - row,
                                     [&](auto height) __attribute__((always_inline)) { tile(row, height); });
        }
    }

    void score(Scratch& scratch, const Packed& block, int keys) const {
        product(block.keys, channels_ * ENTRY, keys, block.own, scratch.queries[0], scratch.own_of_queries, size_,
                [&scratch, scales = block.key_scales](int key, int lane, Floats sums) {
                    store(&scratch.scores[key][lane], sums * scales[key]);
                });
    }

    // Turns a block's scores into weights, and works out how the block joins what came before.
    static void weigh(Scratch& scratch, int keys) {
        for (int lane = 0; lane < STRIP; lane += LANES) {
            const auto score = [&](int key) { return load(&scratch.scores[key][lane]); };
            Floats even = score(0), odd = score(keys - 1);
            for (int key = 0; key + 1 < keys; key += 2) even = max(even, score(key)), odd = max(odd, score(key + 1));
            const Floats scale = load(scratch.query_scales + lane), top = max(even, odd), block_peak = top * scale;
            Floats total{};
            if constexpr (WORDS) {
                const auto weight = [&](int key) {
                    return round_to_int(exp2<true>(fma(score(key) - top, scale, splat(WEIGHT_BITS))));
                };
                Ints sum{};
                for (int key = 0; key < keys; key += 2) {
                    const Ints first = weight(key), second = key + 1 < keys ? weight(key + 1) : Ints{};
                    sum = Ints(Bits(sum) + Bits(first) + Bits(second));  // unsigned: a NaN rounds to any integer
                    store(scratch.weights[key / 2] + 4 * lane, Bits(first) | Bits(second) << 16);
                }
                total = to_floats(sum);
                if constexpr (SHARED) {
                    const auto line = [&](int index) { return scratch.weights[index] + 4 * lane; };
                    store(line((keys + 1) / 2), Ints{});  // steps go in twos
                    Ints own{};
                    for (int index = 0; 2 * index < keys; index += 2)
                        own = dot_words(own, load<Ints>(line(index)), load<Ints>(line(index + 1)));
                    store(scratch.own_of_weights + lane, own);
                }
            } else {
                for (int key = 0; key < keys; key++) {
                    const Floats weight = exp2((score(key) - top) * scale);
                    total += weight;
                    store(scratch.weights[key] + 4 * lane, weight);
                }
            }
            const Floats old_peak = load(scratch.peaks + lane), peak = max(old_peak, block_peak);
            const Floats kept = exp2(old_peak - peak), added = exp2(block_peak - peak);
            store(scratch.totals + lane, fma(load(scratch.totals + lane), kept, total * added));
            store(scratch.peaks + lane, peak), store(scratch.kept + lane, kept), store(scratch.added + lane, added);
        }
    }

    void mix(Scratch& scratch, const Packed& block, int keys) const {
        product(block.values, VALUE_STRIDE, size_, block.own + KEY_SLOTS, scratch.weights[0], scratch.own_of_weights,
                keys, [&scratch, scales = block.value_scales](int channel, int lane, Floats sums) {
                    float* result = &scratch.results[channel][lane];
                    const Floats added = load(scratch.added + lane) * scales[channel];
                    store(result, fma(sums, added, load(result) * load(scratch.kept + lane)));
                });
    }

    void finish_strip(const Scratch& scratch, int head, int64_t first_row, int queries) const {
        for (int query = 0; query < queries; query++) {
            float* to = run_.value(op_.out).row(first_row + query) + head * size_;
            const float inverse = 1 / scratch.totals[query];
            for (int c = 0; c < size_; c++) to[c] = scratch.results[c][query] * inverse;
        }
    }

    Run& run_;
    const Op& op_;
    const int size_, channels_;
    const int64_t block_bytes_;
    uint8_t* packed_;
};

template <class Dot>
void attend_views(Run& run, const Op& op) {
    Heads<Dot> heads(run, op);
    int64_t first_row = 0;
    for (int view = 0; view < run.call.view_count; first_row += run.call.views[view++]) {
        heads.attend_view(first_row, run.call.views[view]);
    }
}

}  // namespace

void attention(Run& run, const Op& op) { run.exact ? attend_views<FloatDot>(run, op) : attend_views<WordDot>(run, op); }

}  // namespace visum
