// Shares a loop among the OpenMP threads that torch keeps running.
#pragma once

#include <cstdint>

namespace fastinf::cpu {

// How many threads a loop of `work` multiply-adds or elements gets: one, or as many as torch uses
// and there are cores for.
int threads_for(int64_t work);

using Task = void (*)(const void* body, int64_t index);

void run_tasks(int64_t tasks, int threads, Task run, const void* body);

void run_together(int64_t work, void (*run)(const void* body), const void* body);

// Runs steps in order on this thread, and keeps the others standing by for their parallel loops.
void run_steps(int64_t steps, Task run, const void* body);

// Calls `body()` on this thread, with the others standing by for its loops of `work` in all.
template <typename Body>
void parallel_region(int64_t work, const Body& body) {
  run_together(work, [](const void* erased) { (*static_cast<const Body*>(erased))(); }, &body);
}

// Calls `body(task)`, which must not throw, for each task from 0 to `tasks`. A thread mostly gets
// consecutive tasks, so one may prefetch for the next.
template <typename Body>
void parallel_for(int64_t tasks, int64_t work, const Body& body) {
  const auto run = [](const void* erased, int64_t task) {
    (*static_cast<const Body*>(erased))(task);
  };
  run_tasks(tasks, tasks > 1 ? threads_for(work) : 1, run, &body);
}

// Calls `body(row)` for rows of `width` elements, several narrow rows to a task.
template <typename Body>
void parallel_rows(int64_t rows, int64_t width, const Body& body) {
  const int64_t step = 1 + 4096 / (width + 1);
  parallel_for((rows + step - 1) / step, rows * width, [&](int64_t task) {
    for (int64_t row = task * step; row < (task + 1) * step && row < rows; ++row) body(row);
  });
}

}  // namespace fastinf::cpu
