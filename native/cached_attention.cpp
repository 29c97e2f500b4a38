// Attention over each sequence's cache, which holds floats in `exact` and halves in `fast`.
//
// A cache is a series of blocks of 32 slots, so that it grows and is copied by its prefix. Within a block, each layer's
// each KV head has its keys as [channel][slot] and then its values as [slot][channel]: both products then run along
// lanes.
#include "engine.h"
#include "functions.h"
#include "rows.h"
#include "tiles.h"

namespace visum {
namespace {

constexpr int LARGEST_HEAD = 256;  // as in backends/cpu
constexpr int QUERIES_PER_TASK = 8 * TILE_ROWS;

constexpr int64_t head_entries(int head_size) { return STRIP * (head_size + round_up(head_size, STRIP)); }

template <class Format>
class Caches {
    static constexpr int ENTRY = Format::BLOCK_BYTES;

    // Some of one span's work for one KV head: rows in the first phase, (row, query head) pairs in the second.
    struct Share {
        const Span* span;
        int64_t span_row;  // where the span starts in the step
        int head;
        int64_t first, end;
    };

  public:
    Caches(Run& run, const Op& op)
        : run_(run),
          op_(op),
          size_(op.head_size),
          channels_(int(round_up(size_, STRIP))),
          group_(op.heads / op.kv_heads),
          block_bytes_(head_entries(size_) * ENTRY * op.kv_heads * op.parts) {}

    void append() {
        share_out(1, 2 * STRIP, 0, [&](const Share& share, uint8_t*) {
            for (int64_t row = share.first; row < share.end; row++) append_row(share, row);
        });
    }

    void attend() {
        int64_t slots = 0;
        for (const Span* span = run_.call.spans; span < run_.call.spans + run_.call.span_count; span++) {
            slots = std::max(slots, span->length + span->rows);
        }
        const int64_t stride = round_up(slots, STRIP) + 16, queries = run_.value(op_.x).rows * op_.heads;
        const int per_task = queries < 4 * QUERIES_PER_TASK * run_.threads() ? TILE_ROWS : QUERIES_PER_TASK;
        share_out(group_, per_task, 4 * TILE_ROWS * stride, [&](const Share& share, uint8_t* scratch) {
            for (int64_t first = share.first; first < share.end; first += TILE_ROWS) {
                const int count = int(std::min<int64_t>(TILE_ROWS, share.end - first));
                with_height(count, [&](auto height) {
                    attend_tile<height()>(share, first, count, reinterpret_cast<float*>(scratch), stride);
                });
            }
        });
    }

  private:
    template <class Body>
    void share_out(int per_row, int per_task, int64_t scratch_bytes, const Body& body) {
        const auto tasks_of = [&](const Span& span) { return divide_up(span.rows * per_row, per_task); };
        int64_t tasks = 0;
        for (int s = 0; s < run_.call.span_count; s++) tasks += tasks_of(run_.call.spans[s]) * op_.kv_heads;
        run_.parallel(tasks, scratch_bytes, [&](int64_t task, uint8_t* scratch) {
            const Span* span = run_.call.spans;
            int64_t span_row = 0;
            for (; task >= tasks_of(*span) * op_.kv_heads; span++)
                task -= tasks_of(*span) * op_.kv_heads, span_row += span->rows;
            // Later rows see more keys, so they go first and the short tasks fill the end.
            const int64_t own = tasks_of(*span), first = (own - 1 - task % own) * per_task;
            body(Share{span, span_row, int(task / own), first, std::min(first + per_task, span->rows * per_row)},
                 scratch);
        });
    }

    uint8_t* keys(const Share& share, int64_t block) const {
        return share.span->cache + block * block_bytes_ +
               (op_.part * op_.kv_heads + share.head) * head_entries(size_) * ENTRY;
    }

    uint8_t* values(const Share& share, int64_t block) const { return keys(share, block) + size_ * STRIP * ENTRY; }

    // Copies a head of a step's row, padded with zeros. Q and K are normalised and turned.
    void read_head(int64_t row, int head, const Normalisation* norm, float* to) const {
        const float* from = run_.value(op_.x).row(row) + head * size_;
        for (int c = 0; c < channels_; c += LANES) store(to + c, load_some(from + c, size_ - c));
        if (!norm) return;
        if (norm->weight) normalise(to, size_, *norm, to);
        rotate<false>(to, size_, run_.value(op_.second).row(row));
    }

    void narrow(const float* from, uint8_t* to) const {
        for (int c = 0; c < channels_; c += LANES) {
            const Floats value = load(from + c), poison = value * 0.0f;  // clamping must not hide an infinity
            if constexpr (ENTRY == 4) store(to + 4 * c, value);
            else store_halves(to + 2 * c, max(splat(-65504.0f), -max(splat(-65504.0f), -value)) + poison);
        }
    }

    void append_row(const Share& share, int64_t row) const {
        alignas(64) float head[LARGEST_HEAD];
        alignas(64) uint8_t entries[LARGEST_HEAD * ENTRY];
        const int64_t block = (share.span->length + row) / STRIP, slot = (share.span->length + row) % STRIP;
        read_head(share.span_row + row, op_.heads + share.head, &op_.key_norm, head);
        narrow(head, entries);
        uint8_t* column = keys(share, block) + slot * ENTRY;
        for (int c = 0; c < size_; c++) std::memcpy(column + c * STRIP * ENTRY, entries + c * ENTRY, ENTRY);
        read_head(share.span_row + row, op_.heads + op_.kv_heads + share.head, nullptr, head);
        narrow(head, values(share, block) + slot * channels_ * ENTRY);
    }

