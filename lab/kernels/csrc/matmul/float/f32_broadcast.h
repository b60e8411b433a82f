// The float32 microkernel for scalar, x86 and POWER: copy one input to every lane, which is a
// *broadcast*, then multiply-add. The load itself does the copying, so the arithmetic units do
// little but multiply. Each k adds a column of inputs times a row of weights to the tile: an *outer
// product*.
#pragma once

#include "../prefetch.h"
#include "packing.h"

namespace lab {

template <class T>
struct MicroKernel : WideningLayout<T> {
  static constexpr int kFlops = 2 * kLanes;
  static Vec instruction(Vec a, Vec b, Vec accumulator) { return multiply_add(a, b, accumulator); }

  template <int Rows, int Panels>
  static LAB_INLINE void multiply(const float* band, const T* panels, int64_t depth,
                                  Prefetcher& ahead, Vec (&accumulators)[Rows][Panels][2]) {
    // A band has kLanes inputs of each row together, so K is two loops.
    for (int64_t k = 0; k < depth; k += kLanes, band += Rows * kLanes) {
      ahead.advance<Panels * kLanes * kPanel * sizeof(T)>();
      // Unrolled in full, GCC would mix the iterations up and run out of registers.
      _Pragma("GCC unroll 2") for (int i = 0; i < kLanes; ++i, panels += kPanel) {
        Vec weights[Panels][2];
        LAB_UNROLL for (int p = 0; p < Panels; ++p) {
          MicroKernel::load_weights(panels + p * kPanel * depth, weights[p][0], weights[p][1]);
        }
        LAB_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec input = broadcast(band[r * kLanes + i]);
          LAB_UNROLL for (int p = 0; p < Panels; ++p) {
            accumulators[r][p][0] = multiply_add(input, weights[p][0], accumulators[r][p][0]);
            accumulators[r][p][1] = multiply_add(input, weights[p][1], accumulators[r][p][1]);
          }
        }
      }
    }
  }
};

}  // namespace lab
