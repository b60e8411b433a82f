// The float32 microkernel for NEON. FMLA can multiply a vector by one lane of another register. So
// a single load brings a row's inputs for four values of k, and nothing needs broadcasting.
#pragma once

#include "../prefetch.h"
#include "packing.h"

namespace lab {

template <class T>
struct MicroKernel : WideningLayout<T> {
  static constexpr int kFlops = 2 * kLanes;
  static Vec instruction(Vec a, Vec b, Vec accumulator) { return multiply_add(a, b, accumulator); }

  static constexpr int kRun = 4;  // The values of k in each iteration: one for each lane.

  template <int Rows, int Panels>
  static LAB_INLINE void multiply(const float* band, const T* panels, int64_t depth,
                                  Prefetcher& ahead, Vec (&accumulators)[Rows][Panels][2]) {
    for (int64_t k = 0; k < depth; k += kRun) {
      ahead.advance<Panels * kPanel * kRun * sizeof(T)>();
      Vec inputs[Rows];
      LAB_UNROLL for (int p = 0; p < Panels; ++p) {
        Vec weights[kRun][2];
        LAB_UNROLL for (int i = 0; i < kRun; ++i) {
          MicroKernel::load_weights(panels + (p * depth + i) * kPanel, weights[i][0],
                                    weights[i][1]);
        }
        LAB_UNROLL for (int r = 0; r < Rows; ++r) {
          if (p == 0) inputs[r] = load(band + r * kRun);
          // If GCC sees that several panels use the same lanes, it broadcasts each to a register of
          // its own. FMLA does not need that, and widening already keeps the vector pipes busy.
          // This empty `asm` claims to change the inputs, so to GCC each panel has different ones.
          if (Panels > 1 && !std::is_same_v<T, float>) asm volatile("" : "+w"(inputs[r]));
          LAB_UNROLL for (int v = 0; v < 2; ++v) {
            Vec& accumulator = accumulators[r][p][v];
            // The lane is part of the instruction, so it cannot be a loop's variable.
            accumulator = vfmaq_laneq_f32(accumulator, weights[0][v], inputs[r], 0);
            accumulator = vfmaq_laneq_f32(accumulator, weights[1][v], inputs[r], 1);
            accumulator = vfmaq_laneq_f32(accumulator, weights[2][v], inputs[r], 2);
            accumulator = vfmaq_laneq_f32(accumulator, weights[3][v], inputs[r], 3);
          }
          // This only guides the compiler: see vec/neon.h.
          settle(accumulators[r][p][0], accumulators[r][p][1]);
        }
      }
      band += Rows * kRun;
      panels += kPanel * kRun;
    }
  }
};

}  // namespace lab