    // Replaces one query's scores by their weights, which are zero where it may not look, and returns their sum.
    float weigh(float* scores, int64_t slots, const Span& span, int64_t row) const {
        const int64_t causal = span.rows - span.window, limit = span.length + (row < causal ? row + 1 : span.rows);
        const int64_t hidden = row < causal ? -1 : span.length + causal - 1, seen = round_up(limit, LANES);
        if (hidden >= 0) scores[hidden] = -INFINITY;
        std::fill(scores + limit, scores + seen, -INFINITY);
        Floats top = load(scores), total{};
        for (int64_t i = 0; i < seen; i += LANES) top = max(top, load(scores + i));
        const float peak = max_of(top);
        for (int64_t i = 0; i < seen; i += LANES) {
            const Floats exponent = (load(scores + i) - peak) * LOG2_E,
                         weight = exponent < -80.0f ? Floats{} : exp2(exponent);
            store(scores + i, weight);
            total += weight;
        }
        std::fill(scores + seen, scores + slots, 0.0f);
        return sum_of(total);
    }

    template <int ROWS>
    void attend_tile(const Share& share, int64_t first, int count, float* scores, int64_t stride) const {
        constexpr int COUNT = VECTORS<ROWS>;
        const Span& span = *share.span;
        const auto row_of = [&](int r) { return (first + std::min(r, count - 1)) / group_; };
        const auto head_of = [&](int r) {
            return share.head * group_ + int((first + std::min(r, count - 1)) % group_);
        };
        const int64_t last_row = row_of(ROWS - 1);
        const int64_t visible = span.length + (last_row < span.rows - span.window ? last_row + 1 : span.rows);
        const int64_t blocks = divide_up(visible, STRIP);

        alignas(64) float queries[ROWS][LARGEST_HEAD + 16];
        for (int r = 0; r < ROWS; r++) read_head(share.span_row + row_of(r), head_of(r), &op_.norm, queries[r]);
        for (int64_t block = 0; block < blocks; block++) {
            const uint8_t* tile = keys(share, block);
            const uint8_t* next = block + 1 < blocks ? tile + block_bytes_ : values(share, 0);
            for (int slot = 0; slot < STRIP; slot += COUNT * LANES) {
                Floats sums[ROWS][COUNT] = {};
                accumulate<FloatDot>(sums, reinterpret_cast<uint8_t*>(queries), sizeof queries[0], size_,
                                     [&](int64_t c, int v) {
                                         const int64_t at = (c * STRIP + slot + v * LANES) * ENTRY;
                                         if (v * LANES * ENTRY % 64 == 0) __builtin_prefetch(next + at);
                                         return Format::widen(tile + at);
                                     });
                UNROLL for (int r = 0; r < ROWS; r++) {
                    UNROLL for (int v = 0; v < COUNT; v++) {
                        store(scores + r * stride + block * STRIP + slot + v * LANES, sums[r][v] * op_.scale);
                    }
                }
            }
        }
        float totals[ROWS];
        for (int r = 0; r < count; r++) totals[r] = weigh(scores + r * stride, blocks * STRIP, span, row_of(r));

        for (int channel = 0; channel < size_; channel += COUNT * LANES) {
            Floats sums[ROWS][COUNT] = {};
            for (int64_t block = 0; block < blocks; block++) {
                const uint8_t* tile = values(share, block) + channel * ENTRY;
                const int64_t slots = std::min<int64_t>(STRIP, visible - block * STRIP), slot_bytes = channels_ * ENTRY;
                accumulate<FloatDot>(sums, reinterpret_cast<uint8_t*>(scores + block * STRIP), 4 * stride, slots,
                                     [&](int64_t slot, int v) {
                                         const uint8_t* at = tile + slot * slot_bytes + v * LANES * ENTRY;
                                         if (v * LANES * ENTRY % 64 == 0)
                                             __builtin_prefetch(at + block_bytes_),
                                                 __builtin_prefetch(at + block_bytes_ + 64, 0, 2);
                                         return Format::widen(at);
                                     });
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                if (r >= count) break;
                float* to = run_.value(op_.out).row(share.span_row + row_of(r)) + head_of(r) * size_ + channel;
                UNROLL for (int v = 0; v < COUNT; v++) {
                    store_some(to + v * LANES, sums[r][v] / totals[r], size_ - channel - v * LANES);
                }
            }
        }
    }

    Run& run_;
    const Op& op_;
    const int size_, channels_, group_;
    const int64_t block_bytes_;
};

template <class Format>
void append_and_attend(Run& run, const Op& op) {
    Caches<Format> caches(run, op);
    caches.append();
    caches.attend();
}

}  // namespace

void cached_attention(Run& run, const Op& op) {
    run.exact ? append_and_attend<F32>(run, op) : append_and_attend<F16>(run, op);
}

int64_t visum_cache_block_bytes(const Engine* engine, int32_t layers, int32_t kv_heads, int32_t head_size) {
    return head_entries(head_size) * (engine->exact ? 4 : 2) * kv_heads * layers;
}

}  // namespace visum
