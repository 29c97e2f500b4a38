// A page of one head holds its keys as a GEMM's panel, [channel][position], and then its values as [position][channel].
// Both products thus run along the lanes, with the queries as a tile's rows. Integer entries have a scale for each
// position, and for 16-bit products two channels or positions share a lane.
#include "flash_attention.h"

#include <cmath>

#include "functions.h"
#include "rows.h"

namespace visum {
namespace {

constexpr float LARGEST_WEIGHT = 8190;  // of the softmax, as integers: with 12-bit values, a chunk's sum fits 32 bits
constexpr float LONGEST = 46000;        // so does the product of two vectors of this length

// Ahead of integer entries. A value's scale goes into the softmax's exponent, so that the weights are rounded with it.
struct PageScales {
    float keys[PAGE], log_values[PAGE];
    float inverse_values[PAGE];  // not a number if the position has any such key or value, which rounding would hide
};

// Of a row's scores in one chunk.
struct Peak {
    float value = Partial::NOTHING;
    bool masked = false;
};

// What to multiply a partial and its next chunk by.
struct Shares {
    float kept, added;
};

INLINE Shares join_totals(Partial& partial, float peak, Floats totals) {
    const float lesser = exp2(splat(-std::abs(peak - partial.peak)))[0];
    const Shares shares = peak > partial.peak ? Shares{lesser, 1} : Shares{1, lesser};
    partial.totals = fma(totals, splat(shares.added), partial.totals * shares.kept);
    partial.peak = std::max(peak, partial.peak);  // in this order a NaN stays, and is not taken for NOTHING
    return shares;
}

INLINE void join_sums(float* sums, Floats added, const Shares& shares) {
    store(sums, fma(added, splat(shares.added), load(sums) * shares.kept));
}

// An orthogonal transform, less a factor of 32^0.5, that spreads a key's outlier channels over their neighbours.
void hadamard(float* values, int count) {
    for (int span = 1; span < 32; span *= 2) {
        for (int first = 0; first < count; first += 2 * span) {
            for (int i = first; i < first + span; i++) {
                const float sum = values[i] + values[i + span];
                values[i + span] = values[i] - values[i + span], values[i] = sum;
            }
        }
    }
}

// The step of the finest rounding that keeps within ±levels and within LONGEST. `poison` is 0 if all is finite.
INLINE float step_for(const float* values, int count, int levels, float& poison) {
    Floats largest{}, zeros{}, squares{};
    for (int i = 0; i < count; i += LANES) largest = max(largest, abs(load(values + i))), zeros += load(values + i) * 0;
    const float step = std::max(max_of(largest) / float(levels), 0x1p-40f), inverse = 1 / step;
    poison += sum_of(zeros);
    if (levels < INT16_MAX) return step;
    for (int i = 0; i < count; i += LANES)
        squares = fma(load(values + i) * inverse, load(values + i) * inverse, squares);
    return step * std::max(1.0f, std::sqrt(sum_of(squares)) / LONGEST);
}

template <class Dot, class Entry>
class Kernel final : public FlashAttention {
    static constexpr bool SCALED = std::is_integral_v<Entry>, BYTES = sizeof(Entry) == 1, PAIRED = Dot::PER_LANE == 2;
    static constexpr int LANE = sizeof(Entry) * Dot::PER_LANE, KEYS_AT = SCALED ? sizeof(PageScales) : 0;
    static constexpr int KEY_LEVELS = BYTES ? INT8_MAX : INT16_MAX, VALUE_LEVELS = BYTES ? INT8_MAX : 2047;
    static constexpr int WEIGHT_BYTES = 4 / Dot::PER_LANE;
    using Sum = typename Dot::Sum;

    // Of one chunk, for one tile of queries.
    struct Block {
        const uint8_t* pages[CHUNK / PAGE];
        // How far ahead to prefetch, from a page's keys and from its values: to its values, and to the next chunk's
        // keys.
        int64_t from_keys, from_values[CHUNK / PAGE];
        int first, end;  // the positions that any of the queries sees
        alignas(64) float scores[TILE_ROWS][CHUNK + 16];
        alignas(64) uint8_t weights[TILE_ROWS][CHUNK * WEIGHT_BYTES + 64];
        Shares shares[TILE_ROWS];
        float* sums[TILE_ROWS];  // null for a query that sees nothing here
    };

  public:
    Kernel(int key_size, int value_size)
        : FlashAttention(key_size, value_size, sizeof(Entry)),
          key_steps_(int(divide_up(BYTES ? key_channels : key_size, Dot::PER_LANE))),
          values_at_(head_bytes - PAGE * value_channels * int(sizeof(Entry))) {}

