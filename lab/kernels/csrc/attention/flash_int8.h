// Attention over an int8 cache (int8_cache.h). Read flash_f32.h first: the three stages are the
// same, and softmax stays in float32. Stages 1 and 3 are small W8A8 matmuls, in which the cache
// takes the place of the weights. So they run on VNNI, SDOT or SMMLA, and no code is ever widened.
//
//   1. score   The queries are rotated and rounded, as matmul's inputs are. The keys were rotated
//              too, so the scores come out as they would have.
//   3. mix     This sum runs over tokens, and each token has its own scale, which therefore cannot
//              wait until the end. So it is moved to the other side, and that product is rounded:
//
//                  weight * (scale * code)  =  (weight * scale) * code
//
// Each query rounds its own weights, a block at a time, and those of tokens that it does not see
// are 0. So its result has the same bits in any query tile.
#pragma once

#include "flash_f32.h"
#include "int8_cache.h"

namespace lab::int8_cache {

// As flash_f32.h's Lookahead: asks for `Count` bytes that a later loop will read.
template <int Count>
LAB_INLINE void look_ahead(const uint8_t* bytes) {
  LAB_UNROLL for (int i = 0; i < Count; i += kCacheLine) __builtin_prefetch(bytes + i, 0, 2);
}

// Stage 1, for a band of Count queries.
template <int Count>
__attribute__((noinline)) void score(Scores* scores, const BandGroup* queries,
                                     const KvTile<uint8_t>& kv) {
  const int64_t groups = ceil_div(kv.head_size, kGroup);
  for (int64_t block = 0; block < kv.blocks(); ++block) {
    const uint8_t *record = kv.keys(block), *values = kv.values(block);
    for (int token = 0; token < kBlock; token += kPanel) {
      Vec accumulators[Count][1][2] = {};
      for (int64_t group = 0; group < groups; ++group) {
        look_ahead<Layout::kRecordBytes>(values);
        MicroKernel<Int8>::multiply_group(queries[group], record, /*panel_size=*/0, accumulators);
        record += Layout::kRecordBytes;
        values += Layout::kRecordBytes;
      }
      LAB_UNROLL for (int q = 0; q < Count; ++q) {
        float* target = scores[q] + block * kBlock + token;
        store(target, accumulators[q][0][0]);
        store(target + kLanes, accumulators[q][0][1]);
      }
    }
  }
}

// A band of queries' weights, each multiplied by its token's scale for one group of the values, and
// then rounded. Each block of each query has a scale of its own, since one token often has nearly
// all the weight: beside it, those of a whole KV tile would round to 0.
class RoundedWeights {
 public:
  RoundedWeights(const Scores* weights, int64_t count, const KvTile<uint8_t>& kv, int64_t group) {
    Vec sums[kTileRows] = {};
    for (int64_t block = 0; block < kv.blocks(); ++block) {
      const uint8_t* scales = kv.values(block) + group * kGroupBytes + kCodeBytes;
      // Stop at the last token: an unused slot's scale may be NaN, and 0 * NaN is NaN.
      const GroupOf<kBlock> of_tokens(reinterpret_cast<const BFloat16*>(scales),
                                      kv.tokens_in(block));
      for (int64_t q = 0; q < count; ++q)
        sums[q] += round_block(block, q, weights[q] + block * kBlock, of_tokens);
    }
    for (int64_t q = 0; q < count; ++q) sums_[q] = sum_of_lanes(sums[q]);
  }

  // One block's codes, laid out as half of a BandGroup's.
  const int8_t* codes(int64_t block) const { return &codes_[block][0][0][0]; }
  float scale(int64_t block, int q) const { return scales_[block][q]; }
  float sum(int q) const { return sums_[q]; }  // Of all that a query's codes stand for.

 private:
  static constexpr int kVectors = kBlock / kLanes;

