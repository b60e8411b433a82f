// A GEMV that reads two streams of weights at once, for the avx2 variant on AMD. It is tuning, and
// gives the same bits as the plain GEMV in ops/matmul.cpp: skip it on a first reading.
#pragma once

#include "../runtime/thread_pool.h"
#include "epilogue.h"
#include "input_packing.h"
#include "prefetch.h"

namespace lab {
namespace {

// A *stream* is a long stretch of memory that a core reads from start to end. A Zen 3 core gets 17
// GB/s from one, and 22 from two at once. Other cores have not been measured, so they get one.
constexpr int kStreams = 2;
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(LAB_SCALAR)
constexpr bool kMayPreferStreams = true;
inline bool prefers_streams() { return __builtin_cpu_is("amd"); }
#else
constexpr bool kMayPreferStreams = false;
inline bool prefers_streams() { return false; }
#endif

// The streams share the L1 cache, so each is prefetched only a short way ahead.
inline Prefetcher prefetcher_for_stream(const void* data) {
  constexpr int kLeadBytes = 1024;
  return {uintptr_t(data) + kLeadBytes, kCacheLine, /*is_non_temporal=*/true};
}

// Multiplies the band by a panel of each stream, which are `apart` columns from each other. They
// alternate, a short way along K each, so that memory is delivering all of them at once.
template <class T, int Rows>
__attribute__((noinline)) void multiply_apart(const Matmul& op, const InputOf<T>* band,
                                              int64_t column, int64_t apart) {
  constexpr int kDepthAtOnce = MicroKernel<T>::kDepthMultiple;
  const WeightOf<T>* panels[kStreams];
  LAB_UNROLL for (int s = 0; s < kStreams; ++s) {
    panels[s] = panel_of<T>(op.weight, column + s * apart);
    prefetch_out<Rows>(op, /*row=*/0, column + s * apart, kPanel);
  }
  Vec accumulators[kStreams][Rows][1][2] = {};
  for (int64_t k = 0; k < padded_depth(op.weight); k += kDepthAtOnce) {
    LAB_UNROLL for (int s = 0; s < kStreams; ++s) {
      Prefetcher ahead = prefetcher_for_stream(panels[s]);
      MicroKernel<T>::multiply(band, panels[s], kDepthAtOnce, ahead, accumulators[s]);
      panels[s] += MicroKernel<T>::panel_size(kDepthAtOnce);
    }
    band += MicroKernel<T>::band_size(Rows, kDepthAtOnce);
  }
  LAB_UNROLL for (int s = 0; s < kStreams; ++s) {
    LAB_UNROLL for (int r = 0; r < Rows; ++r) {
      // A copy, so that the accumulators stay in registers.
      const Vec copy[1][2] = {{accumulators[s][r][0][0], accumulators[s][r][0][1]}};
      apply_epilogue(op, copy, /*rows=*/1, r, column + s * apart);
    }
  }
}

// For a task that is not part of a longer stretch: its own columns are cut into the streams.
template <class T>
void multiply_in_streams(const Matmul& op, const Bands<InputOf<T>>& bands, int64_t column,
                         int64_t width) {
  const int64_t apart = width / kStreams;
  for (int64_t c = column; c < column + apart; c += kPanel) {
    with_constant<kGemvRows>(bands.rows,
                             [&](auto rows) { multiply_apart<T, rows>(op, bands[0], c, apart); });
  }
}

// A thread's panels are cut into streams, and a task takes the next panel of each. For example:
//
//   the thread's panels   | task 0 | task 1 | task 2 | task 0 | task 1 | task 2 |
//                         <------- stream 0 --------> <------- stream 1 ------->
template <class T>
void gemv_in_streams(const Matmul& op, const Bands<InputOf<T>>& bands, ThreadPool& pool) {
  const int64_t tasks = ceil_div(op.columns(), kStreams * kPanel);  // Padding fills the last.
  pool.for_each(tasks, [&](int64_t task, int) {
    const ThreadPool::TaskRange range = pool.range_with_task(task, tasks);
    const int64_t panel = range.first * kStreams + (task - range.first);
    with_constant<kGemvRows>(bands.rows, [&](auto rows) {
      multiply_apart<T, rows>(op, bands[0], panel * kPanel, range.count * kPanel);
    });
  });
}

}  // namespace
}  // namespace lab
