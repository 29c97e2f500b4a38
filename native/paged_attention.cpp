// Attention over each sequence's paged KV cache, which holds floats in `exact` and halves in `fast`.
//
// A page holds 32 positions. In it, each KV head of a slot has its keys as [channel][position] and then its values as
// [position][channel]: both products then run along lanes.
#include "engine.h"
#include "functions.h"
#include "microkernels.h"
#include "rows.h"

namespace visum {
namespace {

constexpr int PAGE = PANEL;
constexpr int QUERIES_PER_TASK = 8 * TILE_ROWS;

constexpr int64_t head_entries(int key_size, int value_size) { return PAGE * (key_size + round_up(value_size, PANEL)); }

// The cached positions that one row sees.
struct Visible {
    int32_t first, end, hidden;
};

template <class Format>
class PagedAttention {
    static constexpr int ENTRY = Format::BLOCK_BYTES;

    // Some of one span's work for one KV head: rows in the first phase, (row, query head) pairs in the second.
    struct Share {
        const Span* span;
        int64_t span_row;  // where the span starts in the step
        int head;
        int64_t first, end;
    };

  public:
    PagedAttention(Run& run, const CachedAttention& op)
        : run_(run),
          op_(op),
          queries_(run.value(op.queries)),
          visible_(run.value(op.visible)),
          rotation_(run.value(op.rope.rotation)),
          out_(run.value(op.out)),
          key_channels_(int(round_up(op.key_size, PANEL))),
          value_channels_(int(round_up(op.value_size, PANEL))),
          group_(op.queries.width / op.key_size / op.kv_heads),
          head_bytes_(head_entries(op.key_size, op.value_size) * ENTRY),
          longest_(check_spans()) {}

    void append() {
        const Value keys = run_.value(op_.keys), values = run_.value(op_.values);
        share_out(1, 2 * PAGE, 8 * std::max(key_channels_, value_channels_), [&](const Share& share, uint8_t* scratch) {
            for (int64_t row = share.first; row < share.end; row++) append_row(share, row, keys, values, scratch);
        });
    }

    void attend() {
        const int64_t stride = longest_ + 16, queries = out_.rows * group_ * op_.kv_heads;
        const int per_task = queries < 4 * QUERIES_PER_TASK * run_.threads() ? TILE_ROWS : QUERIES_PER_TASK;
        const int64_t scratch_bytes = 4 * TILE_ROWS * (query_stride() + stride);
        share_out(group_, per_task, scratch_bytes, [&](const Share& share, uint8_t* scratch) {
            for (int64_t first = share.first; first < share.end; first += TILE_ROWS) {
                const int count = int(std::min<int64_t>(TILE_ROWS, share.end - first));
                with_height(count, [&](auto height) {
                    attend_tile<height()>(share, first, count, reinterpret_cast<float*>(scratch), stride);
                });
            }
        });
    }

  private:
    Visible visible(int64_t row) const { return load<Visible>(visible_.integers(row)); }
    int64_t query_stride() const { return key_channels_ + 16; }

    // Every page that a row reads or writes must be there. Returns the most positions in one span's pages.
    int64_t check_spans() const {
        int64_t row = 0, longest = 0;
        for (const Span* span = run_.call.spans; span < run_.call.spans + run_.call.span_count; span++) {
            const int64_t end = span->length + span->rows, end_page = divide_up(end, PAGE);
            int64_t first = span->length;
            for (const int64_t end_row = row + span->rows; row < end_row; row++) {
                const Visible seen = visible(row);
                if (seen.first < 0 || seen.first >= seen.end || seen.end > end) throw BadIndex{};
                first = std::min<int64_t>(first, seen.first);
            }
            if (span->length < 0 || end_page > span->page_count) throw BadIndex{};
            uint8_t* const* pages = span->page_tables + op_.group * span->page_count;
            if (std::find(pages + first / PAGE, pages + end_page, nullptr) != pages + end_page) throw BadIndex{};
            longest = std::max(longest, (end_page - first / PAGE) * PAGE);
        }
        return longest;
    }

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

