// Works the thread pool hard, for ThreadSanitizer (tools/sanitize). Tasks write plain memory that the caller reads, so
// a missing ordering in the pool is a reported race.
#include <cstdio>
#include <cstdlib>
#include <numeric>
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
    Pool::Backlog backlog;
    pool.deal(count, backlog);
    for (int before = count; before;) {
        const Clock::time_point deadlines[] = {Clock::time_point::max(), Clock::time_point::min(),
                                               Clock::now() + std::chrono::microseconds(random() % 100)};
        const int left = pool.run(count_run, &job, backlog, deadlines[random() % 3]);
        require(left < before, "every run gets on");
        std::vector<int> waiting(size_t(count), 0);
        for (const Pool::Range& range : backlog) {
            for (uint32_t task = range.next; task < range.end; task++) waiting.at(task)++;
        }
        require(std::accumulate(waiting.begin(), waiting.end(), 0) == left, "the backlog holds what is left");
        for (size_t task = 0; task < size_t(count); task++) {
            require(runs[task] + waiting[task] == 1, "each task has run once or waits");
        }
        before = left;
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
