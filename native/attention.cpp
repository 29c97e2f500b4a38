// The two attention ops, as tasks for the flash kernel. The decoder's pages are its KV cache; a tower's are temporary,
// and each of its segments is a sequence whose rows all see each other.
#include "engine.h"
#include "flash_attention.h"
#include "rows.h"

namespace visum {
namespace {

constexpr int TASK_QUERIES = 8 * TILE_ROWS;  // they take a chunk's pages in turn, while those are in the nearest caches
constexpr int TASK_APPENDS = 64;             // of one head's rows
constexpr int TASKS_PER_THREAD = 4;
constexpr int64_t MOST_PARTIAL_BYTES = 48 << 20;  // beyond it there are many queries, and they make the tasks

struct Operands {
    Value queries, keys, values, out;  // no keys: another layer has appended them
    Value visible;                     // none: a row sees its whole sequence
    Value rotation;
    bool adjacent;
    Normalisation query_norm, key_norm;
    int kv_heads;
    float scale;
};

struct Sequence {
    int64_t first_row, rows, length;      // its rows in this call, and how many positions come before them
    HeadPages pages;                      // of the first KV head
    int64_t first_chunk = 0, chunks = 0;  // that its rows see
    int64_t task = 0;                     // its first, in the present phase
    int64_t partial = 0;                  // its first, when the keys are split
};

class Attending {
  public:
    Attending(Run& run, const FlashAttention& flash, const Operands& operands, std::vector<Sequence> sequences)
        : run_(run),
          flash_(flash),
          op_(operands),
          sequences_(std::move(sequences)),
          group_(op_.queries.width / flash.key_size / op_.kv_heads) {
        int64_t tasks = 0, longest = 0;
        for (Sequence& sequence : sequences_) {
            int64_t first = sequence.length;
            for (int64_t row = 0; op_.visible.width && row < sequence.rows; row++) {
                first = std::min<int64_t>(first, visible(sequence, row).first);
            }
            sequence.first_chunk = first / CHUNK;
            sequence.chunks = divide_up(sequence.length + sequence.rows, CHUNK) - sequence.first_chunk;
            sequence.partial = partials_, partials_ += queries_of(sequence) * op_.kv_heads * sequence.chunks;
            tasks += batches_of(sequence) * op_.kv_heads, longest = std::max(longest, sequence.chunks);
        }
        // Decoding has few queries, so the keys are split too.
        if (run.threads() > 1 && partials_ * flash.partial_bytes <= MOST_PARTIAL_BYTES) {
            splits_ = std::min(longest, divide_up(TASKS_PER_THREAD * run.threads(), tasks));
        }
    }

    int64_t shared_bytes() const { return splits_ > 1 ? partials_ * flash_.partial_bytes : 0; }

    void compute(uint8_t* shared) {
        if (op_.keys.width) append();
        attend(shared);
        if (splits_ > 1) join(shared);
    }

  private:
    // A sequence's queries for one KV head go by row, and then by the heads of its group.
    int64_t queries_of(const Sequence& sequence) const { return sequence.rows * group_; }
    int64_t batches_of(const Sequence& sequence) const { return divide_up(queries_of(sequence), TASK_QUERIES); }

    Visible visible(const Sequence& sequence, int64_t row) const {
        if (!op_.visible.width) return {0, int32_t(sequence.rows), -1};
        return load<Visible>(op_.visible.integers(sequence.first_row + row));
    }

    HeadPages pages_of(const Sequence& sequence, int64_t head) const {
        return {sequence.pages.table, sequence.pages.offset + head * flash_.head_bytes};
    }

    uint8_t* partials_of(uint8_t* shared, const Sequence& sequence, int64_t head, int64_t chunk, int64_t query) const {
        const int64_t index = sequence.partial + (head * sequence.chunks + chunk) * queries_of(sequence) + query;
        return shared + index * flash_.partial_bytes;
    }

    float* out_of(const Sequence& sequence, int64_t head, int64_t query) const {
        return op_.out.row(sequence.first_row + query / group_) + (head * group_ + query % group_) * flash_.value_size;
    }

    // A phase with body(sequence, its task, scratch), where each sequence has count(sequence) tasks.
    template <class Count, class Body>
    void each_sequence(const Count& count, int64_t scratch_bytes, const Body& body) {
        int64_t tasks = 0;
        for (Sequence& sequence : sequences_) sequence.task = tasks, tasks += count(sequence);
        run_.parallel(tasks, scratch_bytes, [&](int task, uint8_t* scratch) {
            const auto begun = [&](const Sequence& sequence) { return sequence.task <= task; };
            const Sequence& sequence = std::partition_point(sequences_.begin(), sequences_.end(), begun)[-1];
            body(sequence, task - sequence.task, scratch);
        });
    }

    static void copy_padded(const float* from, int size, int channels, float* to) {
        for (int c = 0; c < channels; c += LANES) store(to + c, load_some(from + c, size - c));
    }

