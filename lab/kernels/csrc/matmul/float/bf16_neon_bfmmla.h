// The bfloat16 microkernel for Arm CPUs with the bf16 flag: Graviton3 and later, Apple M2 and
// later.
//
// BFMMLA is a small matmul: two rows by two columns, over a *run* of four values of k. It adds to a
// *square* of 2 x 2 float accumulators, which is four times the arithmetic of FMLA. For rows x and
// y and columns a and b, its registers hold:
//
//   inputs    x0 x1 x2 x3 y0 y1 y2 y3
//   weights   a0 a1 a2 a3 b0 b1 b2 b3
//   square    x.a   x.b   y.a   y.b
//
// A lone row would waste half of that, and uses BFDOT. Arm defines BFMMLA as two BFDOTs, one after
// the other, so a row has the same bits either way.
#pragma once

#include "../prefetch.h"
#include "packing.h"

namespace lab {

template <>
struct MicroKernel<BFloat16> : FloatLayout<BFloat16, BFloat16> {
  static constexpr int kFlops = 32;
  static Vec instruction(Vec inputs, Vec weights, Vec square) {
    return vbfmmlaq_f32(square, vreinterpretq_bf16_f32(inputs), vreinterpretq_bf16_f32(weights));
  }

  static constexpr int kRun = 4;  // The values of k in one instruction, and in each iteration.
  static constexpr int kRunBytes = kPanel * kRun * sizeof(BFloat16);  // Read from each panel.

  // region: bfmmla-order
  // A panel is [depth / kRun][kPanel][kRun]. A band is in the same order already.
  static int64_t offset(int64_t column, int64_t k) {
    return (k / kRun * kPanel + column) * kRun + k % kRun;
  }
  // endregion: bfmmla-order

  // A run of a pair of rows or of columns, not widened. The Vec only carries their bits.
  static Vec load_pair(const BFloat16* run, int pair) {
    return Vec(vld1q_u16(&run[pair * 2 * kRun].bits));
  }

  template <int Rows, int Panels>
  static LAB_INLINE void multiply(const BFloat16* band, const BFloat16* panels, int64_t depth,
                                  Prefetcher& ahead, Vec (&accumulators)[Rows][Panels][2]) {
    if constexpr (Rows == 1) return multiply_lone_row(band, panels, depth, ahead, accumulators[0]);
    // If Rows is odd, the last row's partner is whatever lies next, and its sums are thrown away.
    static_assert(kTileRows % 2 == 0, "a band of odd height has spare room after it");
    constexpr int kRowPairs = (Rows + 1) / 2, kColumnPairs = kPanel / 2;
    Vec squares[kRowPairs][Panels][kColumnPairs] = {};
    for (int64_t k = 0; k < depth; k += kRun) {
      LAB_UNROLL for (int p = 0; p < Panels; ++p) {
        ahead.advance<kRunBytes>();
        LAB_UNROLL for (int j = 0; j < kColumnPairs; ++j) {
          const Vec weights = load_pair(panels + p * panel_size(depth), j);
          LAB_UNROLL for (int i = 0; i < kRowPairs; ++i) {
            squares[i][p][j] = instruction(load_pair(band, i), weights, squares[i][p][j]);
          }
        }
        // One panel at a time (see vec/neon.h): all their weights would not fit in the registers.
        if (Panels > 1) settle(squares[0][p][0], squares[0][p][1]);
      }
      band += Rows * kRun;
      panels += kPanel * kRun;
    }
    LAB_UNROLL for (int r = 0; r < Rows; ++r) {
      LAB_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto& across = squares[r / 2][p];
        accumulators[r][p][0] = row_of_squares(r, across[0], across[1]);
        accumulators[r][p][1] = row_of_squares(r, across[2], across[3]);
      }
    }
  }

  // Row r's four sums, from two squares side by side. An even row has their low halves.
  static LAB_INLINE Vec row_of_squares(int r, Vec first, Vec second) {
    if (r % 2 == 0) return vcombine_f32(vget_low_f32(first), vget_low_f32(second));
    return vcombine_f32(vget_high_f32(first), vget_high_f32(second));
  }

  // In each lane, BFDOT multiplies two weights of one column by the matching two inputs of the row.
  template <int Panels>
  static LAB_INLINE void multiply_lone_row(const BFloat16* band, const BFloat16* panels,
                                           int64_t depth, Prefetcher& ahead,
                                           Vec (&accumulators)[Panels][2]) {
    for (int64_t k = 0; k < depth; k += kRun) {
      const bfloat16x4_t inputs = vreinterpret_bf16_u16(vld1_u16(&band->bits));
      ahead.advance<Panels * kRunBytes>();
      LAB_UNROLL for (int p = 0; p < Panels; ++p) {
        const BFloat16* panel = panels + p * panel_size(depth);
        LAB_UNROLL for (int v = 0; v < 2; ++v) {
          const Vec ab = load_pair(panel, 2 * v), cd = load_pair(panel, 2 * v + 1);
          const Vec early = vuzp1q_f32(ab, cd);  // a0 a1 b0 b1 c0 c1 d0 d1
          const Vec late = vuzp2q_f32(ab, cd);   // a2 a3 b2 b3 c2 c3 d2 d3
          Vec& accumulator = accumulators[p][v];
          accumulator = vbfdotq_lane_f32(accumulator, vreinterpretq_bf16_f32(early), inputs, 0);
          accumulator = vbfdotq_lane_f32(accumulator, vreinterpretq_bf16_f32(late), inputs, 1);
        }
      }
      band += kRun;
      panels += kPanel * kRun;
    }
  }
};

}  // namespace lab