    uint8_t* cached_keys(const Share& share, int64_t page) const {
        return share.span->page_tables[op_.group * share.span->page_count + page] + op_.page_offset +
               share.head * head_bytes_;
    }
    uint8_t* cached_values(const Share& share, int64_t page) const {
        return cached_keys(share, page) + op_.key_size * PAGE * ENTRY;
    }

    static void copy_padded(const float* from, int size, int channels, float* to) {
        for (int c = 0; c < channels; c += LANES) store(to + c, load_some(from + c, size - c));
    }

    // A query or key head of a step's row, after its norm and RoPE.
    void read_head(const Value& heads, int64_t row, int head, const Normalisation& norm, float* to) const {
        copy_padded(heads.row(row) + head * op_.key_size, op_.key_size, key_channels_, to);
        if (norm.size) normalise(to, norm, to);
        rotate(to, rotation_, row, op_.rope.adjacent);
    }

    static void narrow(const float* from, int channels, uint8_t* to) {
        for (int c = 0; c < channels; c += LANES) {
            const Floats value = load(from + c), poison = value * 0.0f;  // clamping must not hide an infinity
            if constexpr (ENTRY == 4) store(to + 4 * c, value);
            else store_halves(to + 2 * c, max(splat(-65504.0f), -max(splat(-65504.0f), -value)) + poison);
        }
    }

    void append_row(const Share& share, int64_t row, const Value& keys, const Value& values, uint8_t* scratch) const {
        float* head = reinterpret_cast<float*>(scratch);
        uint8_t* entries = scratch + 4 * std::max(key_channels_, value_channels_);
        const int64_t page = (share.span->length + row) / PAGE, place = (share.span->length + row) % PAGE;
        read_head(keys, share.span_row + row, share.head, op_.key_norm, head);
        narrow(head, key_channels_, entries);
        uint8_t* column = cached_keys(share, page) + place * ENTRY;
        for (int c = 0, size = op_.key_size; c < size; c++) {
            std::memcpy(column + c * PAGE * ENTRY, entries + c * ENTRY, ENTRY);
        }
        copy_padded(values.row(share.span_row + row) + share.head * op_.value_size, op_.value_size, value_channels_,
                    head);
        narrow(head, value_channels_, cached_values(share, page) + place * value_channels_ * ENTRY);
    }

    // Replaces `count` scores, from the position `base` on, by weights that are zero where the query may not look.
    // Returns their sum.
    static float softmax(float* scores, int64_t base, int64_t count, const Visible& seen) {
        const int64_t first = seen.first - base, end = seen.end - base;
        const int64_t from = first / LANES * LANES, to = round_up(end, LANES);
        if (seen.first <= seen.hidden && seen.hidden < seen.end) scores[seen.hidden - base] = -INFINITY;
        std::fill(scores + from, scores + first, -INFINITY);
        std::fill(scores + end, scores + to, -INFINITY);
        Floats top = load(scores + from), total{};
        for (int64_t i = from; i < to; i += LANES) top = max(top, load(scores + i));
        const float peak = max_of(top);
        for (int64_t i = from; i < to; i += LANES) {
            const Floats exponent = (load(scores + i) - peak) * LOG2_E,
                         weight = exponent < -80.0f ? Floats{} : exp2(exponent);
            store(scores + i, weight);
            total += weight;
        }
        std::fill(scores, scores + from, 0.0f);
        std::fill(scores + to, scores + count, 0.0f);
        return sum_of(total);
    }

