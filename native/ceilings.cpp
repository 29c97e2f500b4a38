// Measures what this machine can do at best, with its quickest instructions for each number format.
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

// Each of the next functions returns how many multiplications and additions it made.
template <class Sum, class Step>
double multiply_in_registers(uint8_t* scratch, int per_lane, const Step& step) {
    Sum sums[CHAINS / 2][2] = {}, inputs[2] = {};
    for (int i = 0; i < STEPS; i++) {
        UNROLL for (auto& pair : sums) forget(inputs[0]), forget(inputs[1]), step(pair, inputs);
    }
    UNROLL for (int chain = 0; chain < CHAINS; chain++)
        store(scratch + chain * sizeof(Sum), sums[chain / 2][chain % 2]);
    return 2.0 * LANES * per_lane * CHAINS * STEPS;
}

double multiply_floats(uint8_t* scratch) {
    return multiply_in_registers<Floats>(scratch, 1, [](Floats(&sums)[2], const Floats(&inputs)[2]) {
        UNROLL for (int v = 0; v < 2; v++) sums[v] = fma(inputs[v], inputs[0], sums[v]);
    });
}

double multiply_words(uint8_t* scratch) {
#ifdef WORD_PRODUCTS
    return multiply_in_registers<Ints>(scratch, 2, [](Ints(&sums)[2], const Ints(&inputs)[2]) {
        UNROLL for (int v = 0; v < 2; v++) sums[v] = dot_words(sums[v], inputs[v], inputs[0]);
    });
#else
    return multiply_floats(scratch);
#endif
}

double multiply_bytes(uint8_t* scratch) {
    return multiply_in_registers<Ints>(
        scratch, 4, [](Ints(&sums)[2], const Ints(&inputs)[2]) { dot_bytes(sums, inputs, inputs[0]); });
}

#ifdef VISUM_I8MM
double multiply_byte_matrices(uint8_t* scratch) {
    return multiply_in_registers<Ints>(scratch, 8, [](Ints(&sums)[2], const Ints(&inputs)[2]) {
        UNROLL for (int v = 0; v < 2; v++) sums[v] = vmmlaq_s32(sums[v], int8x16_t(inputs[v]), int8x16_t(inputs[0]));
    });
}
#else
constexpr auto multiply_byte_matrices = multiply_bytes;
#endif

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
        for (int attempt = 0; attempt < TRIES; attempt++) {
            // Some CPUs have a matrix instruction that is no quicker than their dot product, so both are tried.
            const auto multiply = ceiling == FLOAT32_OPS ? multiply_floats
                                  : ceiling == INT16_OPS ? multiply_words
                                  : attempt % 2          ? multiply_byte_matrices
                                                         : multiply_bytes;
            double work = double(share);
            const auto start = Clock::now();
            engine->share_all(tasks, CHAINS * sizeof(Floats), [&](int task, uint8_t* scratch) {
                if (ceiling == BYTES_READ) return read_through(memory.data() + task * share, share, scratch);
                const double own = multiply(scratch);
                if (!task) work = own;
            });
            best = std::max(best, work * tasks / std::chrono::duration<double>(Clock::now() - start).count());
        }
        return DONE;
    });
    return best;
}

}  // namespace visum
