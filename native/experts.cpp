// Grouped GEMMs, in which each group of rows has a matrix of its own: a mixture of experts, and per-head layers.
#include <cmath>

#include "engine.h"
#include "functions.h"
#include "methods.h"

namespace visum {
namespace {

constexpr int TASKS_PER_THREAD = 6;
constexpr int64_t TASK_WEIGHT_BYTES = 256 << 10;  // as in gemm.cpp

// A stack of packed matrices, and the encoded rows that they multiply.
class Stack {
  public:
    // `rows` is how many a matrix usually gets.
    Stack(const Run& run, const Matrix& matrix, int64_t width, int64_t rows)
        : width(width),
          inputs(int(round_up(width, GROUP))),
          outputs(matrix.rows),
          panels(divide_up(matrix.rows, PANEL)),
          method(method_for(matrix.type, inputs, run.exact, rows)),
          stride(row_stride(method.encoding, inputs)),
          data_(matrix.data) {}

    int64_t scratch_bytes() const { return method.unpacked_bytes; }

    // `staging` holds `inputs` floats.
    void encode(const float* values, uint8_t* staging, uint8_t* to) const {
        float* padded = reinterpret_cast<float*>(staging);
        if (inputs > width) std::fill(std::copy_n(values, width, padded), padded + inputs, 0.0f);
        encode_row(method.encoding, inputs > width ? padded : values, inputs, to);
    }

    struct Panel {
        const uint8_t *packed, *prepared;
    };

    Panel panel(int64_t matrix, int64_t index, uint8_t* scratch) const {
        const uint8_t* packed = data_ + (matrix * panels + index) * method.panel_bytes;
        return {packed, method.prepare(packed, 1, inputs, scratch)};
    }

    // The tile from `row` on, of the rows from `first` to `end`. The row after the last is read too, and dropped.
    int multiply(const uint8_t* rows, int64_t first, int64_t row, int64_t end, const Panel& panel,
                 TileSums& sums) const {
        const int count = int(std::min<int64_t>(method.height, end - row));
        const Lookahead ahead =
            method.lookahead(panel.packed, panel.packed + method.panel_bytes, row - first, end - first);
        method.tiles[count - 1](rows + row * stride, stride, panel.prepared, inputs, ahead, sums);
        return count;
    }

    // So that there are enough tasks for the threads, and no task is long.
    int64_t panels_per_task(const Run& run, int64_t matrices) const {
        const int64_t fit = std::max<int64_t>(1, TASK_WEIGHT_BYTES / method.panel_bytes);
        return std::clamp<int64_t>(matrices * panels / (TASKS_PER_THREAD * run.threads()), 1, std::min(fit, panels));
    }

    const int64_t width;
    const int inputs;
    const int64_t outputs, panels;
    Method method;
    const int64_t stride;

  private:
    const uint8_t* data_;
};

// Calls finish(row, column, vector of sums, count of outputs left) for a tile.
template <class Finish>
INLINE void each_vector(const TileSums& sums, int rows, int64_t panel, int64_t outputs, const Finish& finish) {
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < PANEL && panel * PANEL + i < outputs; i += LANES) {
            finish(r, panel * PANEL + i, load(&sums[r][i]), outputs - panel * PANEL - i);
        }
    }
}

// The rows are grouped by expert, so that each chosen expert is read once and no other is touched. A row's experts are
// added in the order of their numbers, whatever the other rows chose.
class MixtureOfExperts {
    struct Group {
        int64_t expert, first, end;  // among the sorted choices
    };
    struct Choice {
        int64_t row;
        float share;
    };

  public:
    MixtureOfExperts(Run& run, const Experts& op)
        : run_(run),
          x_(run.value(op.x)),
          out_(run.value(op.out)),
          chosen_(op.routes.width / 2),
          gate_(run, op.gate, x_.width, x_.rows * chosen_ / op.experts),
          up_(run, op.up, x_.width, x_.rows * chosen_ / op.experts),
          down_(run, op.down, op.gate.rows, x_.rows * chosen_ / op.experts) {
        if (gate_.method.encoding != up_.method.encoding) throw Unsupported{};
        gate_.method.height = up_.method.height = std::min(gate_.method.height, up_.method.height);
        sort_choices(run.value(op.routes), op.experts);
        const int64_t rows = int64_t(choices_.size()) + 1;
        inputs_ = run.shared(rows * (gate_.stride + down_.stride + 4 * down_.width));
        encoded_hidden_ = inputs_ + rows * gate_.stride;
        hidden_ = reinterpret_cast<float*>(encoded_hidden_ + rows * down_.stride);
    }