    template <int ROWS>
    void attend_tile(const Share& share, int64_t first, int count, float* queries, int64_t stride) const {
        constexpr int COUNT = VECTORS<ROWS>;
        const auto row_of = [&](int r) { return share.span_row + (first + std::min(r, count - 1)) / group_; };
        const auto head_of = [&](int r) {
            return share.head * group_ + int((first + std::min(r, count - 1)) % group_);
        };
        float* scores = queries + TILE_ROWS * query_stride();
        int64_t first_page = INT64_MAX, end = 0;
        for (int r = 0; r < ROWS; r++) {
            read_head(queries_, row_of(r), head_of(r), op_.query_norm, queries + r * query_stride());
            first_page = std::min<int64_t>(first_page, visible(row_of(r)).first / PAGE);
            end = std::max<int64_t>(end, visible(row_of(r)).end);
        }
        const int64_t end_page = divide_up(end, PAGE), base = first_page * PAGE;
        const int64_t query_bytes = 4 * query_stride(), value_bytes = value_channels_ * ENTRY;
        const float scale = op_.scale;

        for (int64_t page = first_page; page < end_page; page++) {
            const uint8_t* tile = cached_keys(share, page);
            const uint8_t* next = page + 1 < end_page ? cached_keys(share, page + 1) : cached_values(share, first_page);
            for (int place = 0; place < PAGE; place += COUNT * LANES) {
                Floats sums[ROWS][COUNT] = {};
                accumulate<FloatDot>(sums, reinterpret_cast<uint8_t*>(queries), query_bytes, op_.key_size,
                                     [&](int64_t c, int v) {
                                         const int64_t at = (c * PAGE + place + v * LANES) * ENTRY;
                                         if (v * LANES * ENTRY % 64 == 0) __builtin_prefetch(next + at);
                                         return Format::widen(tile + at);
                                     });
                UNROLL for (int r = 0; r < ROWS; r++) {
                    UNROLL for (int v = 0; v < COUNT; v++) {
                        store(scores + r * stride + page * PAGE - base + place + v * LANES, sums[r][v] * scale);
                    }
                }
            }
        }
        float totals[ROWS];
        for (int r = 0; r < count; r++) {
            totals[r] = softmax(scores + r * stride, base, end_page * PAGE - base, visible(row_of(r)));
        }
        for (int channel = 0; channel < op_.value_size; channel += COUNT * LANES) {
            Floats sums[ROWS][COUNT] = {};
            for (int64_t page = first_page; page < end_page; page++) {
                const uint8_t* tile = cached_values(share, page) + channel * ENTRY;
                const uint8_t* next = cached_values(share, std::min(page + 1, end_page - 1)) + channel * ENTRY;
                accumulate<FloatDot>(sums, reinterpret_cast<uint8_t*>(scores + page * PAGE - base), 4 * stride,
                                     std::min<int64_t>(PAGE, end - page * PAGE), [&](int64_t place, int v) {
                                         const int64_t at = place * value_bytes + v * LANES * ENTRY;
                                         if (v * LANES * ENTRY % 64 == 0)
                                             __builtin_prefetch(next + at), __builtin_prefetch(next + at + 64, 0, 2);
                                         return Format::widen(tile + at);
                                     });
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                if (r >= count) break;
                float* to = out_.row(row_of(r)) + head_of(r) * op_.value_size + channel;
                UNROLL for (int v = 0; v < COUNT; v++) {
                    store_some(to + v * LANES, sums[r][v] / totals[r], op_.value_size - channel - v * LANES);
                }
            }
        }
    }

    Run& run_;
    const CachedAttention& op_;
    const Value queries_, visible_, rotation_, out_;
    const int key_channels_, value_channels_, group_;
    const int64_t head_bytes_, longest_;
};

template <class Format>
void append_and_attend(Run& run, const CachedAttention& op) {
    PagedAttention<Format> attention(run, op);
    if (op.keys) attention.append();
    attention.attend();
}

}  // namespace

void paged_attention(Run& run, const CachedAttention& op) {
    run.exact ? append_and_attend<F32>(run, op) : append_and_attend<F16>(run, op);
}

int64_t visum_kv_slot_bytes(const Engine* engine, int32_t heads, int32_t key_size, int32_t value_size) {
    return head_entries(key_size, value_size) * (engine->exact ? 4 : 2) * heads;
}

}  // namespace visum
