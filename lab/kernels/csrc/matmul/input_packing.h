// Copies the rows of x into bands, in the order in which the microkernel reads them. This is
// *packing*. The weights were packed once, at load, but x is new in every call. For int8 and int4
// weights it also rounds x to int8, with scales chosen on the spot: *dynamic quantization*.
#pragma once

#include <algorithm>

#include "../runtime/thread_pool.h"
#include "arguments.h"

namespace lab {

// A task packs only a part of a band, along K, so that a batch's few bands occupy more threads.
// Parts are whole multiples of this, which keeps quantization's groups whole.
constexpr int kPartMultiple = 64;

// So few inputs, as in decode, are packed in less time than it takes to call the other threads,
// which grows with their number. Rounding to int8 takes longer than copying.
template <class T>
int64_t inputs_to_pack_alone(int threads) {
  return 4096 + (kIsQuantized<T> ? 64 : 192) * threads;
}

// Up to this many rows, as in decode, matmul mostly waits for memory, and runs as a GEMV.
constexpr int kGemvRows = 2;

// A slab is read again for every strip, so it should stay in the L2 cache while the weights stream
// past. With K = 576, 96 rows of floats are 216 KiB. This is the most: a slab is whole bands.
constexpr int kSlabRows = 96;

// The rows of x, cut into bands and packed for the microkernel. The bands are as low as their
// number allows: where a tile has room for 6, 13 rows run faster as 5 + 5 + 3 than as 6 + 6 + 1.
template <class Input>
struct Bands {
  int64_t rows;    // In all the bands together.
  int64_t count;   // Of bands.
  int64_t height;  // Rows in each band but the last.
  int64_t stride;  // Inputs from one band to the next.
  Input* packed = nullptr;

  Bands(int64_t rows, int64_t stride)
      : rows(rows),
        count(ceil_div(rows, kTileRows)),
        height(ceil_div(rows, count)),
        stride(stride) {}

  int64_t bytes() const { return round_up(count * stride * sizeof(Input), kCacheLine); }
  bool fit_in_cache() const { return rows <= kSlabRows; }  // All of them at once, as a batch's do.
  int64_t first_row(int64_t band) const { return band * height; }
  int64_t rows_in(int64_t band) const { return smaller(height, rows - first_row(band)); }
  Input* operator[](int64_t band) const { return packed + band * stride; }
};

// Divides packing among the threads. body(band, k, count) packs `count` of a band's places along K,
// from k on.
template <class T, class Body>
void for_each_part(const Matmul& op, const Bands<InputOf<T>>& bands, ThreadPool& pool,
                   const Body& body) {
  const int64_t depth = padded_depth(op.weight);
  const bool cuts_bands = bands.rows * depth > inputs_to_pack_alone<T>(pool.threads());
  const int64_t threads_each = cuts_bands ? std::max<int64_t>(1, pool.threads() / bands.count) : 1;
  const int64_t part_depth = round_up(ceil_div(depth, threads_each), kPartMultiple);
  const int64_t parts = ceil_div(depth, part_depth);
  pool.for_each(bands.count * parts, [&](int64_t task, int) {
    const int64_t k = task % parts * part_depth;
    body(task / parts, k, smaller(part_depth, depth - k));
  });
}

// Copies x into its bands.
template <class T>
void pack_bands(const Matmul& op, const Bands<InputOf<T>>& bands, ThreadPool& pool) {
  for_each_part<T>(op, bands, pool, [&](int64_t band, int64_t k, int64_t count) {
    const int64_t rows = bands.rows_in(band);
    InputOf<T>* part = bands[band] + MicroKernel<T>::band_size(rows, k);
    for (int64_t r = 0; r < rows; ++r) {
      const float* row = op.x.row<float>(bands.first_row(band) + r);
      MicroKernel<T>::pack_row(part, rows, r, row + k, op.depth() - k, count);
    }
  });
}

}  // namespace lab
