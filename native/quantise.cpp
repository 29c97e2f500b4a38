// Finds the scales and levels of quantised blocks, by weighted least squares from several starting points.
//
// Each lane holds a block of its own and no product is fused, so every instruction set finds the same blocks.
#include "engine.h"
#include "simd.h"

namespace visum {
namespace {

constexpr int LARGEST_BLOCK = 256, MOST_SUB_BLOCKS = 16;
constexpr float WORST = 3e38f;

INLINE Floats clamp(Floats value, float lowest, float highest) {  // a NaN becomes the lowest
    value = value > lowest ? value : splat(lowest);
    return value < highest ? value : splat(highest);
}

INLINE Floats ratio(Floats above, Floats below) { return below != 0 ? above / below : Floats{}; }

Floats as_half(Floats value) {
    uint16_t halves[LANES];
    store_halves(halves, clamp(value, -65504, 65504));
    return load_halves(halves);
}

// value = scale * level - minimum
struct Line {
    Floats scale, minimum;
};

// The weighted sums of 1, x, l, l l and l x, over values x and their levels l. They give the error of any line.
struct Moments {
    Floats w, x, l, ll, lx;

    // Less the sum of x x, which no choice changes.
    Floats error(const Line& line) const {
        const Floats s = line.scale, m = line.minimum;
        return s * (s * ll - 2 * (m * l + lx)) + m * (m * w + 2 * x);
    }

    // Adds a sub-block whose line is the block's, times its own whole numbers.
    void add(const Moments& sub, const Line& own) {
        const Floats a = own.scale, b = own.minimum;
        w += b * b * sub.w, x += b * sub.x, l += a * b * sub.l, ll += a * a * sub.ll, lx += a * sub.lx;
    }
};

// The best line so far in each lane.
struct Best {
    Line line{};
    Moments moments{};
    Floats error = splat(WORST);

    void offer(const Line& other, const Moments& its, Floats its_error) {
        const Ints better = its_error < error;
        const auto take = [&](Floats& held, Floats offered) { held = better ? offered : held; };
        take(error, its_error), take(line.scale, other.scale), take(line.minimum, other.minimum);
        take(moments.w, its.w), take(moments.x, its.x), take(moments.l, its.l);
        take(moments.ll, its.ll), take(moments.lx, its.lx);
    }
};

class Search {
  public:
    explicit Search(const QuantiseJob& job) : job_(job), subs_(job.block / job.sub_block) {
        for (int i = 0; job.table && i < 16; i++) {
            table_[i] = uint8_t(job.table[i] + 128);
            if (i) bounds_[i] = uint8_t((table_[i - 1] + table_[i]) / 2);
        }
    }

    // LANES blocks from `first` on, or as many as there are.
    void run(int64_t first) {
        const int lanes = int(std::min<int64_t>(LANES, job_.blocks - first));
        for (int lane = 0; lane < LANES; lane++) {
            const float* values = job_.values + (first + std::min(lane, lanes - 1)) * job_.block;
            for (int i = 0; i < job_.block; i++) values_[i][lane] = values[i];
        }
        for (int sub = 0; sub < subs_; sub++) fits_[sub] = fit(sub);
        Line shared = choose_shared();
        for (int sub = 0; sub < subs_; sub++) own_[sub] = whole_numbers(fits_[sub].line, shared);
        for (int round = 0; round < 2; round++) shared = improve(shared);
        write(first, lanes, shared);
    }

  private:
    static Line product(const Line& shared, const Line& own) {
        return {shared.scale * own.scale, shared.minimum * own.minimum};
    }

    // The nearest level's number, and the level.
    template <bool TABLE>
    INLINE Ints nearest(Floats wanted, Floats& level) const {
        const Ints whole = round_to_int(clamp(wanted, float(job_.lowest), float(job_.highest)));
        if constexpr (!TABLE) return level = to_floats(whole), whole - job_.lowest;
        Ints number{};
        UNROLL for (int step = 8; step; step /= 2) number +=
            (whole + 128 > (lookup(bounds_, number + step) & 255)) & step;
        return level = to_floats((lookup(table_, number) & 255) - 128), number;
    }

