// The ops with recurrent state. Each reads a span's state from before the step, and writes the one after it apart.
#include <cmath>

#include "engine.h"
#include "functions.h"

namespace visum {
namespace {

template <Activation ACTIVATION>
void convolve(Run& run, const CausalConv& op) {
    const Value x = run.value(op.x), out = run.value(op.out);
    const Value input_gate = run.value(op.input_gate), output_gate = run.value(op.output_gate);
    const int64_t width = out.width, remembered = op.taps - 1;
    constexpr int64_t COLUMNS = 1024;  // at a time, so that one row makes several tasks
    const int64_t pieces = divide_up(width, COLUMNS);
    run.each_row(
        out.rows * pieces, 2 * op.taps * std::min(width, COLUMNS), 4 * COLUMNS, [&](int64_t index, uint8_t* scratch) {
            const int64_t row = index / pieces, first = index % pieces * COLUMNS,
                          count = std::min(COLUMNS, width - first);
            const Span* span = run.call.spans;
            int64_t own = row;
            for (; own >= span->rows; span++) own -= span->rows;
            float* sums = reinterpret_cast<float*>(scratch);
            std::fill_n(sums, round_up(count, LANES), 0.0f);
            for (int64_t tap = 0, back = remembered; back >= 0; tap++, back--) {
                const bool earlier = back > own;
                const float* signal =
                    earlier ? span->recurrent_before + op.state_offset + (tap + own) * width : x.row(row - back);
                const float* gate = earlier || !input_gate.width ? nullptr : input_gate.row(row - back);
                const float* weights = op.kernel + tap * width;
                float* kept = own == span->rows - 1 && tap ? span->recurrent_after + op.state_offset + (tap - 1) * width
                                                           : nullptr;
                for (int64_t i = first, left = count; left > 0; i += LANES, left -= LANES) {
                    const Floats value =
                        gate ? load_some(signal + i, left) * load_some(gate + i, left) : load_some(signal + i, left);
                    store(sums + i - first, fma(load_some(weights + i, left), value, load(sums + i - first)));
                    if (kept) store_some(kept + i, value, left);
                }
            }
            const float* gate = output_gate.width ? output_gate.row(row) : nullptr;
            float* to = out.row(row);
            for (int64_t i = first, left = count; left > 0; i += LANES, left -= LANES) {
                const Floats result = activate<ACTIVATION>(load(sums + i - first));
                store_some(to + i, gate ? result * load_some(gate + i, left) : result, left);
            }
        });
}

// The delta rule treats each column of S apart, so S is kept in blocks of columns that stay in the first-level cache
// while a span's rows go by. One sweep over a block writes one row's update and reads the next row's products. The
// arithmetic is the same however the rows are cut into steps.
class DeltaRule {
    static constexpr int COLUMNS = 2 * LANES, COUNT = COLUMNS / LANES;

    struct Gates {
        float decay, beta;
    };
    // What a sweep takes from S, or adds to it.
    struct Products {
        Floats of_key[COUNT], of_query[COUNT];
    };
    struct Update {
        const float* key;
        float decay;
        Floats delta[COUNT];
    };

  public:
    DeltaRule(Run& run, const DeltaNet& op)
        : run_(run),
          op_(op),
          values_(run.value(op.values)),
          out_(run.value(op.out)),
          heads_(op.betas.width),
          key_heads_(op.keys.width / op.key_size),
          head_floats_(2 * op.key_size + 1) {
        const int64_t floats = out_.rows * key_heads_ * head_floats_;
        unit_heads_ = reinterpret_cast<float*>(run.shared(4 * floats + int64_t(sizeof(Gates)) * out_.rows * heads_));
        gates_ = reinterpret_cast<Gates*>(unit_heads_ + floats);
    }

    void prepare_rows() {
        const Value queries = run_.value(op_.queries), keys = run_.value(op_.keys);
        const Value betas = run_.value(op_.betas), steps = run_.value(op_.steps);
        const int size = op_.key_size;
        run_.each_row(out_.rows, 2 * keys.width, 0, [&](int64_t row, uint8_t*) {
            for (int head = 0; head < key_heads_; head++) {
                float *key = unit_head(row, head), *query = key + size;
                to_length(keys.row(row) + head * size, 1, key);
                to_length(queries.row(row) + head * size, 1 / std::sqrt(float(size)), query);
                query[size] = dot(key, query);
            }
            for (int head = 0; head < heads_; head++) {
                const float step = steps.row(row)[head] + op_.step_bias[head];
                const float softplus = step > 20 ? step : std::log1p(std::exp(step));
                // A decay of e^-60 is as good as none, and keeps S clear of denormals.
                const float decay = std::exp(std::max(op_.decay_rate[head] * softplus, -60.0f));
                gates_[row * heads_ + head] = {decay, 1 / (1 + std::exp(-betas.row(row)[head]))};
            }
        });
    }

