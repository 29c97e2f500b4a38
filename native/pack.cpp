// Rearranges weights, once, into the strips that formats.h describes.
#include "engine.h"
#include "formats.h"
#include "rows.h"

namespace visum {
namespace {

// Each function packs one output's row into its lane of every line. A null row is padding.

template <class Format>
void pack_stored(const uint8_t* row, int inputs, int output, uint8_t* strip) {
    constexpr int SIZE = Format::BLOCK_BYTES;
    for (int i = 0; i < round_up(inputs, GROUP); i++) {
        uint8_t* to = strip + (int64_t(i) * STRIP + output) * SIZE;
        row&& i < inputs ? std::memcpy(to, row + int64_t(i) * SIZE, SIZE) : std::memset(to, 0, SIZE);
    }
}

template <class Format>
void pack_words(const uint8_t* row, int inputs, int output, uint8_t* strip) {
    uint8_t* lane = strip + 4 * output;
    for (int first = 0; first < inputs; first += WordChunks::CHUNK) {
        const int count = std::min(WordChunks::CHUNK, inputs - first), padded = int(round_up(count, GROUP));
        alignas(64) float values[WordChunks::CHUNK];
        alignas(64) uint8_t words[2 * WordChunks::CHUNK];
        std::fill(values + (row ? count : 0), values + padded, 0.0f);
        if (row) read_floats<Format>(row + int64_t(first) * Format::BLOCK_BYTES, count, values);
        store(lane, quantise_words(values, padded, WordChunks::WEIGHT_LEVELS, words));
        if constexpr (SHARES_PRODUCTS) store(lane + LINE, own_products(words, padded));
        lane += WordChunks::HEADER_LINES * LINE;
        for (int pair = 0; pair < padded / 2; pair++, lane += LINE) std::memcpy(lane, words + 4 * pair, 4);
    }
}

template <int WIDTH, int PLACE>
INLINE void pack_plane(const uint8_t* levels, uint8_t* lane) {
    UNROLL for (int line = 0; line < WIDTH; line++) {
        uint32_t fields = 0;
        UNROLL for (int part = 0; part < 8 / WIDTH; part++) {
            const uint32_t step = load<uint32_t>(levels + 4 * (line * 8 / WIDTH + part));
            fields |= (step >> PLACE & ((1u << WIDTH) - 1) * 0x01010101u) << part * WIDTH;
        }
        store(lane + line * LINE, fields);
    }
}

template <class Format>
void pack_levels(const uint8_t* row, int inputs, int output, uint8_t* strip) {
    Block block{};
    for (int index = 0; index < inputs / Format::BLOCK; index++, strip += Format::PACKED_BYTES) {
        if (row) Format::read(row + int64_t(index) * Format::BLOCK_BYTES, block);
        store(strip + 2 * output, block.scale);
        if constexpr (Format::HAS_MINIMUM) store(strip + 2 * (STRIP + output), block.minimum);
        UNROLL for (int sub = 0; sub < Format::SUB_SCALES_BYTES / STRIP; sub++) {
            uint8_t* own = strip + Format::SUB_SCALES_AT + sub * STRIP + output;
            store(own, block.sub_scales[sub]);
            if constexpr (Format::NIBBLE_SCALES) *own = uint8_t(*own | block.sub_minimums[sub] << 4);
            else if constexpr (Format::HAS_MINIMUM) store(own + Format::SUB_SCALES_BYTES, block.sub_minimums[sub]);
        }
        for (int group = 0; group < Format::BLOCK / GROUP; group++) {
            uint8_t* lane = strip + Format::HEADER + group * Format::BITS * LINE + 4 * output;
            pack_plane<Format::LOW_BITS, 0>(block.levels + group * GROUP, lane);
            if constexpr (Format::HIGH_BITS > 0) {
                pack_plane<Format::HIGH_BITS, Format::LOW_BITS>(block.levels + group * GROUP,
                                                                lane + Format::LOW_BITS * LINE);
            }
        }
    }
}

// Goes through the strip 256 inputs at a time, so that the lines being filled stay in the first-level cache.
template <class Format>
void pack_strip(const PackJob& job, int strip, bool exact) {
    constexpr int SECTION = WordChunks::CHUNK;
    const int64_t row_bytes = int64_t(job.columns) / Format::BLOCK * Format::BLOCK_BYTES;
    constexpr int SECTION_BYTES = SECTION / Format::BLOCK * Format::BLOCK_BYTES;
    for (int first = 0; first < job.columns; first += SECTION) {
        uint8_t* to = job.packed + strip * strip_bytes<Format>(job.columns, exact) + strip_bytes<Format>(first, exact);
        const int inputs = std::min(SECTION, job.columns - first);
        for (int output = 0; output < STRIP; output++) {
            const int64_t index = int64_t(strip) * STRIP + output;
            const uint8_t* row = nullptr;
            if (index < job.rows) {
                row = job.source + index * row_bytes + first / SECTION * SECTION_BYTES;
                const int64_t ahead =
                    first + SECTION < job.columns ? SECTION_BYTES : STRIP * row_bytes - first / SECTION * SECTION_BYTES;
                for (int line = 0; line < SECTION_BYTES; line += 64) __builtin_prefetch(row + ahead + line, 0, 2);
            }
            if constexpr (!IS_FLOAT<Format>) {
                pack_levels<Format>(row, inputs, output, to);
            } else {
                (exact ? pack_stored<Format> : pack_words<Format>)(row, inputs, output, to);
            }
        }
    }
}

}  // namespace

int64_t visum_packed_bytes(const Engine* engine, int32_t type, int32_t rows, int32_t columns) {
    return divide_up(rows, STRIP) *
           with_format(type, [&]<class Format>(Format) { return strip_bytes<Format>(columns, engine->exact); });
}

Status visum_pack(Engine* engine, const PackJob* jobs, int32_t count) {
    return guarded([&] {
        // Tasks are large, because two threads that fault on the same huge page both clear one.
        int64_t total = 0;
        for (const PackJob* job = jobs; job < jobs + count; job++) {
            total += visum_packed_bytes(engine, job->type, job->rows, job->columns);
        }
        const int64_t task_bytes = 1 + total / (8 * engine->pool.threads());
        struct Task {
            const PackJob* job;
            int first, end;
        };
        std::vector<Task> tasks;
        for (const PackJob* job = jobs; job < jobs + count; job++) {
            const int strips = int(divide_up(job->rows, STRIP));
            const int per_task = int(divide_up(task_bytes, visum_packed_bytes(engine, job->type, STRIP, job->columns)));
            for (int first = 0; first < strips; first += per_task) {
                tasks.push_back({job, first, std::min(first + per_task, strips)});
            }
        }
        std::lock_guard lock(engine->in_use);
        engine->share(0, int(tasks.size()), 0, Clock::time_point::max(), [&](int index, uint8_t*) {
            const Task& task = tasks[size_t(index)];
            with_format(task.job->type, [&]<class Format>(Format) {
                for (int strip = task.first; strip < task.end; strip++)
                    pack_strip<Format>(*task.job, strip, engine->exact);
            });
        });
        return DONE;
    });
}

}  // namespace visum
