// The order in which floating-point weights and inputs lie in memory for matmul. ops/matmul.cpp has
// the drawing of panel, strip, band and tile, and int/packing.h the order for int8 and int4.
//
// Both are copied into the order in which the microkernel reads them, so that it reads straight
// through. That is *packing*. Here is the order with 2 lanes, for columns a to d and rows p to r.
// The digit is k, the place along K.
//
//   a panel   a0 b0 c0 d0 | a1 b1 c1 d1 | a2 b2 c2 d2 | ...    packed once, when the model loads
//   a band    p0 p1 q0 q1 r0 r1 | p2 p3 q2 q3 r2 r3 | ...      packed by each matmul
#pragma once

#include "../sizes.h"

namespace lab {

// What all floating-point layouts share. Weights are stored as T, and multiplied as Multiplied.
template <class T, class Multiplied>
struct FloatLayout {
  using Weight = T;
  using Input = Multiplied;
  using Widened = Multiplied;
  static constexpr int kDepthMultiple = kFloatDepthMultiple;
  static constexpr int64_t panel_size(int64_t depth) { return kPanel * depth; }
  static constexpr int64_t band_size(int64_t rows, int64_t depth) { return rows * depth; }

  // Makes the `length` floats at `row` into row r of a band of `rows`, with zeros up to `depth`. A
  // band is [depth / kLanes][rows][kLanes], so one pointer reaches all its rows. A low band leaves
  // no gaps for the rows that it lacks, since every core has to fetch each of its cache lines.
  static void pack_row(Input* band, int64_t rows, int64_t r, const float* row, int64_t length,
                       int64_t depth) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      store(band + k * rows + r * kLanes, load(row + k, length - k));
    }
  }
};

// The layout for microkernels that multiply in float, and so widen 16-bit weights as they load
// them. A panel is [depth][kPanel], as in lesson 11.
template <class T>
struct WideningLayout : FloatLayout<T, float> {
  // In bfloat16 the columns of the two vectors alternate: a0 c0 b0 d0. A bfloat16 is the top half
  // of a float, so one load brings both vectors, and a shift and a mask widen them.
  static constexpr bool kInterleaves = std::is_same_v<T, BFloat16>;

  // Where weight k of a column lies in its panel.
  static int64_t offset(int64_t column, int64_t k) {
    const int64_t vector = column / kLanes, lane = column % kLanes;
    if (kInterleaves) return k * kPanel + lane * 2 + vector;
    return k * kPanel + column;
  }

  // A panel's weights for one k, as two vectors of floats.
  static LAB_INLINE void load_weights(const T* weights, Vec& first, Vec& second) {
    if constexpr (kInterleaves) {
      load_interleaved(weights, first, second);
    } else {
      first = load(weights);
      second = load(weights + kLanes);
    }
  }

  // Writes the first `columns` of a strip as MicroKernel<float> would have them.
  static void widen_strip(float* target, const T* strip, int64_t columns, int64_t depth) {
    for (int64_t i = 0; i < depth * columns; i += kPanel) {
      Vec first, second;
      load_weights(strip + i, first, second);
      store(target + i, first);
      store(target + i + kLanes, second);
    }
  }
};

}  // namespace lab
