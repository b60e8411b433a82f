// Picks `Dot`, the integer loop of the int8 and int4 tile, for this build. Each one has:
//
//   multiply<T>    multiplies one group of a band's codes by one group of a panel's, and adds to
//                  the int32 totals[Rows][2]. Where a tile has two panels, it is totals[Rows][4],
//                  and the second panel's codes are `panel_size` bytes after the first's.
//   kColumnRun     how many steps of one column it wants side by side in memory
//   kRowRun        the same, for one row
//   kZeroPoint     what is added to each weight code, for an instruction that wants them unsigned
//   instruction    its multiply, for ops/limits.cpp to time, and the kOperations that one does
#pragma once

#if defined(LAB_SCALAR)
#include "dots/portable.h"
#elif defined(__AVX512VNNI__)
#include "dots/vnni.h"
#elif defined(__AVX2__)
#include "dots/avx2.h"
#include "dots/avx2_int4.h"
#define LAB_HAS_INT4_DOT
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "dots/i8mm.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "dots/sdot.h"
#else
#include "dots/portable.h"
#endif

namespace lab {

// The loop for weights of dtype T. Most builds have one for both dtypes. An Int4Dot has Dot's runs,
// and its own `multiply`, `kZeroPoint` and `correction` for that zero point.
#if !defined(LAB_HAS_INT4_DOT)
using Int4Dot = Dot;
#endif
template <class T>
using DotOf = std::conditional_t<std::is_same_v<T, Int4>, Int4Dot, Dot>;

}  // namespace lab