    void scan() {
        run_.parallel(int64_t(run_.call.span_count) * heads_, 0, [&](int task, uint8_t*) {
            const Span* span = run_.call.spans;
            int64_t first_row = 0;
            for (; span < run_.call.spans + task / heads_; span++) first_row += span->rows;
            for (int column = 0; column < op_.value_size; column += COLUMNS) {
                if (column + COLUMNS <= op_.value_size) scan_block<true>(*span, first_row, task % heads_, column);
                else scan_block<false>(*span, first_row, task % heads_, column);
            }
        });
    }

  private:
    // A key head's unit key, its scaled query, and their product.
    float* unit_head(int64_t row, int head) const {
        return unit_heads_ + (head % key_heads_ * out_.rows + row) * head_floats_;
    }

    float dot(const float* a, const float* b) const {
        Floats sum{};
        for (int i = 0, size = op_.key_size; i < size; i += LANES) {
            sum = fma(load_some(a + i, size - i), load_some(b + i, size - i), sum);
        }
        return sum_of(sum);
    }

    void to_length(const float* from, float length, float* to) const {
        const float factor = length / std::sqrt(dot(from, from) + 1e-6f);
        for (int i = 0, size = op_.key_size; i < size; i++) to[i] = from[i] * factor;
    }

    template <bool WHOLE, bool WRITES, bool READS>
    INLINE Products sweep(const float* from, float* to, int width, const Update& update, const float* next) const {
        Products products{};
        for (int i = 0, size = op_.key_size; i < size; i++, from += width, to += width) {
            // Read once: for all that the compiler knows, each store could change them.
            const Floats key = WRITES ? splat(update.key[i]) : Floats{};
            const Floats next_key = READS ? splat(next[i]) : Floats{}, query = READS ? splat(next[size + i]) : Floats{};
            UNROLL for (int v = 0; v < COUNT; v++) {
                const int count = WHOLE ? LANES : width - v * LANES;
                Floats state = load_some(from + v * LANES, count);
                if constexpr (WRITES) {
                    state = fma(key, update.delta[v], state * update.decay);
                    store_some(to + v * LANES, state, count);
                } else if (v * LANES % 16 == 0) {  // the first sweep, which comes from memory
                    __builtin_prefetch(from + v * LANES + 512);
                    __builtin_prefetch(to + v * LANES, 1, 2);
                }
                if constexpr (READS) {
                    products.of_key[v] = fma(next_key, state, products.of_key[v]);
                    products.of_query[v] = fma(query, state, products.of_query[v]);
                }
            }
        }
        return products;
    }

    template <bool WHOLE>
    void scan_block(const Span& span, int64_t first_row, int head, int column) const {
        const int width = WHOLE ? COLUMNS : op_.value_size - column;
        const int64_t place = int64_t(head) * op_.value_size + column, offset = op_.state_offset + place * op_.key_size;
        const float* from = span.recurrent_before + offset;
        float* to = span.recurrent_after + offset;
        Products products = sweep<WHOLE, false, true>(from, to, width, {}, unit_head(first_row, head));
        for (int64_t row = first_row; row < first_row + span.rows; row++, from = to) {
            const auto [decay, beta] = gates_[row * heads_ + head];
            Update update{unit_head(row, head), decay, {}};
            const Floats key_dot_query = splat(update.key[2 * op_.key_size]);
            UNROLL for (int v = 0; v < COUNT; v++) {
                const int count = width - v * LANES;
                const Floats target = load_some(values_.row(row) + place + v * LANES, count);
                __builtin_prefetch(values_.row(row + 2) + place + v * LANES);
                update.delta[v] = (target - products.of_key[v] * decay) * beta;
                const Floats result = fma(key_dot_query, update.delta[v], products.of_query[v] * decay);
                store_some(out_.row(row) + place + v * LANES, result, count);
            }
            if (row + 1 == first_row + span.rows) sweep<WHOLE, true, false>(from, to, width, update, nullptr);
            else products = sweep<WHOLE, true, true>(from, to, width, update, unit_head(row + 1, head));
        }
    }

    Run& run_;
    const DeltaNet& op_;
    const Value values_, out_;
    const int heads_, key_heads_, head_floats_;
    float* unit_heads_;
    Gates* gates_;
};

}  // namespace

void delta_net(Run& run, const DeltaNet& op) {
    DeltaRule rule(run, op);
    rule.prepare_rows();
    rule.scan();
}

void causal_conv(Run& run, const CausalConv& op) {
    with_activation(op.activation, [&]<Activation ACTIVATION>() { convolve<ACTIVATION>(run, op); });
}

}  // namespace visum
