// Flash attention: unmasked within each segment, streamed over blocks of keys with an online softmax.
//
// Everything is transposed: a panel of 32 queries lies across the lanes, and keys and value channels are tile rows.
// The softmax then needs no step across lanes, and a head size such as 72 needs no padding.
#include "engine.h"
#include "functions.h"
#include "microkernels.h"
#include "rows.h"

namespace visum {
namespace {

constexpr int LARGEST_HEAD = 256;  // it sizes the scratch; backends/cpu declines a larger one
constexpr int KEY_SLOTS = 128;     // in a block: few enough for the 32-bit sums
constexpr int VALUE_LEVELS = 2047;
constexpr float WEIGHT_BITS = 12.999f;  // softmax weights as integers, relative to the largest in their block

template <class Dot>
class FlashAttention {
    static constexpr bool WORDS = Dot::PER_LANE == 2, USES_WINOGRAD = WORDS && WINOGRAD;
    static constexpr int ENTRY = 4 / Dot::PER_LANE, VALUE_STRIDE = KEY_SLOTS * ENTRY;
    static constexpr int KEYS = KEY_SLOTS / Dot::HEIGHT * Dot::HEIGHT;
    using Sum = typename Dot::Sum;

    // One head's keys and values for one block, rounded for the tiles.
    struct Packed {
        float* key_scales;    // [KEY_SLOTS]
        float* value_scales;  // [channels]
        uint32_t* winograd;   // [KEY_SLOTS + channels]: winograd_term of each key, then of each channel's values
        uint8_t* keys;        // [KEY_SLOTS][channels]
        uint8_t* values;      // [channels][KEY_SLOTS]
    };

    struct Scratch {
        alignas(64) uint8_t queries[LARGEST_HEAD][LINE];
        float scores[KEY_SLOTS][PANEL];
        uint8_t weights[KEY_SLOTS][LINE];
        float results[LARGEST_HEAD + TILE_ROWS][PANEL];
        float query_scales[PANEL], peaks[PANEL], totals[PANEL], kept[PANEL], added[PANEL];
        uint32_t winograd_of_queries[PANEL], winograd_of_weights[PANEL];
    };

    // Where a segment starts: in the rows, and among one head's blocks of keys and tasks of queries.
    struct Segment {
        int64_t row, block, task;
    };

  public:
    FlashAttention(Run& run, const Attention& op)
        : run_(run),
          op_(op),
          queries_(run.value(op.queries)),
          keys_(run.value(op.keys)),
          values_(run.value(op.values)),
          rotation_(run.value(op.rope.rotation)),
          out_(run.value(op.out)),
          size_(op.queries.width / op.heads),
          channels_(int(round_up(size_ + size_ % 2, LANES))),
          block_bytes_(round_up(8 * (KEY_SLOTS + channels_) + 2 * KEY_SLOTS * channels_ * ENTRY, 64)) {
        if (size_ > LARGEST_HEAD) throw Unsupported{};
    }

    // All the segments make one list of tasks in each of the two phases.
    void attend() {
        const int64_t panels = op_.heads * divide_up(out_.rows, PANEL);
        const int task_queries = PANEL * int(std::clamp<int64_t>(panels / (16 * run_.threads()), 1, 4));
        lay_out_segments(task_queries);
        packed_ = run_.shared(op_.heads * segments_.back().block * block_bytes_);
        run_.parallel(op_.heads * segments_.back().block, 0, [&](int task, uint8_t*) {
            const Segment* segment = find_segment(&Segment::block, task / op_.heads);
            const int64_t block = task / op_.heads - segment->block, first_row = segment->row + block * KEYS;
            const int head = task % op_.heads, keys = int(std::min<int64_t>(KEYS, segment[1].row - first_row));
            pack(packed(segment, head, block), head, first_row, keys);
        });
        run_.parallel(op_.heads * segments_.back().task, sizeof(Scratch), [&](int task, uint8_t* memory) {
            const Segment* segment = find_segment(&Segment::task, task / op_.heads);
            const int64_t own = task - segment->task * op_.heads, per_head = segment[1].task - segment->task;
            const int64_t first = segment->row + own % per_head * task_queries;
            for (int64_t row = first; row < std::min(segment[1].row, first + task_queries); row += PANEL) {
                attend_panel(*reinterpret_cast<Scratch*>(memory), segment, int(own / per_head), row);
            }
        });
    }