    void write(uint8_t* head, int place, float* key, float* value) const override {
        uint8_t* line = head + values_at_ + place / Dot::PER_LANE * value_channels * LANE;
        if constexpr (SCALED) {
            if constexpr (BYTES) hadamard(key, key_channels);
            float poison = 0;
            const float key_step = step_for(key, key_channels, KEY_LEVELS, poison);
            const float value_step = step_for(value, value_channels, VALUE_LEVELS, poison);
            PageScales& scales = *reinterpret_cast<PageScales*>(head);
            scales.keys[place] = key_step + poison, scales.log_values[place] = std::log2(value_step);
            scales.inverse_values[place] = 1 / value_step + poison;
            round_all<Entry>(key, key_channels, 1 / key_step, reinterpret_cast<uint8_t*>(key));
            for (int c = 0; c < value_channels; c += LANES) {
                store_levels(line + c * LANE, round_to_int(load(value + c) * (1 / value_step)), place % 2);
            }
        } else {
            std::memcpy(line, value, size_t(value_channels) * LANE);
        }
        for (int step = 0; step < key_steps_; step++) {
            std::memcpy(head + KEYS_AT + (step * PAGE + place) * LANE, reinterpret_cast<uint8_t*>(key) + step * LANE,
                        LANE);
        }
    }

    void encode(float* values, float scale, const Visible& seen, uint8_t* query) const override {
        if constexpr (BYTES) hadamard(values, key_channels), scale /= 32;
        if constexpr (SCALED) {
            float poison = 0;
            const float step = step_for(values, key_channels, INT16_MAX, poison);
            if constexpr (PAIRED)
                round_all<int16_t>(values, key_channels, 1 / step, query + sizeof(Query)), scale *= step;
            scale += poison;
        }
        if constexpr (!PAIRED) std::memcpy(query + sizeof(Query), values, size_t(key_channels) * sizeof(float));
        store(query, Query{seen, scale * LOG2_E});
    }

    void attend(const HeadPages& pages, int64_t chunk, const uint8_t* queries, int count,
                uint8_t* partials) const override {
        const int64_t base = chunk * CHUNK;
        Block block;
        for (int row = 0; row < count; row += TILE_ROWS) {
            const int rows = std::min(TILE_ROWS, count - row);
            const uint8_t* own = queries + row * query_bytes;
            int64_t first = INT64_MAX, end = 0;
            for (int r = 0; r < rows; r++) {
                const Visible seen = load<Visible>(own + r * query_bytes);
                first = std::min<int64_t>(first, seen.first), end = std::max<int64_t>(end, seen.end);
            }
            if (first >= base + CHUNK || end <= base) continue;
            block.first = int(std::max<int64_t>(first - base, 0)) / PAGE * PAGE;
            block.end = int(std::min<int64_t>(end - base, CHUNK));
            for (int place = block.first; place < block.end; place += PAGE) {
                block.pages[place / PAGE] = pages[(base + place) / PAGE];
                const uint8_t* next = pages[std::min(base + CHUNK + place, end - 1) / PAGE];
                block.from_values[place / PAGE] = row ? 0 : next - block.pages[place / PAGE] - values_at_;
            }
            block.from_keys = row ? 0 : values_at_ - KEYS_AT;  // the first tile fetches for all
            with_height(rows, [&](auto height) {
                score<height()>(block, own);
                // Each row's peak ends a long chain of dependent steps, so all are found before any is used.
                Peak peaks[TILE_ROWS];
                for (int r = 0; r < rows; r++) peaks[r] = mask(block, r, base, load<Visible>(own + r * query_bytes));
                for (int r = 0; r < height(); r++) {
                    weigh(block, r, peaks[r], own + r * query_bytes, partials + (row + r) * partial_bytes);
                }
                constexpr int WIDTH = VECTORS<height()> * LANES;
                int channel = 0;
                for (; channel + WIDTH <= value_channels; channel += WIDTH)
                    add_values<height(), WIDTH / LANES>(block, channel);
                for (; channel < value_channels; channel += LANES) add_values<height(), 1>(block, channel);
            });
        }
    }

  private:
    // `to` may be `values`.
    template <class Level>
    static void round_all(const float* values, int count, float inverse, uint8_t* to) {
        for (int c = 0; c < count; c += LANES) {
            const Ints levels = round_to_int(load(values + c) * inverse);
            sizeof(Level) == 1 ? store_bytes(to + c, levels) : store_words(to + 2 * c, levels);
        }
    }

