// The order in which int8 and int4 weights, and their inputs, lie in memory for matmul. Read
// float/packing.h first, for what *packing* is.
//
// As in lesson 11, a *group* of 64 numbers shares one *scale*, and each number becomes a small
// whole multiple of it: its *code*. A group may first be *rotated* (quantize.h), which mixes its
// numbers so that no single large one sets the scale. Rotating both sides leaves a dot product as
// it was.
//
// A panel is one *record* for each group along K. It is like one of llama.cpp's Q8_0 or Q4_0
// *blocks*, but for several columns:
//
//   a panel    | record of k = 0 to 63 | record of k = 64 to 127 | ...
//   a record   | the codes of kPanel columns | a bfloat16 scale for each column |
//   the codes  a0 a1 a2 a3  b0 b1 b2 b3  ... | a4 a5 a6 a7  b4 b5 b6 b7  ... | ...
//
// An integer instruction takes several codes of a column at once, so those lie side by side in a
// *run*: Dot::kColumnRun of them, which is 4 here. In int4, two codes share a byte (load_codes.h).
// An input row has runs too, of Dot::kRowRun codes.
//
// Some x86 loops need their weights unsigned, so there 128 is added to each. The code that then
// stands for zero is the *zero point*, kZeroPoint. Everywhere else it is 0, but Arm adds 128 to the
// low one of a byte's two int4 codes.
#pragma once

#include <cmath>

#include "../sizes.h"
#include "dot_product.h"
#include "quantize.h"

namespace lab {

// One group, for all the rows of a band. Inputs are always int8. `alignas` makes it start on a
// cache line.
struct alignas(kCacheLine) BandGroup {
  int8_t codes[kGroup / Dot::kRowRun][kTileRows][Dot::kRowRun];
  float scales[kTileRows];
  // Adding kZeroPoint to every weight adds kZeroPoint * (the sum of a row's codes) to the
  // row's totals. This is minus that, so totals that start here come out right.
  int32_t corrections[kTileRows];
};

// T is Int8 or Int4.
template <class T>
struct QuantizedLayout {
  static constexpr bool kIsInt4 = std::is_same_v<T, Int4>;
  static constexpr bool kHasOwnDot = !std::is_same_v<DotOf<T>, Dot>;  // It does not share int8's.
  static constexpr int kZeroPoint = DotOf<T>::kZeroPoint;
  static constexpr bool kSubtractsHighBits = kIsInt4 && kMultipliesWholeBytes;  // See load_codes.h.
  static constexpr int kLowZeroPoint = kSubtractsHighBits ? 8 * 16 : kZeroPoint;
  static constexpr int kCodeBytes = kPanel * kGroup / (kIsInt4 ? 2 : 1);
  static constexpr int kScaleBytes = kPanel * sizeof(BFloat16);
  static constexpr int kRecordBytes = kCodeBytes + kScaleBytes;
  // Rotation (quantize.h) helps int8, whose error comes mostly from its inputs. int4's comes from
  // its weights, and the largest of those, which matter most, are exact only if they stay unmixed.
  static constexpr bool kRotates = !kIsInt4;
  // An int4 code is loaded into the top four bits of a byte, which makes it 16 times as large. The
  // stored scale is 16 times smaller, to undo that.
  static constexpr int kFactor = kIsInt4 ? 16 : 1;

  using Weight = uint8_t;
  using Input = BandGroup;
  using Widened = std::conditional_t<kHasOwnDot, T, Int8>;
  static constexpr int kDepthMultiple = kGroup;
  static constexpr int64_t panel_size(int64_t depth) { return depth / kGroup * kRecordBytes; }
  static constexpr int64_t band_size(int64_t /*rows*/, int64_t depth) { return depth / kGroup; }

  static const BFloat16* scales_of(const uint8_t* record) {
    return reinterpret_cast<const BFloat16*>(record + kCodeBytes);
  }

  // Quantizes the `length` floats at `row` into row r of a band, with zeros up to `depth`.
  static void pack_row(BandGroup* band, int64_t /*rows*/, int64_t r, const float* row,
                       int64_t length, int64_t depth) {
    for (int64_t k = 0; k < depth; k += kGroup, ++band) {
      Group group(row + k, length - k);
      if (kRotates) group.rotate();
      int8_t codes[kGroup];
      const float scale = input_scale(group);
      const float sum_of_codes = group.encode(codes, scale, -127, 127);
      if (std::isnan(sum_of_codes)) {  // An int8 cannot hold NaN, so the scale carries it.
        band->scales[r] = sum_of_codes;
        band->corrections[r] = 0;
      } else {
        band->scales[r] = scale;
        band->corrections[r] = correction(codes, sum_of_codes);
      }
      LAB_UNROLL for (int i = 0; i < kGroup; i += Dot::kRowRun) {
        std::memcpy(band->codes[i / Dot::kRowRun][r], codes + i, Dot::kRowRun);
      }
    }
  }

  template <int Size>
  static LAB_INLINE float input_scale(const GroupOf<Size>& inputs) {
    return inputs.template largest_magnitude<kLimitsPairs && !kHasOwnDot>() / 127;
  }

  // For a group of inputs with these codes: see BandGroup.
  static LAB_INLINE int32_t correction(const int8_t (&codes)[kGroup], float sum_of_codes) {
    if constexpr (kHasOwnDot) {
      return DotOf<T>::correction(codes);
    } else {
      return -kLowZeroPoint * int32_t(sum_of_codes);
    }
  }