  private:
    void lay_out_segments(int task_queries) {
        const Value lengths = run_.value(op_.segments);
        segments_.push_back({0, 0, 0});
        for (int64_t index = 0; index < lengths.rows; index++) {
            const auto [row, block, task] = segments_.back();
            const int rows = *lengths.integers(index);
            if (rows < 1) throw BadIndex{};
            segments_.push_back({row + rows, block + divide_up(rows, KEYS), task + divide_up(rows, task_queries)});
        }
        if (segments_.back().row != out_.rows) throw BadIndex{};
    }

    const Segment* find_segment(int64_t Segment::* start, int64_t index) const {
        const auto begun = [&](const Segment& segment) { return segment.*start <= index; };
        return &*std::partition_point(segments_.begin(), segments_.end(), begun) - 1;
    }

    void attend_panel(Scratch& scratch, const Segment* segment, int head, int64_t first_row) const {
        const int queries = int(std::min<int64_t>(PANEL, segment[1].row - first_row));
        start_panel(scratch, head, first_row, queries);
        for (int64_t block = 0; block < segment[1].block - segment->block; block++) {
            const int keys = int(std::min<int64_t>(KEYS, segment[1].row - segment->row - block * KEYS));
            query_key_product(scratch, packed(segment, head, block), keys);
            online_softmax(scratch, keys);
            value_product(scratch, packed(segment, head, block), keys);
        }
        finish_panel(scratch, head, first_row, queries);
    }

    Packed packed(const Segment* segment, int head, int64_t block) const {
        const int64_t index = segment->block * op_.heads + head * (segment[1].block - segment->block) + block;
        float* scales = reinterpret_cast<float*>(packed_ + index * block_bytes_);
        uint32_t* own = reinterpret_cast<uint32_t*>(scales + KEY_SLOTS + channels_);
        uint8_t* keys = reinterpret_cast<uint8_t*>(own + KEY_SLOTS + channels_);
        return {scales, scales + KEY_SLOTS, own, keys, keys + KEY_SLOTS * channels_ * ENTRY};
    }

    const float* source(int64_t row, const Value& part, int head) const { return part.row(row) + head * size_; }

    // Writes one query or key, after RoPE, as `channels_` entries, and returns their scale.
    float encode(int64_t row, const Value& part, int head, int levels, uint8_t* to) const {
        alignas(64) float values[LARGEST_HEAD];
        const float* from = source(row, part, head);
        for (int c = 0; c < channels_; c += LANES) store(values + c, load_some(from + c, size_ - c));
        rotate(values, rotation_, row, op_.rope.adjacent);
        if constexpr (WORDS) return quantise_words(values, channels_, levels, to);
        std::memcpy(to, values, size_t(channels_) * sizeof(float));
        return 1;
    }

