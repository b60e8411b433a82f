// The layout and the microkernel for weights that another program rounded, such as those of a GGUF
// file. Read packing.h and w8a8_w4a8.h first: this runs their integer loops on half as many codes.
//
// In llama.cpp, a *block* is 32 weights with a float16 scale. Its codes are kept as they are:
//
//   Q8_0   weight = scale * code              the code is -128 to 127
//   Q4_0   weight = scale * code              the code is -8 to 7
//   Q4_1   weight = scale * code + minimum    the code is 0 to 15. Q4_K is held like this too
//
//   a record   | codes of k = 0 to 31 | scales | minimums | codes of k = 32 to 63 | scales | ...
//
// A minimum is the same for all 32 weights, so it needs just one multiply, by the inputs' sum:
//
//   the sum of input * weight  =  scale * (the sum of input * code) + minimum * (the sum of inputs)
//
// Inputs are rounded in blocks of 32 as well. They cannot be rotated, since the weights were not.
#pragma once

#include "w8a8_w4a8.h"

namespace lab {

constexpr int kBlockDepth = 32, kBlocksInGroup = kGroup / kBlockDepth;

// As BandGroup, with all but the codes given for each block.
struct alignas(kCacheLine) BandBlocks {
  int8_t codes[kGroup / Dot::kRowRun][kTileRows][Dot::kRowRun];
  float scales[kBlocksInGroup][kTileRows];
  int32_t corrections[kBlocksInGroup][kTileRows];
  float sums[kBlocksInGroup][kTileRows];  // Of the inputs, as they were rounded.

  const int8_t* codes_of(unsigned block) const {
    const unsigned first = block * kBlockDepth;
    return &codes[first / Dot::kRowRun][0][first % Dot::kRowRun];
  }
};

template <class Code, bool HasMinimums>
struct BlockLayout {
  using Codes = QuantizedLayout<Code>;  // A block's codes lie as the first half of a group's do.
  static constexpr int kCodeBytes = Codes::kCodeBytes / kBlocksInGroup;
  static constexpr int kBlockBytes = kCodeBytes + (HasMinimums ? 2 : 1) * kPanel * sizeof(Half);
  static constexpr int kRecordBytes = kBlocksInGroup * kBlockBytes;
  // The loops take int4 codes from -8 to 7. So Q4_1's are stored less 8, and the microkernel adds
  // 8 times the scale to the minimum.
  static constexpr int kShift = HasMinimums ? 8 : 0;

  using Weight = uint8_t;
  using Input = BandBlocks;
  using Widened = Blocks<typename Codes::Widened, HasMinimums>;
  static constexpr int kDepthMultiple = kGroup;
  static constexpr int64_t panel_size(int64_t depth) { return depth / kGroup * kRecordBytes; }
  static constexpr int64_t band_size(int64_t /*rows*/, int64_t depth) { return depth / kGroup; }

  static const Half* scales_of(const uint8_t* block) {
    return reinterpret_cast<const Half*>(block + kCodeBytes);
  }
  static const Half* minimums_of(const uint8_t* block) { return scales_of(block) + kPanel; }

  // Quantizes the `length` floats at `row` into row r of a band, with zeros up to `depth`.
  static void pack_row(BandBlocks* band, int64_t /*rows*/, int64_t r, const float* row,
                       int64_t length, int64_t depth) {
    for (int64_t k = 0; k < depth; ++band) {
      LAB_UNROLL for (int b = 0; b < kBlocksInGroup; ++b, k += kBlockDepth) {
        const GroupOf<kBlockDepth> block(row + k, length - k);
        int8_t codes[kGroup] = {};  // `correction` reads a whole group, and zeros add nothing.
        const float scale = Codes::input_scale(block);
        const float sum_of_codes = block.encode(codes, scale, -127, 127);
        const bool is_nan = std::isnan(sum_of_codes);  // If so, the scale carries it.
        // int4's factor of 16 is undone here, since a small float16 scale would lose bits to it.
        band->scales[b][r] = is_nan ? sum_of_codes : scale / Codes::kFactor;
        band->corrections[b][r] = is_nan ? 0 : Codes::correction(codes, sum_of_codes);
        band->sums[b][r] = scale * sum_of_codes;
        constexpr int kRun = smaller(Dot::kRowRun, kBlockDepth);
        LAB_UNROLL for (int i = 0; i < kBlockDepth; i += kRun) {
          const int place = b * kBlockDepth + i;
          std::memcpy(&band->codes[place / Dot::kRowRun][r][place % Dot::kRowRun], codes + i, kRun);
        }
      }
    }
  }