    template <bool TABLE>
    INLINE Moments sum_levels(int sub, const Line& line) const {
        Moments sums = totals_[sub];
        const Floats inverse = ratio(splat(1.0f), line.scale);
        for (int i = sub * job_.sub_block; i < (sub + 1) * job_.sub_block; i++) {
            Floats level;
            nearest<TABLE>((values_[i] + line.minimum) * inverse, level);
            const Floats weighted = weights_[i] * level;
            sums.l += weighted, sums.ll += weighted * level, sums.lx += weighted * values_[i];
        }
        return sums;
    }

    // With each value on the line's nearest level.
    __attribute__((noinline)) Moments measure(int sub, const Line& line) const {
        return job_.table ? sum_levels<true>(sub, line) : sum_levels<false>(sub, line);
    }

    // The line of least error. Where the levels leave it open, `old` stays.
    Line solve(const Moments& m, const Line& old) const {
        Floats minimum{};
        if (job_.has_minimum) {
            const Floats determinant = m.w * m.ll - m.l * m.l;
            minimum = determinant > 1e-4f * m.w * m.ll ? (m.l * m.lx - m.ll * m.x) / determinant : old.minimum;
            if (subs_ > 1) minimum = minimum > 0 ? minimum : Floats{};  // sub-minimums have no sign
        }
        return {m.ll > 0 ? (m.lx + minimum * m.l) / m.ll : old.scale, minimum};
    }

    // Weighs a sub-block's values, and finds its best line as if that could be stored exactly.
    Best fit(int sub) {
        const int begin = sub * job_.sub_block, end = begin + job_.sub_block;
        Floats least = subs_ > 1 ? Floats{} : values_[begin], greatest = values_[begin], squares = splat(1e-30f);
        for (int i = begin; i < end; i++) {
            const Floats value = values_[i];
            least = value < least ? value : least, greatest = value > greatest ? value : greatest;
            squares += value * value;
        }
        const Floats emphasis = job_.emphasis * float(job_.sub_block) / squares;
        totals_[sub] = Moments{};
        for (int i = begin; i < end; i++) {
            weights_[i] = 1 + emphasis * values_[i] * values_[i];
            totals_[sub].w += weights_[i], totals_[sub].x += weights_[i] * values_[i];
        }
        Best best;
        for (int attempt = 0; attempt < job_.tries + 2; attempt++) {
            Line line = best.line;  // the last attempts go on from the best
            if (attempt < job_.tries) {
                const float low = job_.reaches[2 * attempt], high = job_.reaches[2 * attempt + 1];
                const Floats step = (greatest - least) / (high - low);
                line = job_.has_minimum ? Line{step, step * low - least}
                                        : Line{(greatest > -least ? greatest : least) / high, Floats{}};
            }
            const Moments moments = measure(sub, line);
            line = solve(moments, line);
            best.offer(line, moments, moments.error(line));
        }
        return best;
    }

    Floats whole_number(Floats wanted) const {
        return to_floats(round_to_int(clamp(wanted, float(job_.lowest_sub), float(job_.highest_sub))));
    }

    Line whole_numbers(const Line& wanted, const Line& shared) const {
        return {whole_number(ratio(wanted.scale, shared.scale)), whole_number(ratio(wanted.minimum, shared.minimum))};
    }

    // The block's scale and minimum whose multiples come closest to the sub-blocks' lines.
    Line choose_shared() const {
        Line peak{};
        for (int sub = 0; sub < subs_; sub++) {
            const Line& line = fits_[sub].line;
            peak.scale = abs(line.scale) > abs(peak.scale) ? line.scale : peak.scale;
            peak.minimum = abs(line.minimum) > abs(peak.minimum) ? line.minimum : peak.minimum;
        }
        const float furthest = float(job_.lowest_sub < 0 ? job_.lowest_sub : job_.highest_sub);
        const int scales = subs_ > 1 ? 12 : 1, minimums = job_.has_minimum ? (scales + 1) / 2 : 1;
        Best best;
        for (int attempt = 0; attempt < scales * minimums; attempt++) {
            const Line shared{as_half(peak.scale / (furthest * (1 - 0.01f * float(attempt / minimums)))),
                              as_half(peak.minimum / (furthest * (1 - 0.02f * float(attempt % minimums))))};
            Moments all{};
            for (int sub = 0; sub < subs_; sub++) all.add(fits_[sub].moments, whole_numbers(fits_[sub].line, shared));
            best.offer(shared, all, all.error(shared));
        }
        return best.line;
    }