  // GroupOf::encode, made shorter by knowing that no number is negative. Returns what to add to the
  // query's sum.
  LAB_INLINE Vec round_block(int64_t block, int64_t q, const float* weights,
                             GroupOf<kBlock> scaled) {
    LAB_UNROLL for (int v = 0; v < kVectors; ++v) scaled.vectors[v] *= load(weights + v * kLanes);
    Vec top = scaled.vectors[0];
    LAB_UNROLL for (int v = 1; v < kVectors; ++v) top = maximum(top, scaled.vectors[v]);
    const float largest = kLimitsPairs ? scaled.largest_magnitude<true>() : largest_lane(top);
    const float scale = largest * (1.0f / 127) + 1e-30f;  // So that zeros are not divided by zero.
    scales_[block][q] = scale;

    const Vec inverse = broadcast(1 / scale), rounder = broadcast(0x1.8p23f);
    Vec total{};
    int8_t codes[kBlock];
    LAB_UNROLL for (int v = 0; v < kVectors; ++v) {
      scaled.vectors[v] = multiply_add(scaled.vectors[v], inverse, rounder);
      total += scaled.vectors[v] - rounder;
    }
    scaled.write_low_bytes(codes);
    constexpr int kRun = smaller(Dot::kRowRun, kBlock);
    LAB_UNROLL for (int i = 0; i < kBlock; i += kRun) {
      std::memcpy(codes_[block][i / kRun][q], codes + i, kRun);
    }
    return total * broadcast(scale);
  }

  alignas(kCacheLine)
      int8_t codes_[kKvTileBlocks][ceil_div(kBlock, Dot::kRowRun)][kTileRows][Dot::kRowRun];
  float scales_[kKvTileBlocks][kTileRows];
  float sums_[kTileRows];
};

// Stage 3, for one panel of one group.
template <int Count>
__attribute__((noinline)) void mix(Partial* results, const RoundedWeights& weights,
                                   const KvTile<uint8_t>& kv, int64_t group, int panel) {
  const int64_t offset = group * kGroupBytes + panel * kPanelBytes;
  Vec accumulators[Count][2] = {};
  for (int64_t block = 0; block < kv.blocks(); ++block) {
    // A line more than this panel, so that the last one reaches the group's end.
    look_ahead<kPanelBytes + kCacheLine>(kv.upcoming_keys(block) + offset);
    Ints totals[Count][2] = {};
    Dot::multiply<Int8, kBlock>(weights.codes(block), kv.values(block) + offset, /*panel_size=*/0,
                                totals);
    LAB_UNROLL for (int q = 0; q < Count; ++q) {
      const Vec scale = broadcast(weights.scale(block, q));
      accumulators[q][0] = multiply_add(to_floats(totals[q][0]), scale, accumulators[q][0]);
      accumulators[q][1] = multiply_add(to_floats(totals[q][1]), scale, accumulators[q][1]);
    }
  }
  LAB_UNROLL for (int q = 0; q < Count; ++q) {
    // This takes out any zero point (matmul/int/packing.h). And if a weight is NaN, so is the sum.
    const Vec correction = broadcast(-Dot::kZeroPoint * weights.sum(q));
    float* target = results[q].mixed + group * kGroup + panel * kPanel;
    store(target, accumulators[q][0] + correction);
    store(target + kLanes, accumulators[q][1] + correction);
  }
}

// The three stages, for up to kTileRows queries.
inline void attend_band(Partial* results, const Query* queries, const Visible* visible,
                        int64_t count, const KvTile<uint8_t>& kv) {
  const int64_t groups = ceil_div(kv.head_size, kGroup);
  BandGroup rounded_queries[kLargestHead / kGroup];
  for (int64_t q = 0; q < count; ++q)
    Layout::pack_row(rounded_queries, count, q, queries[q], kv.head_size, groups * kGroup);
  alignas(kCacheLine) Scores scores[kTileRows];
  with_constant<kTileRows>(count, [&](auto n) { score<n>(scores, rounded_queries, kv); });

  for (int64_t q = 0; q < count; ++q)
    weigh(results[q], scores[q], kv.blocks() * kBlock, visible[q]);

  for (int64_t group = 0; group < groups; ++group) {
    const RoundedWeights weights(scores, count, kv, group);
    for (int panel = 0; panel < kGroup / kPanel; ++panel)
      with_constant<kTileRows>(count, [&](auto n) { mix<n>(results, weights, kv, group, panel); });
    // A mix of rotated values is the rotated mix, and a second rotation undoes the first.
    for (int64_t q = 0; q < count; ++q) {
      float* mixed = results[q].mixed + group * kGroup;
      Group channels(mixed, kGroup);
      channels.rotate();
      std::memcpy(mixed, channels.vectors, sizeof channels.vectors);
    }
  }
}

}  // namespace lab::int8_cache

namespace lab {

// For an int8 cache, C++ prefers this to flash_f32.h's template.
inline void attend_to_kv_tile(Partial* results, const Query* queries, const Visible* visible,
                              int64_t count, const KvTile<uint8_t>& kv) {
  for (int64_t first = 0; first < count; first += kTileRows) {
    int8_cache::attend_band(results + first, queries + first, visible + first,
                            smaller(kTileRows, count - first), kv);
  }
}

}  // namespace lab
