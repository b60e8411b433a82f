// Attention's arithmetic, for one query tile and one KV tile. ops/paged_attention.cpp divides the
// work into such pieces: read its drawing first, then `attend_to_kv_tile` at the end here.
//
//   1. score   Q K^T     scores[query][token]  = the sum over channels of query * key
//   2. weigh   softmax   weights[query][token] = e^(score - the query's largest score)
//   3. mix     P V       mixed[query][channel] = the sum over tokens of weight * value
//
// Softmax would also divide the weights by their sum. That waits until every KV tile has been seen,
// and until then each query carries its largest score and its sum so far: *online softmax*. So the
// scores for a whole sequence are never in memory at once, which is the idea of *FlashAttention*.
//
// All of this is in float32. flash_bf16.h has stages 1 and 3 in bfloat16 instructions, and
// flash_int8.h in integer ones.
#pragma once

#include <limits>

#include "../vec.h"
#include "kv_cache.h"

namespace lab {

// The most queries in a query tile. Each keeps two vectors of accumulators in registers, which
// makes as many as matmul's tile has: what fits, with a few left for the numbers being read.
constexpr int kTileQueries = kTileRows * kTilePanels;
constexpr int kPair = 2 * kLanes;  // The tokens, or channels, in those two vectors.
static_assert(kBlock % kPair == 0, "a block is scored in whole pairs of vectors");

// A KV tile is 256 tokens. That is 1 KB of scores for each query, so that a query tile's scores
// stay in the L1 cache from stage 1 to stage 3. Shorter ones would mean more merging.
constexpr int kKvTileBlocks = 8, kKvTileTokens = kKvTileBlocks * kBlock;

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using Query = float[kLargestHead];    // One number for each channel.
using Scores = float[kKvTileTokens];  // One number for each token of a KV tile.

// One query's attention over some of its tokens. Once that is all of them, the answer is `mixed`
// divided by `exp_sum`.
struct alignas(kCacheLine) Partial {
  float mixed[kLargestHead];  // The sum of weight * value.
  float max_score;            // Subtracting it keeps e^score from overflowing.
  float exp_sum;              // The sum of the weights.

  // Takes in further tokens: the update of online softmax. Each side measured its weights from its
  // own largest score, so both are first shrunk to the higher of the two:
  //
  //   e^(score - max) * e^(max - new) = e^(score - new)
  void merge(const Partial& next, int64_t head_size) {
    const float new_max = max_score > next.max_score ? max_score : next.max_score;
    const Vec shrink = exponential(broadcast(max_score - new_max));
    const Vec shrink_next = exponential(broadcast(next.max_score - new_max));
    for (int64_t i = 0; i < head_size; i += kLanes)
      store(mixed + i, multiply_add(load(mixed + i), shrink, load(next.mixed + i) * shrink_next));
    // Every lane of shrink is the same, so largest_lane only takes one out.
    exp_sum = exp_sum * largest_lane(shrink) + next.exp_sum * largest_lane(shrink_next);
    max_score = new_max;
  }
};

// The tokens that one query sees: from `begin` up to, but not including, `end`.
struct Visible {
  int64_t begin, end;
};

// For prefetching: what a thread will probably read after the KV tile in hand.
struct Upcoming {
  int64_t head_start;  // As KvTile's, below.
  int64_t blocks_on;   // 0 for the same tokens, or kKvTileBlocks for the next KV tile's.
};

// Where one KV tile's keys and values are, for one KV head. Blocks count from the tile's start.
template <class T>
struct KvTile {
  const Tensor &key_cache, &value_cache;
  const int32_t* table;  // The sequence's block table, from this tile on.
  int64_t head_start;    // Where the KV head's part of a block begins.
  int64_t head_size;
  int64_t tokens_left;  // From the tile's start through the last query's token. May pass its end.
  int64_t most_blocks;  // kKvTileBlocks, less any that a sliding window has cut from the start.
  Upcoming upcoming;

  int64_t blocks() const { return smaller(most_blocks, ceil_div(tokens_left, kBlock)); }
  int64_t tokens_in(int64_t block) const { return smaller(kBlock, tokens_left - block * kBlock); }
  const T* keys(int64_t block) const { return key_cache.row<T>(table[block]) + head_start; }
  const T* values(int64_t block) const { return value_cache.row<T>(table[block]) + head_start; }
  const T* upcoming_keys(int64_t block) const {
    const int64_t last = (tokens_left - 1) / kBlock;
    return key_cache.row<T>(table[smaller(block + upcoming.blocks_on, last)]) + upcoming.head_start;
  }
};

// Software prefetching, which changes no result: skip it on a first reading.
//
// Blocks lie anywhere in memory, so the CPU cannot guess which comes next. While a loop reads one
// piece of the cache, a Lookahead asks for an equally large piece that will be wanted later.
template <class T>
class Lookahead {
 public:
  // While a block's keys are scored: the same block's values.
  static Lookahead while_scoring(const KvTile<T>& kv, int64_t block, int64_t token) {
    return Lookahead(kv.values(block) + token * kv.head_size);
  }

  // While a block's values are mixed: the keys that this thread will score next.
  static Lookahead while_mixing(const KvTile<T>& kv, int64_t block, int64_t channel) {
    return Lookahead(kv.upcoming_keys(block) + channel * kBlock);
  }

  // Asks for pairs of vectors, to be read (0) from the L2 cache (2). A request brings 64 bytes.
  template <int Pairs = 1>
  LAB_INLINE void advance() {
    constexpr int kPerRequest = kCacheLine / sizeof(T);
    LAB_UNROLL for (int i = 0; i < Pairs * kPair; i += kPerRequest) {
      __builtin_prefetch(next_ + i, 0, 2);
    }
    next_ += Pairs * kPair;
  }