    // Into whole lanes, or into the first or the second half of each.
    static INLINE void store_levels(uint8_t* to, Ints levels, bool second) {
        if constexpr (PAIRED) {
            constexpr int BITS = 8 * sizeof(Entry), LOW = (1 << BITS) - 1;
            levels =
                second ? ((BYTES ? load_words(to) : load<Ints>(to)) & LOW) | Ints(Bits(levels) << BITS) : levels & LOW;
        }
        LANE == 4 ? store(to, levels) : LANE == 2 ? store_words(to, levels) : store_bytes(to, levels);
    }

    static INLINE Sum load_line(const uint8_t* from) {
        if constexpr (LANE == 4) return load<Sum>(from);
#ifdef WORD_PRODUCTS
        else return load_bytes_as_words(from);
#else
        else return to_floats(BYTES ? load_signed_bytes(from) : Ints(Bits(load_words(from)) << 16) >> 16);
#endif
    }

    // As powers of two.
    template <int ROWS>
    void score(Block& block, const uint8_t* queries) const {
        constexpr int COUNT = VECTORS<ROWS>;
        for (int place = block.first; place < block.end; place += COUNT * LANES) {
            const uint8_t *page = block.pages[place / PAGE], *keys = page + KEYS_AT + place % PAGE * LANE;
            const int64_t to_values = block.from_keys;
            Sum sums[ROWS][COUNT] = {};
            accumulate<Dot>(sums, queries + sizeof(Query), query_bytes, key_steps_, [&](int64_t step, int v) {
                const uint8_t* line = keys + (step * PAGE + v * LANES) * LANE;
                if (v * LANES * LANE % 64 == 0) __builtin_prefetch(line + to_values);
                return load_line(line);
            });
            const PageScales& scales = *reinterpret_cast<const PageScales*>(page);
            UNROLL for (int r = 0; r < ROWS; r++) {
                const Floats scale = splat(load<float>(queries + r * query_bytes + offsetof(Query, scale)));
                UNROLL for (int v = 0; v < COUNT; v++) {
                    const int at = place % PAGE + v * LANES;
                    Floats scores = Dot::finish(sums[r][v]) * scale;
                    if constexpr (SCALED) scores = fma(scores, load(scales.keys + at), load(scales.log_values + at));
                    store(&block.scores[r][place + v * LANES], scores);
                }
            }
        }
    }

    // Hides the scores that a row may not see, to the end of the block's last page.
    static INLINE Peak mask(Block& block, int row, int64_t base, const Visible& seen) {
        const auto within = [&](int64_t position) { return int(std::clamp<int64_t>(position - base, 0, CHUNK)); };
        const int first = within(seen.first), end = within(seen.end), pages_end = int(round_up(block.end, PAGE));
        const bool hidden = seen.hidden >= base + first && seen.hidden < base + end;
        if (end - first <= hidden) return {};
        float* scores = block.scores[row];
        const bool masked = hidden || first > block.first || end < pages_end;
        if (masked) {
            std::fill(scores + block.first, scores + first, -INFINITY);
            std::fill(scores + end, scores + pages_end, -INFINITY);
            if (hidden) scores[seen.hidden - base] = -INFINITY;
        }
        Floats top = splat(Partial::NOTHING / 2);
        for (int place = block.first; place < pages_end; place += PAGE) {
            Floats of_page = load(scores + place);
            UNROLL for (int i = LANES; i < PAGE; i += LANES) of_page = max(of_page, load(scores + place + i));
            top = max(top, of_page);
        }
        return {max_of(top), masked};
    }

    // Turns a row's scores into weights, and joins their total to its partial.
    static void weigh(Block& block, int row, const Peak& peak, const uint8_t* query, uint8_t* memory) {
        block.sums[row] = nullptr;
        if (peak.value == Partial::NOTHING) return void(std::memset(block.weights[row], 0, sizeof block.weights[row]));
        const Floats totals = peak.masked || !SCALED ? exponentiate<true>(block, row, peak.value)
                                                     : exponentiate<false>(block, row, peak.value);
        Partial& partial = *reinterpret_cast<Partial*>(memory);
        block.shares[row] = join_totals(partial, peak.value, totals + load<Query>(query).scale * 0);
        block.sums[row] = partial.sums();
    }

