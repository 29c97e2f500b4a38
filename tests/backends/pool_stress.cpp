// Works the thread pool hard, for ThreadSanitizer (tools/sanitize). Tasks write plain memory that the caller reads, so
// a missing ordering in the pool is a reported race.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "pool.h"

using namespace visum;

namespace {

struct Job {
    std::vector<int>& runs_of_task;
    std::vector<int>& runs_on_thread;
    bool slow;
};

void count_run(const void* closure, int task, int thread) {
    const Job& job = *static_cast<const Job*>(closure);
    job.runs_of_task.at(size_t(task))++;
    job.runs_on_thread.at(size_t(thread))++;
    if (job.slow) std::this_thread::sleep_for(std::chrono::microseconds(50));  // lets others in, even on one core
}

void require(bool holds, const char* claim) {
    if (holds) return;
    std::fprintf(stderr, "pool_stress: untrue that %s\n", claim);
    std::exit(1);
}

// Runs one job to its end, through any pauses.
void run_job(Pool& pool, std::mt19937& random, std::vector<int>& runs_on_thread) {
    const int count = int(random() % 40);
    std::vector<int> runs(size_t(count), 0);
    const Job job{runs, runs_on_thread, random() % 8 == 0};
    for (int first = 0; first < count;) {
        const Clock::time_point deadlines[] = {Clock::time_point::max(), Clock::time_point::min(),
                                               Clock::now() + std::chrono::microseconds(random() % 100)};
        const int next = pool.run(count_run, &job, first, count, deadlines[random() % 3]);
        require(first < next && next <= count, "every run gets on");
        for (int task = 0; task < count; task++) {
            require(runs[size_t(task)] == (task < next), "the tasks before the returned one, and no others, ran once");
        }
        first = next;
    }
}

}  // namespace

int main() {
    std::mt19937 random(0);
    for (int threads : {1, 2, 3, 8}) {
        std::vector<int> runs_on_thread(size_t(threads), 0);
        for (int life = 0; life < 12; life++) {
            Pool pool(threads);
            for (int job = 0; job < life * life * 3; job++) {
                run_job(pool, random, runs_on_thread);
                // Sometimes the next job, or the end, comes as the workers fall asleep.
                if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 2500));
            }
        }
        for (int runs : runs_on_thread) require(runs > 0, "every thread took part");
    }
    std::puts("pool_stress: passed");
}