 private:
  explicit Lookahead(const T* first) : next_(first) {}
  const T* next_;
};

// The inner loop of both stages 1 and 3. As in lesson 11's matmul, the accumulators stay in
// registers, and each vector that is loaded serves every query. `Count` is the number of queries.
template <int Count>
struct Accumulators {
  Vec low[Count], high[Count];  // The two vectors of each query's pair.

  LAB_INLINE Accumulators() { LAB_UNROLL for (int q = 0; q < Count; ++q) low[q] = high[q] = Vec{}; }

  // Goes down `depth` lines of keys or values, as kv_cache.h draws them, `stride` apart. To query
  // q's accumulators it adds factors[q][first + i] times the first `width` numbers of line i.
  template <class Factors, class T>
  LAB_INLINE void add(const Factors* factors, int64_t first, const T* line, int64_t stride,
                      int64_t depth, int64_t width, Lookahead<T> lookahead) {
    for (int64_t i = 0; i < depth; ++i, line += stride) {
      const Vec line_low = load(line, width), line_high = load(line + kLanes, width - kLanes);
      lookahead.advance();
      LAB_UNROLL for (int q = 0; q < Count; ++q) {
        const Vec factor = broadcast(factors[q][first + i]);
        low[q] = multiply_add(factor, line_low, low[q]);
        high[q] = multiply_add(factor, line_high, high[q]);
      }
    }
  }

  LAB_INLINE void write(int q, float* target) const {
    store(target, low[q]);
    store(target + kLanes, high[q]);
  }
};

// Stage 1. It scores whole blocks, even slots that hold no token. Stage 2 discards those.
template <int Count, class T>
void score(Scores* scores, const Query* queries, const KvTile<T>& kv) {
  for (int64_t block = 0; block < kv.blocks(); ++block) {
    for (int token = 0; token < kBlock; token += kPair) {
      Accumulators<Count> accumulators;
      accumulators.add(queries, /*first=*/0, kv.keys(block) + token, /*stride=*/kBlock,
                       /*depth=*/kv.head_size, /*width=*/kPair,
                       Lookahead<T>::while_scoring(kv, block, token));
      LAB_UNROLL for (int q = 0; q < Count; ++q) {
        accumulators.write(q, scores[q] + block * kBlock + token);
      }
    }
  }
}

// Stage 2, for one query: turns `count` scores into weights, in place. Tokens past `visible` are in
// the query's future. Their scores become minus infinity, and so their weights 0: the *causal
// mask*. The same goes for tokens that have left its window.
inline void weigh(Partial& result, float* scores, int64_t count, Visible visible) {
  for (int64_t t = visible.end < 0 ? 0 : visible.end; t < count; ++t) scores[t] = kMinusInfinity;
  for (int64_t t = 0; t < smaller(visible.begin, count); ++t) scores[t] = kMinusInfinity;
  Vec maxima = broadcast(kMinusInfinity), total = broadcast(0.0f);
  for (int64_t t = 0; t < count; t += kLanes) maxima = maximum(maxima, load(scores + t));
  result.max_score = largest_lane(maxima);
  for (int64_t t = 0; t < count; t += kLanes) {
    const Vec weight = exponential(load(scores + t) - broadcast(result.max_score));
    store(scores + t, weight);
    total += weight;
  }
  result.exp_sum = sum_of_lanes(total);
}

// Stage 3, for the pair of vectors that starts at `channel`. Nearly always the head fills the pair.
// Knowing that at compile time, as `IsFull`, takes the test for a short vector out of the loop.
// `noinline` keeps the caller's variables out of the accumulators' registers.
template <int Count, bool IsFull, class T>
__attribute__((noinline)) void mix(Partial* results, const Scores* weights, const KvTile<T>& kv,
                                   int64_t channel) {
  const int64_t width = IsFull ? kPair : kv.head_size - channel;
  Accumulators<Count> accumulators;
  for (int64_t block = 0; block < kv.blocks(); ++block) {
    // Stop at the last token: an unused slot may hold NaN, and 0 * NaN is NaN.
    accumulators.add(weights, /*first=*/block * kBlock, kv.values(block) + channel,
                     /*stride=*/kv.head_size, /*depth=*/kv.tokens_in(block), width,
                     Lookahead<T>::while_mixing(kv, block, channel));
  }
  LAB_UNROLL for (int q = 0; q < Count; ++q) accumulators.write(q, results[q].mixed + channel);
}

// Gives each of `count` queries its Partial for one KV tile. visible[q] counts from the tile's
// start. If query q sees none of the tile, its result means nothing.
template <class T>
void attend_to_kv_tile(Partial* results, const Query* queries, const Visible* visible,
                       int64_t count, const KvTile<T>& kv) {
  alignas(kCacheLine) Scores scores[kTileQueries];
  with_constant<kTileQueries>(count, [&](auto n) { score<n>(scores, queries, kv); });

  for (int q = 0; q < count; ++q) weigh(results[q], scores[q], kv.blocks() * kBlock, visible[q]);
  const Scores* weights = scores;

  int64_t channel = 0;
  for (; channel + kPair <= kv.head_size; channel += kPair) {
    with_constant<kTileQueries>(count,
                                [&](auto n) { mix<n, true>(results, weights, kv, channel); });
  }
  if (channel < kv.head_size) {  // Few models have such a head, so one query at a time will do.
    for (int q = 0; q < count; ++q) mix<1, false>(results + q, weights + q, kv, channel);
  }
}

}  // namespace lab