    template <bool MASKED>
    static INLINE Floats exponentiate(Block& block, int row, float peak) {
        Floats totals[2] = {};
        for (int place = block.first, end = block.end; place < end; place += PAGE) {
            const PageScales& scales = *reinterpret_cast<const PageScales*>(block.pages[place / PAGE]);
            UNROLL for (int i = 0; i < PAGE; i += LANES) {
                Floats& total = totals[i / LANES % 2];
                const Floats score = load(&block.scores[row][place + i]), exponent = score - peak;
                Floats weight = SCALED ? rough_exp2(exponent, PAIRED ? LARGEST_WEIGHT : 1) : exp2(exponent);
                const Floats joined = SCALED ? fma(weight, load(scales.inverse_values + i), total) : total + weight;
                const Ints unseen = MASKED ? (SCALED ? score == -INFINITY : exponent < -80.0f) : Ints{};
                total = unseen ? total : joined, weight = unseen ? Floats{} : weight;
                uint8_t* to = block.weights[row] + (place + i) * WEIGHT_BYTES;
                PAIRED ? store_words(to, round_to_int(weight)) : store(to, weight);
            }
        }
        return totals[0] + totals[1];
    }

    template <int ROWS, int COUNT>
    INLINE void add_values(const Block& block, int channel) const {
        Sum sums[ROWS][COUNT] = {};
        const int64_t line_bytes = value_channels * LANE;
        for (int place = block.first; place < block.end; place += PAGE) {
            const uint8_t* values = block.pages[place / PAGE] + values_at_ + channel * LANE;
            const int64_t to_next = block.from_values[place / PAGE];
            const int64_t steps = divide_up(std::min(PAGE, block.end - place), Dot::PER_LANE);
            accumulate<Dot>(sums, block.weights[0] + place * WEIGHT_BYTES, sizeof block.weights[0], steps,
                            [&](int64_t step, int v) {
                                const uint8_t* line = values + step * line_bytes + v * LANES * LANE;
                                if (v * LANES * LANE % 64 == 0) __builtin_prefetch(line + to_next, 0, 2);
                                return load_line(line);
                            });
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            if (!block.sums[r]) continue;
            const Shares shares = block.shares[r];
            float* to = block.sums[r] + channel;
            UNROLL for (int v = 0; v < COUNT; v++) join_sums(to + v * LANES, Dot::finish(sums[r][v]), shares);
        }
    }

    const int key_steps_, values_at_;
};

}  // namespace

FlashAttention::FlashAttention(int key_size, int value_size, int entry_bytes)
    : key_size(key_size),
      value_size(value_size),
      key_channels(int(round_up(key_size, entry_bytes == 1 ? 32 : LANES))),
      value_channels(int(round_up(value_size, LANES))),
      head_bytes(int64_t(entry_bytes < 4 ? sizeof(PageScales) : 0) +
                 PAGE * (key_channels + value_channels) * entry_bytes),
      query_bytes(round_up(int64_t(sizeof(Query)) + 4 * key_channels, 64) | 64),
      partial_bytes(round_up(int64_t(sizeof(Partial)) + 4 * value_channels, 64)) {}

std::unique_ptr<FlashAttention> FlashAttention::make(KvType type, int key_size, int value_size) {
    if (type == KvType::INT16) return std::make_unique<Kernel<FastDot, int16_t>>(key_size, value_size);
    if (type == KvType::INT8) return std::make_unique<Kernel<FastDot, int8_t>>(key_size, value_size);
    return std::make_unique<Kernel<FloatDot, float>>(key_size, value_size);
}

void FlashAttention::clear(uint8_t* partial) const {
    std::memset(partial, 0, size_t(partial_bytes));
    reinterpret_cast<Partial*>(partial)->peak = Partial::NOTHING;
}

void FlashAttention::join(uint8_t* partial, uint8_t* next_chunk) const {
    Partial &whole = *reinterpret_cast<Partial*>(partial), &next = *reinterpret_cast<Partial*>(next_chunk);
    if (next.peak == Partial::NOTHING) return;
    const Shares shares = join_totals(whole, next.peak, next.totals);
    for (int c = 0; c < value_channels; c += LANES) join_sums(whole.sums() + c, load(next.sums() + c), shares);
}

void FlashAttention::finish(uint8_t* memory, float* out) const {
    Partial& partial = *reinterpret_cast<Partial*>(memory);
    const float inverse = 1 / sum_of(partial.totals);
    for (int c = 0; c < value_size; c += LANES) store_some(out + c, load(partial.sums() + c) * inverse, value_size - c);
}

}  // namespace visum
