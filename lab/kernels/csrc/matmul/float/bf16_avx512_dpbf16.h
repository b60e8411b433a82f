// The bfloat16 microkernel for x86 CPUs with the avx512_bf16 flag: Zen 4, Sapphire Rapids and
// later.
//
// In each lane, VDPBF16PS multiplies a pair of bfloat16 values by another pair and adds both
// products to a float: two values of k in one instruction, with no widening.
#pragma once

#include "../prefetch.h"
#include "packing.h"

namespace lab {

template <>
struct MicroKernel<BFloat16> : FloatLayout<BFloat16, BFloat16> {
  static constexpr int kFlops = 4 * kLanes;

  static Vec instruction(Vec a, Vec b, Vec accumulator) {
#if defined(__clang__) && !defined(_mm512_dpbf16_ps)  // Clang 16 crashes on the intrinsic here.
    asm("vdpbf16ps %2, %1, %0" : "+v"(accumulator) : "v"(a), "v"(b));
    return accumulator;
#else
    return _mm512_dpbf16_ps(accumulator, __m512bh(a), __m512bh(b));
#endif
  }

  // A panel is [depth / 2][kPanel][2]: two weights of a column share a lane.
  static int64_t offset(int64_t column, int64_t k) { return (k / 2 * kPanel + column) * 2 + k % 2; }

  template <int Rows, int Panels>
  static LAB_INLINE void multiply(const BFloat16* band, const BFloat16* panels, int64_t depth,
                                  Prefetcher& ahead, Vec (&accumulators)[Rows][Panels][2]) {
    for (int64_t k = 0; k < depth; k += kLanes, band += Rows * kLanes) {
      ahead.advance<Panels * kLanes * kPanel * sizeof(BFloat16)>();
      _Pragma("GCC unroll 2") for (int i = 0; i < kLanes; i += 2, panels += 2 * kPanel) {
        Vec weights[Panels][2];  // Not widened: a Vec only carries their bits.
        LAB_UNROLL for (int p = 0; p < Panels; ++p) {
          const BFloat16* panel = panels + p * kPanel * depth;
          weights[p][0] = Vec(_mm512_loadu_si512(panel));
          weights[p][1] = Vec(_mm512_loadu_si512(panel + 2 * kLanes));
        }
        LAB_UNROLL for (int r = 0; r < Rows; ++r) {
          int32_t pair;
          std::memcpy(&pair, band + r * kLanes + i, sizeof pair);
          const Vec inputs = Vec(_mm512_set1_epi32(pair));
          LAB_UNROLL for (int p = 0; p < Panels; ++p) {
            accumulators[r][p][0] = instruction(inputs, weights[p][0], accumulators[r][p][0]);
            accumulators[r][p][1] = instruction(inputs, weights[p][1], accumulators[r][p][1]);
          }
        }
      }
    }
  }
};

}  // namespace lab