    // Moves each sub-block's whole numbers by one where that helps, then fits the block's line to them.
    Line improve(const Line& shared) {
        const int reach = subs_ > 1, minimum_reach = reach && job_.has_minimum;
        Moments all{};
        for (int sub = 0; sub < subs_; sub++) {
            Best best;
            for (int a = -reach; a <= reach; a++) {
                for (int b = -minimum_reach; b <= minimum_reach; b++) {
                    const Line own{whole_number(own_[sub].scale + float(a)),
                                   whole_number(own_[sub].minimum + float(b))};
                    const Moments moments = measure(sub, product(shared, own));
                    best.offer(own, moments, moments.error(product(shared, own)));
                }
            }
            own_[sub] = best.line;
            all.add(best.moments, best.line);
        }
        const Line solved = solve(all, shared), stored{as_half(solved.scale), as_half(solved.minimum)};
        const Ints better = all.error(stored) < all.error(shared);
        return {better ? stored.scale : shared.scale, better ? stored.minimum : shared.minimum};
    }

    void write(int64_t first, int lanes, const Line& shared) const {
        for (int sub = 0; sub < subs_; sub++) {
            const Line line = product(shared, own_[sub]);
            const Floats inverse = ratio(splat(1.0f), line.scale);
            for (int i = sub * job_.sub_block; i < (sub + 1) * job_.sub_block; i++) {
                Floats level;
                const Floats wanted = (values_[i] + line.minimum) * inverse;
                const Ints numbers = job_.table ? nearest<true>(wanted, level) : nearest<false>(wanted, level);
                uint8_t* to = job_.levels + first * job_.block + i;
                UNROLL_BY(1) for (int lane = 0; lane < lanes; lane++) to[lane * job_.block] = uint8_t(numbers[lane]);
            }
        }
        UNROLL_BY(1) for (int lane = 0; lane < lanes; lane++) {
            const int64_t block = first + lane;
            job_.factors[2 * block] = shared.scale[lane], job_.factors[2 * block + 1] = shared.minimum[lane];
            UNROLL_BY(1) for (int sub = 0; sub < subs_; sub++) {
                job_.sub_factors[2 * block * subs_ + sub] = int8_t(own_[sub].scale[lane]);
                job_.sub_factors[(2 * block + 1) * subs_ + sub] = int8_t(own_[sub].minimum[lane]);
            }
        }
    }

    const QuantiseJob job_;
    const int subs_;
    uint8_t table_[16] = {}, bounds_[16] = {};  // both plus 128. Above its bound, a level is nearer than the one before
    Floats values_[LARGEST_BLOCK], weights_[LARGEST_BLOCK];
    Moments totals_[MOST_SUB_BLOCKS];  // the sums that do not depend on the levels
    Best fits_[MOST_SUB_BLOCKS];
    Line own_[MOST_SUB_BLOCKS];  // sub-scales and sub-minimums
};

}  // namespace

Status visum_quantise(Engine* engine, const QuantiseJob* job) {
    return guarded([&] {
        if (job->block < 1 || job->block > LARGEST_BLOCK || job->sub_block < 1 || job->block % job->sub_block ||
            job->block / job->sub_block > MOST_SUB_BLOCKS) {
            return UNSUPPORTED;
        }
        const int64_t per_task = round_up(16384 / job->block, LANES);
        const int tasks = int(divide_up(job->blocks, per_task));
        std::lock_guard lock(engine->in_use);
        engine->share_all(tasks, sizeof(Search), [&](int task, uint8_t* scratch) {
            Search* search = new (scratch) Search(*job);
            const int64_t end = std::min<int64_t>((task + 1) * per_task, job->blocks);
            for (int64_t first = task * per_task; first < end; first += LANES) search->run(first);
        });
        return DONE;
    });
}

}  // namespace visum