    static void prefetch_head(const Value& heads, int64_t row, int64_t head, int size) {
        for (int c = 0; c < size; c += 16) __builtin_prefetch(heads.row(row) + head * size + c);
    }

    // A query or key head, after its norm and RoPE.
    void read_head(const Value& heads, int64_t row, int64_t head, const Normalisation& norm, float* to) const {
        copy_padded(heads.row(row) + head * flash_.key_size, flash_.key_size, flash_.key_channels, to);
        if (norm.size) normalise(to, norm, to);
        rotate(to, op_.rotation, row, op_.adjacent);
    }

    // No two tasks write to one head's part of a page. With few rows, a task takes several heads.
    void append() {
        const auto pages = [](const Sequence& s) { return divide_up(s.length + s.rows, PAGE) - s.length / PAGE; };
        const auto heads_at_once = [](const Sequence& s) { return TASK_APPENDS / std::min<int64_t>(s.rows, PAGE); };
        const auto tasks = [&](const Sequence& s) { return pages(s) * divide_up(op_.kv_heads, heads_at_once(s)); };
        const int64_t scratch_bytes = 4 * (flash_.key_channels + flash_.value_channels);
        each_sequence(tasks, scratch_bytes, [&](const Sequence& sequence, int64_t task, uint8_t* scratch) {
            float *key = reinterpret_cast<float*>(scratch), *value = key + flash_.key_channels;
            const int64_t per_page = tasks(sequence) / pages(sequence), page = sequence.length / PAGE + task / per_page;
            const int64_t first_head = task % per_page * heads_at_once(sequence);
            const int64_t end_head = std::min<int64_t>(first_head + heads_at_once(sequence), op_.kv_heads);
            const int64_t end = std::min((page + 1) * PAGE, sequence.length + sequence.rows);
            for (int64_t position = std::max(page * PAGE, sequence.length); position < end; position++) {
                const int64_t row = sequence.first_row + position - sequence.length;
                for (int64_t head = first_head; head < end_head; head++) {
                    prefetch_head(op_.keys, row + 2, head, flash_.key_size);
                    prefetch_head(op_.values, row + 2, head, flash_.value_size);
                    read_head(op_.keys, row, head, op_.key_norm, key);
                    copy_padded(op_.values.row(row) + head * flash_.value_size, flash_.value_size,
                                flash_.value_channels, value);
                    flash_.write(pages_of(sequence, head)[page], int(position % PAGE), key, value);
                }
            }
        });
    }

    void attend(uint8_t* shared) {
        const auto splits = [&](const Sequence& sequence) { return std::min(splits_, sequence.chunks); };
        const auto tasks = [&](const Sequence& sequence) {
            return op_.kv_heads * batches_of(sequence) * splits(sequence);
        };
        const int64_t records = (TASK_QUERIES + 1) * flash_.query_bytes, results = TASK_QUERIES * flash_.partial_bytes;
        each_sequence(tasks, records + results + 4 * flash_.key_channels,
                      [&](const Sequence& sequence, int64_t task, uint8_t* scratch) {
                          // Later rows see more keys, so they go first and the short tasks fill the end.
                          const int64_t parts = splits(sequence), part = task % parts, batches = batches_of(sequence);
                          const int64_t head = task / parts / batches,
                                        first = (batches - 1 - task / parts % batches) * TASK_QUERIES;
                          const int count = int(std::min<int64_t>(TASK_QUERIES, queries_of(sequence) - first));
                          encode_queries(sequence, head, first, count,
                                         reinterpret_cast<float*>(scratch + records + results), scratch);
                          uint8_t* partials = scratch + records;
                          for (int64_t chunk = sequence.chunks * part / parts;
                               chunk < sequence.chunks * (part + 1) / parts; chunk++) {
                              if (splits_ > 1) partials = partials_of(shared, sequence, head, chunk, first);
                              for (int q = 0; (splits_ > 1 || !chunk) && q < count; q++)
                                  flash_.clear(partials + q * flash_.partial_bytes);
                              flash_.attend(pages_of(sequence, head), sequence.first_chunk + chunk, scratch, count,
                                            partials);
                          }
                          for (int q = 0; splits_ == 1 && q < count; q++) {
                              flash_.finish(partials + q * flash_.partial_bytes, out_of(sequence, head, first + q));
                          }
                      });
    }

    void encode_queries(const Sequence& sequence, int64_t head, int64_t first, int count, float* staging,
                        uint8_t* to) const {
        for (int64_t query = first; query < first + count; query++, to += flash_.query_bytes) {
            const int64_t row = query / group_, own_head = head * group_ + query % group_;
            prefetch_head(op_.queries, sequence.first_row + row + 4, own_head, flash_.key_size);
            for (int c = 0; c < flash_.value_size; c += 16) __builtin_prefetch(out_of(sequence, head, query) + c, 1, 2);
            read_head(op_.queries, sequence.first_row + row, own_head, op_.query_norm, staging);
            flash_.encode(staging, op_.scale, visible(sequence, row), to);
        }
        std::memset(to, 0, size_t(flash_.query_bytes));
    }