    void pack(const Packed& block, int head, int64_t first_row, int keys) const {
        if (keys < KEYS) std::memset(block.key_scales, 0, size_t(block_bytes_));
        for (int key = 0; key < keys; key++) {
            for (int c = 0; c < size_; c += 16) {
                __builtin_prefetch(source(first_row + key, values_, head) + c);
                __builtin_prefetch(source(first_row + key + 8, keys_, head) + c);
            }
            uint8_t* to = block.keys + key * channels_ * ENTRY;
            block.key_scales[key] = encode(first_row + key, keys_, head, WordChunks::WEIGHT_LEVELS, to);
            if constexpr (USES_WINOGRAD) block.winograd[key] = winograd_term(to, channels_);
        }
        for (int c = 0; c < channels_; c += LANES) {
            const auto value = [&](int key) {
                return key < keys ? load_some(source(first_row + key, values_, head) + c, size_ - c) : Floats{};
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
        for (int c = 0; USES_WINOGRAD && c < channels_; c++) {
            block.winograd[KEY_SLOTS + c] = winograd_term(block.values + c * VALUE_STRIDE, KEYS);
        }
    }

    void start_panel(Scratch& scratch, int head, int64_t first_row, int queries) const {
        for (int query = 0; query < PANEL; query++) {
            alignas(64) uint8_t entries[4 * LARGEST_HEAD];
            const int64_t row = first_row + std::min(query, queries - 1);
            for (int c = 0; c < size_; c += 16) {
                __builtin_prefetch(source(row + PANEL, queries_, head) + c, 0, 2);
                __builtin_prefetch(out_.row(row) + head * size_ + c, 1, 2);
            }
            scratch.query_scales[query] =
                encode(row, queries_, head, WordChunks::INPUT_LEVELS, entries) * op_.scale * LOG2_E;
            for (int step = 0; step < channels_ / Dot::PER_LANE; step++) {
                std::memcpy(scratch.queries[step] + 4 * query, entries + 4 * step, 4);
            }
            if constexpr (USES_WINOGRAD) scratch.winograd_of_queries[query] = winograd_term(entries, channels_);
            scratch.peaks[query] = -3e38f, scratch.totals[query] = 0;
        }
        std::memset(scratch.results, 0, size_t(size_ + 1) * sizeof scratch.results[0]);
    }

    // Multiplies `count` rows by a panel in tiles, and hands each vector of sums to take(row, lane, sums).
    template <class Take>
    static INLINE void product(const uint8_t* rows, int stride, int count, const uint32_t* winograd_of_rows,
                               const uint8_t* panel, const uint32_t* winograd_of_lanes, int entries, const Take& take) {
        const int steps = int(round_up(entries, USES_WINOGRAD ? 4 : Dot::PER_LANE)) / Dot::PER_LANE;
        const auto tile = [&](int row, auto height) __attribute__((always_inline)) {
            constexpr int ROWS = height(), COUNT = VECTORS<ROWS>;
            for (int lane = 0; lane < PANEL; lane += COUNT * LANES) {
                Sum sums[ROWS][COUNT];
                multiply<Dot>(
                    sums, rows + row * stride, stride, steps, {winograd_of_rows + row, 4, winograd_of_lanes + lane},
                    [&](int64_t step, int v) { return load<Sum>(panel + step * LINE + 4 * (lane + v * LANES)); });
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

    void query_key_product(Scratch& scratch, const Packed& block, int keys) const {
        product(block.keys, channels_ * ENTRY, keys, block.winograd, scratch.queries[0], scratch.winograd_of_queries,
                size_, [&scratch, scales = block.key_scales](int key, int lane, Floats sums) {
                    store(&scratch.scores[key][lane], sums * scales[key]);
                });
    }

    // Turns a block's scores into weights, and works out how the block joins what came before.
    static void online_softmax(Scratch& scratch, int keys) {
        for (int lane = 0; lane < PANEL; lane += LANES) {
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
                if constexpr (USES_WINOGRAD) {
                    const auto line = [&](int index) { return scratch.weights[index] + 4 * lane; };
                    store(line((keys + 1) / 2), Ints{});  // steps go in twos
                    Ints own{};
                    for (int index = 0; 2 * index < keys; index += 2)
                        own = dot_words(own, load<Ints>(line(index)), load<Ints>(line(index + 1)));
                    store(scratch.winograd_of_weights + lane, own);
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

    void value_product(Scratch& scratch, const Packed& block, int keys) const {
        product(block.values, VALUE_STRIDE, size_, block.winograd + KEY_SLOTS, scratch.weights[0],
                scratch.winograd_of_weights, keys,
                [&scratch, scales = block.value_scales](int channel, int lane, Floats sums) {
                    float* result = &scratch.results[channel][lane];
                    const Floats added = load(scratch.added + lane) * scales[channel];
                    store(result, fma(sums, added, load(result) * load(scratch.kept + lane)));
                });
    }

    void finish_panel(const Scratch& scratch, int head, int64_t first_row, int queries) const {
        for (int query = 0; query < queries; query++) {
            float* to = out_.row(first_row + query) + head * size_;
            const float inverse = 1 / scratch.totals[query];
            for (int c = 0; c < size_; c++) to[c] = scratch.results[c][query] * inverse;
        }
    }

    Run& run_;
    const Attention& op_;
    const Value queries_, keys_, values_, rotation_, out_;
    std::vector<Segment> segments_;  // and one past the last
    const int size_, channels_;
    const int64_t block_bytes_;
    uint8_t* packed_;
};

}  // namespace

void flash_attention(Run& run, const Attention& op) {
    run.exact ? FlashAttention<FloatDot>(run, op).attend() : FlashAttention<WordDot>(run, op).attend();
}

}  // namespace visum