    template <Activation ACTIVATION>
    void compute() {
        const int64_t count = int64_t(choices_.size());
        run_.each_row(x_.rows, x_.width * chosen_ / 4 + 1, 4 * gate_.inputs, [&](int64_t row, uint8_t* scratch) {
            const int64_t* places = &places_[size_t(row * chosen_)];
            uint8_t* first = inputs_ + places[0] * gate_.stride;
            gate_.encode(x_.row(row), scratch, first);
            for (int k = 1; k < chosen_; k++) std::copy_n(first, gate_.stride, inputs_ + places[k] * gate_.stride);
            if (!row) std::fill_n(inputs_ + count * gate_.stride, gate_.stride, 0);  // the spare row
        });
        const int64_t per_task = gate_.panels_per_task(run_, int64_t(groups_.size()));
        const int64_t per_group = divide_up(gate_.panels, per_task);
        run_.parallel(int64_t(groups_.size()) * per_group, gate_.scratch_bytes() + up_.scratch_bytes(),
                      [&](int task, uint8_t* scratch) {
                          const int64_t first = task % per_group * per_task;
                          for (int64_t panel = first; panel < std::min(first + per_task, gate_.panels); panel++) {
                              gate_and_up<ACTIVATION>(groups_[size_t(task / per_group)], panel, scratch);
                          }
                      });
        run_.each_row(count, down_.width, 4 * down_.inputs, [&](int64_t place, uint8_t* scratch) {
            down_.encode(hidden_ + place * down_.width, scratch, encoded_hidden_ + place * down_.stride);
            if (!place) std::fill_n(encoded_hidden_ + count * down_.stride, down_.stride, 0);
        });
        const int64_t panels = down_.panels_per_task(run_, 1);
        run_.parallel(divide_up(down_.panels, panels), down_.scratch_bytes(), [&](int task, uint8_t* scratch) {
            add_down(task * panels, std::min((task + 1) * panels, down_.panels), scratch);
        });
    }

  private:
    void sort_choices(const Value& routes, int experts) {
        std::vector<int64_t> starts(size_t(experts) + 1);
        for (int64_t row = 0; row < routes.rows; row++) {
            for (int k = 0; k < chosen_; k++) {
                const float expert = routes.row(row)[k];
                if (!(expert >= 0 && expert < float(experts))) throw BadIndex{};
                starts[size_t(expert) + 1]++;
            }
        }
        for (size_t expert = 0; expert < size_t(experts); expert++) {
            starts[expert + 1] += starts[expert];
            if (starts[expert + 1] > starts[expert])
                groups_.push_back({int64_t(expert), starts[expert], starts[expert + 1]});
        }
        choices_.resize(size_t(starts.back()));
        for (int64_t row = 0; row < routes.rows; row++) {
            for (int k = 0; k < chosen_; k++) {
                places_.push_back(starts[size_t(routes.row(row)[k])]++);
                choices_[size_t(places_.back())] = {row, routes.row(row)[chosen_ + k]};
            }
        }
    }

    template <Activation ACTIVATION>
    void gate_and_up(const Group& group, int64_t panel, uint8_t* scratch) const {
        const Stack::Panel gate = gate_.panel(group.expert, panel, scratch);
        const Stack::Panel up = up_.panel(group.expert, panel, scratch + gate_.scratch_bytes());
        alignas(64) TileSums gates, ups;
        for (int64_t place = group.first; place < group.end; place += gate_.method.height) {
            const int rows = gate_.multiply(inputs_, group.first, place, group.end, gate, gates);
            up_.multiply(inputs_, group.first, place, group.end, up, ups);
            each_vector(gates, rows, panel, gate_.outputs, [&](int r, int64_t column, Floats sums, int64_t left) {
                const Floats value = activate<ACTIVATION>(sums) * load(&ups[r][column % PANEL]);
                store_some(hidden_ + (place + r) * down_.width + column, value, left);
            });
        }
    }

    void add_down(int64_t first, int64_t end, uint8_t* scratch) const {
        for (int64_t row = 0; row < out_.rows; row++) {
            std::fill(out_.row(row) + first * PANEL, out_.row(row) + std::min(end * PANEL, out_.width), 0.0f);
        }
        alignas(64) TileSums tile;
        for (const Group& group : groups_) {
            for (int64_t panel = first; panel < end; panel++) {
                const Stack::Panel weights = down_.panel(group.expert, panel, scratch);
                for (int64_t place = group.first; place < group.end; place += down_.method.height) {
                    const int rows = down_.multiply(encoded_hidden_, group.first, place, group.end, weights, tile);
                    each_vector(tile, rows, panel, out_.width, [&](int r, int64_t column, Floats sums, int64_t left) {
                        const Choice& choice = choices_[size_t(place + r)];
                        float* to = out_.row(choice.row) + column;
                        store_some(to, fma(sums, splat(choice.share), load_some(to, left)), left);
                    });
                }
            }
        }
    }

    Run& run_;
    const Value x_, out_;
    const int chosen_;
    Stack gate_, up_, down_;
    std::vector<Group> groups_;
    std::vector<Choice> choices_;  // sorted by expert
    std::vector<int64_t> places_;  // of each row's choices, among the sorted ones
    uint8_t *inputs_, *encoded_hidden_;
    float* hidden_;
};