  // Writes a group's codes, and returns the scale to store with them. Unless a scale is `given`, it
  // is chosen to fit the group.
  static LAB_INLINE BFloat16 quantize(int8_t* codes, Group group, const BFloat16* given) {
    constexpr int kLowest = kIsInt4 ? -8 : -127, kHighest = kIsInt4 ? 7 : 127;
    if (kRotates) group.rotate();
    const float scale = widen(given ? *given : narrow<BFloat16>(scale_for(group)));  // As stored.
    const float sum_of_codes = group.encode(codes, scale, kLowest, kHighest);
    // As in pack_row, the scale carries a NaN.
    return narrow<BFloat16>(std::isnan(sum_of_codes) ? sum_of_codes : scale / kFactor);
  }

  // Quantizes one group of one column into a record. One of int4 must have begun as zeros.
  static void write_group(uint8_t* record, int column, Group group, const BFloat16* given) {
    int8_t codes[kGroup];
    reinterpret_cast<BFloat16*>(record + kCodeBytes)[column] = quantize(codes, group, given);
    write_codes(record, column, codes, kGroup);
  }

  // The floats that one group of one column stands for. The embedding op reads its table with this.
  static Group read_group(const uint8_t* record, int column) {
    const float scale = widen(scales_of(record)[column]);
    float values[kGroup];
    for (int k = 0; k < kGroup; ++k) values[k] = scale * read_code(record, column, k);
    Group group(values, kGroup);
    if (kRotates) group.rotate();  // A second rotation undoes the first.
    return group;
  }

  // Writes a strip's first `columns` with a byte for each code, for MicroKernel<Int8>::multiply to
  // read.
  static void widen_strip(uint8_t* target, const uint8_t* strip, int64_t columns, int64_t depth) {
    const int64_t records = columns / kPanel * depth / kGroup;
    for (int64_t record = 0; record < records; ++record) {
      widen_codes(target, strip, kGroup);
      std::memcpy(target, strip, kScaleBytes);
      target += kScaleBytes;
      strip += kScaleBytes;
    }
  }

  // Puts `count` codes of one column in their places.
  static LAB_INLINE void write_codes(uint8_t* record, int column, const int8_t* codes, int count) {
    for (int k = 0; k < count; k += Dot::kColumnRun) {
      const Place run = place_of(column, k);
      LAB_UNROLL for (int i = 0; i < Dot::kColumnRun; ++i) {
        const uint8_t bits = uint8_t(codes[k + i] * kFactor + run.zero_point) >> run.shift;
        record[run.byte + i] = kIsInt4 ? record[run.byte + i] | bits : bits;
      }
    }
  }

  // The other way about: code k of each of a panel's columns.
  static LAB_INLINE void write_across(uint8_t* record, int k, const int8_t* codes) {
    static_assert(!kIsInt4);
    record += place_of(/*column=*/0, k).byte;
    LAB_UNROLL for (int column = 0; column < kPanel; ++column) {
      record[place_of(column, /*k=*/0).byte] = uint8_t(codes[column] + kZeroPoint);
    }
  }

  // One code, times kFactor.
  static LAB_INLINE int8_t read_code(const uint8_t* record, int column, int k) {
    constexpr int kCodeBits = kIsInt4 ? 0xf0 : 0xff;
    const Place place = place_of(column, k);
    return int8_t(((record[place.byte] << place.shift) & kCodeBits) - place.zero_point);
  }

  // Copies `count` codes of each of a panel's columns, a byte to each, and moves past them.
  static LAB_INLINE void widen_codes(uint8_t*& target, const uint8_t*& codes, int count) {
    constexpr int kDepthInTwoRegisters = 2 * sizeof(Ints) / kPanel;
    for (int k = 0; k < count; k += kDepthInTwoRegisters) {
      Ints first, second;
      load_codes<T>(codes, first, second);
      std::memcpy(target, &first, sizeof first);
      std::memcpy(target + sizeof first, &second, sizeof second);
      target += 2 * sizeof(Ints);
    }
  }

 private:
  static float scale_for(const Group& weights) {
    const float above = weights.furthest_above_zero(), below = weights.furthest_below_zero();
    if (!kIsInt4) return std::fmax(above, below) / 127;
    // Lesson 11 used -7 to 7, but four bits also hold -8. The scale takes the sign that gives that
    // code to the extreme weight, which makes the scale a little finer.
    if (above > below) return -above / 8;
    return below / 8;
  }

  // Where a code lies in its record.
  struct Place {
    int byte;
    int shift;  // 4 for a code in the low four bits of its byte, otherwise 0.
    int zero_point;
  };

  static Place place_of(unsigned column, unsigned k) {
    constexpr unsigned kRun = Dot::kColumnRun, kRegisterBytes = sizeof(Ints);
    // The panel's two vectors of columns alternate, a register each. So the two codes that share an
    // int4 byte are always in the same lane of the two. A run of 4 is in that order as it is.
    constexpr unsigned kColumnsInRegister = kRegisterBytes / kRun;
    const unsigned vector = column / kLanes, lane = column % kLanes;
    const unsigned position =
        (lane / kColumnsInRegister * 2 + vector) * kColumnsInRegister + lane % kColumnsInRegister;
    const unsigned index = (k / kRun * kPanel + position) * kRun + k % kRun;
    if (!kIsInt4) return {int(index), 0, kZeroPoint};
    // Each two registers of int8 codes fold into one, with the first in the low bits.
    const unsigned which_register = index / kRegisterBytes;
    const int byte = which_register / 2 * kRegisterBytes + index % kRegisterBytes;
    if (which_register % 2 == 0) return {byte, 4, kLowZeroPoint};
    return {byte, 0, kZeroPoint};
  }
};

}  // namespace lab