    void join(uint8_t* shared) {
        const auto at_once = [&](const Sequence& s) { return 1 + (32 << 10) / (s.chunks * flash_.partial_bytes); };
        const auto tasks = [&](const Sequence& s) { return divide_up(op_.kv_heads * queries_of(s), at_once(s)); };
        each_sequence(tasks, flash_.partial_bytes, [&](const Sequence& sequence, int64_t task, uint8_t* whole) {
            const int64_t queries = queries_of(sequence),
                          end = std::min((task + 1) * at_once(sequence), op_.kv_heads * queries);
            for (int64_t index = task * at_once(sequence); index < end; index++) {
                flash_.clear(whole);
                for (int64_t chunk = 0; chunk < sequence.chunks; chunk++) {
                    flash_.join(whole, partials_of(shared, sequence, index / queries, chunk, index % queries));
                }
                flash_.finish(whole, out_of(sequence, index / queries, index % queries));
            }
        });
    }

    Run& run_;
    const FlashAttention& flash_;
    const Operands op_;
    std::vector<Sequence> sequences_;
    const int64_t group_;
    int64_t splits_ = 1, partials_ = 0;
};

KvType cache_type(bool exact, bool bytes) { return exact ? KvType::FLOAT32 : bytes ? KvType::INT8 : KvType::INT16; }

// Every page that a row reads or writes must be there.
std::vector<Sequence> checked_sequences(const Call& call, const CachedAttention& op, const Value& visible) {
    std::vector<Sequence> sequences;
    int64_t row = 0;
    for (const Span* span = call.spans; span < call.spans + call.span_count; span++) {
        const int64_t end = span->length + span->rows, end_page = divide_up(end, PAGE);
        uint8_t* const* pages = span->page_tables + op.group * span->page_count;
        sequences.push_back({row, span->rows, span->length, {pages, op.page_offset}});
        int64_t first = span->length;
        for (const int64_t end_row = row + span->rows; row < end_row; row++) {
            const Visible seen = load<Visible>(visible.integers(row));
            if (seen.first < 0 || seen.first >= seen.end || seen.end > end) throw BadIndex{};
            first = std::min<int64_t>(first, seen.first);
        }
        if (span->length < 0 || span->rows < 1 || end_page > span->page_count) throw BadIndex{};
        if (std::find(pages + first / PAGE, pages + end_page, nullptr) != pages + end_page) throw BadIndex{};
    }
    return sequences;
}

template <class Op>
Operands shared_operands(const Run& run, const Op& op, int kv_heads) {
    const auto value = [&](const Operand& operand) { return run.value(operand); };
    return {value(op.queries),
            value(op.keys),
            value(op.values),
            value(op.out),
            {},
            value(op.rope.rotation),
            bool(op.rope.adjacent),
            {},
            {},
            kv_heads,
            op.scale};
}

}  // namespace

void paged_attention(Run& run, const CachedAttention& op) {
    const auto flash = FlashAttention::make(cache_type(run.exact, run.byte_cache), op.key_size, op.value_size);
    Operands operands = shared_operands(run, op, op.kv_heads);
    operands.visible = run.value(op.visible), operands.query_norm = op.query_norm, operands.key_norm = op.key_norm;
    Attending attending(run, *flash, operands, checked_sequences(run.call, op, operands.visible));
    attending.compute(run.shared(attending.shared_bytes()));
}

void segment_attention(Run& run, const Attention& op) {
    const int size = op.queries.width / op.heads;
    const auto flash = FlashAttention::make(uses_words(run.exact) ? KvType::INT16 : KvType::FLOAT32, size, size);
    const Operands operands = shared_operands(run, op, op.heads);
    const Value lengths = run.value(op.segments);
    std::vector<uint8_t*> table(size_t(operands.out.rows / PAGE + lengths.rows));
    std::vector<Sequence> segments;
    int64_t row = 0, pages = 0;
    for (int64_t index = 0; index < lengths.rows; index++) {
        const int rows = *lengths.integers(index);
        if (rows < 1 || rows > operands.out.rows - row) throw BadIndex{};
        segments.push_back({row, rows, 0, {table.data() + pages, 0}});
        row += rows, pages += divide_up(rows, PAGE);
    }
    if (row != operands.out.rows) throw BadIndex{};
    Attending attending(run, *flash, operands, std::move(segments));
    const int64_t page_bytes = op.heads * flash->head_bytes;
    uint8_t* memory = run.shared(pages * page_bytes + attending.shared_bytes());
    for (int64_t page = 0; page < pages; page++) table[size_t(page)] = memory + page * page_bytes;
    attending.compute(memory + pages * page_bytes);
}

int64_t visum_kv_slot_bytes(const Engine* engine, int32_t heads, int32_t key_size, int32_t value_size) {
    int64_t bytes = -1;
    guarded([&] {
        bytes = heads *
                FlashAttention::make(cache_type(engine->exact, engine->byte_cache), key_size, value_size)->head_bytes;
        return DONE;
    });
    return bytes;
}

}  // namespace visum