// From one row's logits to its chosen experts and their shares. Each is chosen once, even among NaNs.
void choose_experts(const Route& op, float* scores, float* merits, int chosen, float* out) {
    const float peak = *std::max_element(scores, scores + op.experts);
    float total = 0, chosen_total = 1e-20f;
    for (int e = 0; e < op.experts; e++) {
        scores[e] = op.sigmoid ? 1 / (1 + std::exp(-scores[e])) : std::exp(scores[e] - peak);
        total += scores[e];
    }
    for (int e = 0; e < op.experts; e++) {
        if (!op.sigmoid) scores[e] /= total;
        merits[e] = std::fmax(scores[e] + (op.choice_bias ? op.choice_bias[e] : 0), -3e38f);
    }
    for (int k = 0; k < chosen; k++) {
        const int64_t best = std::max_element(merits, merits + op.experts) - merits;
        merits[best] = -INFINITY, out[k] = float(best);
        chosen_total += scores[best];
    }
    for (int k = 0; k < chosen; k++) {
        const int expert = int(out[k]);
        out[chosen + k] = scores[expert] / chosen_total * (op.expert_scales ? op.expert_scales[expert] : 1);
    }
}

}  // namespace

void route(Run& run, const Route& op) {
    constexpr int AT_ONCE = 4, TASK_EXPERTS = 16, TASK_ROWS = 64;
    const Value x = run.value(op.x), out = run.value(op.out);
    float* logits = reinterpret_cast<float*>(run.shared(4 * x.rows * op.experts));
    const int64_t columns = divide_up(op.experts, TASK_EXPERTS);
    run.parallel(columns * divide_up(x.rows, TASK_ROWS), 0, [&](int task, uint8_t*) {
        const int64_t first = task % columns * TASK_EXPERTS, end = std::min<int64_t>(first + TASK_EXPERTS, op.experts);
        const int64_t first_row = task / columns * TASK_ROWS;
        for (int64_t expert = first; expert < end; expert += AT_ONCE) {
            for (int64_t row = first_row; row < std::min(first_row + TASK_ROWS, x.rows); row++) {
                Floats sums[AT_ONCE] = {};
                for (int64_t i = 0; i < x.width; i += LANES) {
                    const Floats input = load_some(x.row(row) + i, x.width - i);
                    UNROLL for (int e = 0; e < AT_ONCE; e++) {
                        const float* weights = op.weight + std::min(expert + e, end - 1) * x.width;
                        sums[e] = fma(input, load_some(weights + i, x.width - i), sums[e]);
                    }
                }
                UNROLL for (int e = 0; e < AT_ONCE; e++) {
                    logits[row * op.experts + std::min(expert + e, end - 1)] = sum_of(sums[e]);
                }
            }
        }
    });
    run.each_row(x.rows, 16 * op.experts, 4 * op.experts, [&](int64_t row, uint8_t* scratch) {
        choose_experts(op, logits + row * op.experts, reinterpret_cast<float*>(scratch), int(out.width / 2),
                       out.row(row));
    });
}

void experts(Run& run, const Experts& op) {
    MixtureOfExperts mixture(run, op);
    with_activation(op.activation, [&]<Activation ACTIVATION>() { mixture.compute<ACTIVATION>(); });
}

void head_linear(Run& run, const HeadLinear& op) {
    const Value x = run.value(op.x), out = run.value(op.out);
    const Stack stack(run, op.matrix, x.width / op.heads, x.rows);
    uint8_t* encoded = run.shared((op.heads * x.rows + 1) * stack.stride);  // by head, then by row
    run.each_row(op.heads * x.rows, stack.width, 4 * stack.inputs, [&](int64_t place, uint8_t* scratch) {
        stack.encode(x.row(place % x.rows) + place / x.rows * stack.width, scratch, encoded + place * stack.stride);
        if (!place) std::fill_n(encoded + op.heads * x.rows * stack.stride, stack.stride, 0);
    });
    const int64_t per_task = stack.panels_per_task(run, op.heads), per_head = divide_up(stack.panels, per_task);
    run.parallel(op.heads * per_head, stack.scratch_bytes(), [&](int task, uint8_t* scratch) {
        const int64_t head = task / per_head, first = task % per_head * per_task;
        alignas(64) TileSums tile;
        for (int64_t panel = first; panel < std::min(first + per_task, stack.panels); panel++) {
            const Stack::Panel weights = stack.panel(head, panel, scratch);
            for (int64_t row = 0; row < x.rows; row += stack.method.height) {
                const int rows = stack.multiply(encoded + head * x.rows * stack.stride, 0, row, x.rows, weights, tile);
                each_vector(tile, rows, panel, stack.outputs, [&](int r, int64_t column, Floats sums, int64_t left) {
                    store_some(out.row(row + r) + head * stack.outputs + column, sums, left);
                });
            }
        }
    });
}

}  // namespace visum
