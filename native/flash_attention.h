// Flash attention: queries against pages of keys and values, a chunk at a time, with an online softmax.
//
// Chunks start at fixed positions, each is weighed on its own, and they join a query's result in order. That result is
// therefore the same whichever queries go with it, and whether one thread takes all the chunks or several share them.
#pragma once
#include <memory>

#include "microkernels.h"

namespace visum {

constexpr int PAGE = PANEL;      // positions
constexpr int CHUNK = 4 * PAGE;  // few enough for the 32-bit sums

enum class KvType { FLOAT32, INT16, INT8 };

// The positions that one query sees.
struct Visible {
    int32_t first, end, hidden;
};

// The start of a query's record, which goes on with its entries.
struct alignas(16) Query {
    Visible seen;
    float scale;
};

// A query's result over some chunks. The sums for each value channel follow it.
struct Partial {
    static constexpr float NOTHING = -3e38f;
    Floats totals;  // of the weights
    float peak;     // the weights are relative to 2^peak

    float* sums() { return reinterpret_cast<float*>(this + 1); }
};

// One head's place in a sequence's pages.
struct HeadPages {
    uint8_t* const* table;
    int64_t offset;

    uint8_t* operator[](int64_t page) const { return table[page] + offset; }
};

// Keys, values and queries come as floats, padded with zeros to `key_channels` or `value_channels`, and may be changed.
class FlashAttention {
  public:
    static std::unique_ptr<FlashAttention> make(KvType type, int key_size, int value_size);
    virtual ~FlashAttention() = default;

    virtual void write(uint8_t* head, int place, float* key, float* value) const = 0;
    virtual void encode(float* values, float scale, const Visible& seen, uint8_t* query) const = 0;
    // Adds a chunk to the partials of `count` queries. It reads one record past them.
    virtual void attend(const HeadPages& pages, int64_t chunk, const uint8_t* queries, int count,
                        uint8_t* partials) const = 0;

    void clear(uint8_t* partial) const;
    void join(uint8_t* partial, uint8_t* next_chunk) const;
    void finish(uint8_t* partial, float* out) const;

    const int key_size, value_size, key_channels, value_channels;
    const int64_t head_bytes, query_bytes, partial_bytes;  // the first is of a page

  protected:
    FlashAttention(int key_size, int value_size, int entry_bytes);
};

}  // namespace visum