  // Writes one column of a block that began as zeros. It may have fewer than 32 codes.
  static void write_block(uint8_t* block, int column, const int8_t* given, int count, Half scale,
                          Half minimum) {
    int8_t codes[kBlockDepth] = {};
    for (int k = 0; k < count; ++k) codes[k] = given[k] - kShift;
    Codes::write_codes(block, column, codes, kBlockDepth);
    Half* scales = reinterpret_cast<Half*>(block + kCodeBytes);
    scales[column] = scale;
    if (HasMinimums) scales[kPanel + column] = minimum;
  }

  // The floats that one record of one column stands for.
  static Group read_group(const uint8_t* block, int column) {
    float values[kGroup];
    for (int b = 0; b < kBlocksInGroup; ++b, block += kBlockBytes) {
      const float scale = widen(scales_of(block)[column]);
      const float minimum = HasMinimums ? widen(minimums_of(block)[column]) : 0;
      for (int k = 0; k < kBlockDepth; ++k) {
        const int code = Codes::read_code(block, column, k) / Codes::kFactor + kShift;
        values[b * kBlockDepth + k] = scale * code + minimum;
      }
    }
    return Group(values, kGroup);
  }

  // Writes a strip's first `columns` with a byte for each code.
  static void widen_strip(uint8_t* target, const uint8_t* strip, int64_t columns, int64_t depth) {
    constexpr int kRest = kBlockBytes - kCodeBytes;
    for (int64_t block = 0; block < columns / kPanel * depth / kBlockDepth; ++block) {
      Codes::widen_codes(target, strip, kBlockDepth);
      std::memcpy(target, strip, kRest);
      target += kRest;
      strip += kRest;
    }
  }
};

template <class Code, bool HasMinimums>
struct MicroKernel<Blocks<Code, HasMinimums>> : BlockLayout<Code, HasMinimums> {
  using Layout = BlockLayout<Code, HasMinimums>;

  template <int Rows, int Panels>
  static LAB_INLINE void multiply(const BandBlocks* band, const uint8_t* block, int64_t depth,
                                  Prefetcher& ahead, Vec (&accumulators)[Rows][Panels][2]) {
    const int64_t panel_size = Layout::panel_size(depth);
    for (int64_t k = 0; k < depth; k += kGroup, ++band) {
      ahead.advance<Panels * Layout::kRecordBytes>();
      LAB_UNROLL for (unsigned b = 0; b < kBlocksInGroup; ++b) {
        const int8_t* inputs = band->codes_of(b);
        Ints totals[Rows][Panels * 2];
        compute_totals<Code, kBlockDepth>(inputs, band->corrections[b], block, panel_size, totals);

        LAB_UNROLL for (int p = 0; p < Panels; ++p) {
          LAB_UNROLL for (int v = 0; v < 2; ++v) {
            const Vec column_scales = load(Layout::scales_of(block + p * panel_size) + v * kLanes);
            Vec offsets{};  // What a stored code of 0 stands for.
            if constexpr (HasMinimums) {
              const Vec minimums = load(Layout::minimums_of(block + p * panel_size) + v * kLanes);
              offsets = multiply_add(column_scales, broadcast(float{Layout::kShift}), minimums);
            }
            LAB_UNROLL for (int r = 0; r < Rows; ++r) {
              const Vec scales = column_scales * broadcast(band->scales[b][r]);
              Vec& sum = accumulators[r][p][v];
              sum = multiply_add(to_floats(totals[r][p * 2 + v]), scales, sum);
              if constexpr (HasMinimums)
                sum = multiply_add(offsets, broadcast(band->sums[b][r]), sum);
            }
          }
        }
        block += Layout::kBlockBytes;
      }
    }
  }
};

}  // namespace lab
