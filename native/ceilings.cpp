// Measures what this machine can do at best, with the instructions that the tiles use.
#include "engine.h"
#include "microkernels.h"

namespace visum {
namespace {

constexpr int CHAINS = 12, STEPS = 1 << 20, TRIES = 5;
constexpr int64_t READ_BYTES = 512 << 20;  // more than a last-level cache

// Makes the compiler forget what a register holds, so that it must compute every product.
template <class Vector>
INLINE void forget(Vector& value) {
#if defined(__x86_64__)
    asm volatile("" : "+x"(value));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(value));
#else
    asm volatile("" : "+m"(value));
#endif
}

template <class Sum, class Step>
void multiply_in_registers(uint8_t* scratch, const Step& step) {
    Sum sums[CHAINS] = {}, input{};
    for (int i = 0; i < STEPS; i++) {
        UNROLL for (int chain = 0; chain < CHAINS; chain++) {
            forget(input);
            sums[chain] = step(sums[chain], input, input);
        }
    }
    UNROLL for (int chain = 0; chain < CHAINS; chain++) store(scratch + chain * sizeof(Sum), sums[chain]);
}

void read_through(const uint8_t* from, int64_t bytes, uint8_t* scratch) {
    Bits sum{};
    for (int64_t line = 0; line < bytes; line += 64) {
        __builtin_prefetch(from + line + PREFETCH_DISTANCE);
        sum += load<Bits>(from + line);
    }
    store(scratch, sum);
}

}  // namespace

double visum_measure_ceiling(Engine* engine, Ceiling ceiling) {
    double best = 0;
    guarded([&] {
        std::lock_guard lock(engine->in_use);
        const int tasks = 8 * engine->pool.threads();
        const int64_t share = READ_BYTES / tasks / 64 * 64;
        const std::vector<uint8_t> memory(ceiling == BYTES_READ ? READ_BYTES : 0, 1);
        const double work = ceiling == BYTES_READ ? double(share) : 2.0 * LANES * CHAINS * STEPS * (1 << ceiling);
        for (int attempt = 0; attempt < TRIES; attempt++) {
            const auto start = Clock::now();
            engine->share(0, tasks, CHAINS * sizeof(Floats), Clock::time_point::max(), [&](int task, uint8_t* scratch) {
                if (ceiling == FLOAT32_OPS)
                    multiply_in_registers<Floats>(scratch, [](Floats s, Floats a, Floats b) { return fma(a, b, s); });
                if (ceiling == INT16_OPS)
                    multiply_in_registers<Ints>(scratch, [](Ints s, Ints a, Ints b) { return dot_words(s, a, b); });
                if (ceiling == INT8_OPS)
                    multiply_in_registers<Ints>(scratch,
                                                [](Ints s, Ints a, Ints b) { return dot_bytes<255>(s, a, b); });
                if (ceiling == BYTES_READ) read_through(memory.data() + task * share, share, scratch);
            });
            best = std::max(best, work * tasks / std::chrono::duration<double>(Clock::now() - start).count());
        }
        return DONE;
    });
    return best;
}

}  // namespace visum
