// out = x * weight^T + bias. A model spends nearly all its time here.
//
// With many rows in x, as in prefill, this is a *GEMM*: a general matrix multiply. Each weight
// serves every row, so arithmetic sets the speed, and it is *compute-bound*. With one row, as in
// decode, it is a *GEMV*: a matrix times a vector. Each weight is read for a single multiply, so it
// is *memory-bound*. vLLM's linear layers leave both to a library, such as oneDNN.
//
// This is lesson 11's packed kernel, cut into pieces that fit the registers, the caches and the
// threads. By custom, out has M rows and N columns. A *column* is one output. Its sum runs along K,
// the length of x's rows, which the code calls the `depth`, as lesson 11 does.
//
//                                         <------------ strip ------------>
//                                         +-------+-------+-------+-------+- - -   ^
//                                  weight | panel | panel | panel | panel |        K
//                                         |       |       |       |       |        v
//              <------ K ------>          +-------+-------+-------+-------+- - -
//
//         ^  x +---------------+      out +-------+-------+-------+-------+- - -
//         |    |     band      |          | tile  | tile  | tile  | tile  |
//       slab   +---------------+          +-------+-------+-------+-------+- - -
//         |    |     band      |          | tile  | tile  | tile  | tile  |
//         v    +---------------+          +-------+-------+-------+-------+- - -
//              :               :          :                               :
//
//   panel  the weights of kPanel columns, *packed*: copied into the order in which they are read
//   strip  the panels of kStrip columns, or of fewer if the cache or the threads call for that
//   band   up to kTileRows rows of x, packed too
//   slab   as many bands as should stay in the L2 cache
//   tile   the sums of one band by a panel or a few: as many as fit in the registers
//
// A sum that is still being added to is an *accumulator*, and the loop that computes a tile is the
// *microkernel*. In the letters of BLIS and other GEMM libraries, a tile is MR by NR, a slab has
// MC rows, and a strip has NC columns. They call both a band and a panel a *micro-panel*.
//
// The loops, from the outside in. The file has them from the inside out.
//
//   copy x into bands                   pack_bands                 matmul/input_packing.h
//   for each slab, for each strip       MatmulTask<T>::gemm        one task, for one thread
//     for each band of the slab         multiply_slab
//       for each tile across the strip  multiply_band
//         for each k                    MicroKernel<T>::multiply   matmul/microkernel.h
//         add the bias, and store       apply_epilogue             matmul/epilogue.h
//
// No task splits K, so a sum adds its products in the same order however the rest is cut. That is
// why a row's bits depend neither on its batch nor on the number of threads: *batch invariance*.
//
// On a first reading, skip what changes only the speed: whatever mentions a Prefetcher, and
// prefetch.h, task_grid.h and gemv_zen3.h in matmul/.
#include "../matmul/arguments.h"
#include "../matmul/epilogue.h"
#include "../matmul/gemv_zen3.h"
#include "../matmul/input_packing.h"
#include "../matmul/microkernel.h"
#include "../matmul/prefetch.h"
#include "../matmul/task_grid.h"
#include "../matmul/tasks.h"
#include "../runtime/thread_pool.h"

namespace lab {
namespace {

// Computes Rows by `width` of out, from (row, column) on, in tiles of Panels panels. A tile's sizes
// are template arguments because the compiler must know them to give each accumulator a register.
// `noinline` keeps the callers' variables out of those registers.
template <class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_band(const Matmul& op, const InputOf<T>* band,
                                             const WeightOf<T>* panels, int64_t row, int64_t column,
                                             int64_t width, Prefetcher ahead) {
  if (Rows > kMemoryBoundRows) ahead.rule_out_non_temporal();
  prefetch_out<Rows>(op, row, column, width);

  const int64_t depth = padded_depth(op.weight);
  for (int64_t c = column; c < column + width; c += Panels * kPanel) {
    Vec accumulators[Rows][Panels][2] = {};
    MicroKernel<T>::multiply(band, panels, depth, ahead, accumulators);
    panels += Panels * MicroKernel<T>::panel_size(depth);

    // A register has no address. Passing on the accumulators would force them into memory, so copy.
    Vec copy[Panels][Rows][2];
    LAB_UNROLL for (int r = 0; r < Rows; ++r) {
      LAB_UNROLL for (int p = 0; p < Panels; ++p) {
        copy[p][r][0] = accumulators[r][p][0];
        copy[p][r][1] = accumulators[r][p][1];
      }
    }
    for (int p = 0; p < Panels; ++p) apply_epilogue(op, copy[p], Rows, row, c + p * kPanel);
  }
}

// Multiplies each band of a slab by `width` columns from `column` on, so that one trip to memory
// serves them all. with_constant (vec.h) picks the multiply_band compiled for a band's height: it
// hands the lambda a `rows` whose number is part of its type, and so known to the compiler.
template <class T>
void multiply_slab(const Matmul& op, const Bands<InputOf<T>>& bands, Slab slab,
                   const WeightOf<T>* strip, int64_t column, int64_t width, Bytes next_strip) {
  // The bands that meet this strip one after another each fetch a part of the next.
  const Slab sharing = bands.fit_in_cache() ? Slab{0, bands.count} : slab;
  const PrefetchSchedule prefetches(next_strip, sharing.end - sharing.begin,
                                    strip_bytes<T>(op.weight, width));
  for (int64_t band = slab.begin; band < slab.end; ++band) {
    const Prefetcher ahead = bands.rows <= kMemoryBoundRows
                                 ? Prefetcher::through(strip)
                                 : prefetches.for_loop(band - sharing.begin);
    with_constant<kTileRows>(bands.rows_in(band), [&](auto rows) {
      multiply_band<T, rows, tile_panels<T>(rows)>(op, bands[band], strip, bands.first_row(band),
                                                   column, width, ahead);
    });
  }
}

}  // namespace

// One slab by one strip.
template <class T>
void MatmulTask<T>::gemm(const Matmul& op, const Bands<InputOf<T>>& bands, Slab slab,
                         int64_t column, int64_t width, char* spare) {
  using Widened = typename MicroKernel<T>::Widened;
  const WeightOf<T>* strip = panel_of<T>(op.weight, column);
  const Bytes next_strip{panel_of<T>(op.weight, column + width), strip_bytes<T>(op.weight, width)};

  if constexpr (!std::is_same_v<T, Widened>) {  // Compiled only for dtypes that need widening.
    if (spare) {
      auto* widened = reinterpret_cast<WeightOf<Widened>*>(spare);
      MicroKernel<T>::widen_strip(widened, strip, width, padded_depth(op.weight));
      multiply_slab<Widened>(op, bands, slab, widened, column, width, next_strip);
      return;
    }
  }
  multiply_slab<T>(op, bands, slab, strip, column, width, next_strip);
}

// One or two rows are one band, so each weight is read once.
template <class T>
void MatmulTask<T>::gemv(const Matmul& op, const Bands<InputOf<T>>& bands, int64_t column,
                         int64_t width) {
  if constexpr (kMayPreferStreams) {
    if (prefers_streams()) return multiply_in_streams<T>(op, bands, column, width);
  }
  // One or two rows make too few accumulators to keep the multiplier busy. So a float tile takes as
  // many panels as half a strip has, up to four: 4 on NEON, 2 on AVX2, 1 on AVX-512. Most of the
  // integer loops, in matmul/int/, can take only one.
  constexpr int kMostPanels = kIsQuantized<T> ? kTilePanels : 4;
  constexpr int kPanels = smaller(kMostPanels, kStrip / 2 / kPanel);

  const WeightOf<T>* panels = panel_of<T>(op.weight, column);
  with_constant<kGemvRows>(bands.rows, [&](auto rows) {
    multiply_band<T, rows, kPanels>(op, bands[0], panels, /*row=*/0, column, width,
                                    Prefetcher::through(panels));
  });
}

namespace {

// Prefill, or decode for a batch. If tasks widen their strips, `spare` has room for one for each
// thread.
template <class T>
void run_gemm(const Matmul& op, const Bands<InputOf<T>>& bands, TaskGrid grid, char* spare,
              ThreadPool& pool) {
  const int64_t slabs = grid.slabs, width = grid.width, strips = ceil_div(op.columns(), width);
  pool.for_each(slabs * strips, [&](int64_t task, int thread) {
    // A thread takes neighbouring tasks. In prefill those share a slab. But a batch's rows all fit
    // in the cache, so there they share a strip, and only one thread reads it from memory.
    const int64_t s = bands.fit_in_cache() ? task % slabs : task / strips;
    const int64_t column = (bands.fit_in_cache() ? task / slabs : task % strips) * width;
    const Slab slab{bands.count * s / slabs, bands.count * (s + 1) / slabs};  // Of even sizes.
    char* mine = grid.widens ? spare + thread * widened_bytes<T>(op.weight, width) : nullptr;
    MatmulTask<T>::gemm(op, bands, slab, column, width, mine);
  });
}

// Decode of one or two rows.
template <class T>
void run_gemv(const Matmul& op, const Bands<InputOf<T>>& bands, ThreadPool& pool) {
  if constexpr (kMayPreferStreams) {
    if (prefers_streams()) return gemv_in_streams<T>(op, bands, pool);
  }
  // A task is half a strip, so that even a small matrix divides evenly among the threads.
  constexpr int kColumns = kStrip / 2;
  pool.for_each(ceil_div(op.columns(), kColumns), [&](int64_t task, int) {
    MatmulTask<T>::gemv(op, bands, task * kColumns, kColumns);
  });
}

}  // namespace

template <class T>
void MatmulTask<T>::run_all(const Matmul& op, ThreadPool& pool, Pack pack) {
  check<T>(op);
  if (op.x.rows == 0) return;

  // An op has one piece of scratch memory. The bands come first, then the widened strips.
  Bands<InputOf<T>> bands(op.x.rows, MicroKernel<T>::band_size(kTileRows, padded_depth(op.weight)));
  const TaskGrid grid = choose_grid<T>(op, bands, pool.threads());
  const int64_t spare = grid.widens ? widened_bytes<T>(op.weight, grid.width) : 0;
  char* scratch = pool.scratch<char>(bands.bytes() + pool.threads() * spare);
  bands.packed = reinterpret_cast<InputOf<T>*>(scratch);

  pack(op, bands, pool);
  if (op.x.rows <= kGemvRows) {
    run_gemv<T>(op, bands, pool);
  } else {
    run_gemm<T>(op, bands, grid, scratch + bands.bytes(), pool);
  }
}

// Compiles those for each dtype, so that another file can call them.
template struct MatmulTask<float>;
template struct MatmulTask<BFloat16>;
template struct MatmulTask<Half>;
template struct MatmulTask<Int8>;
template struct MatmulTask<Int4>;
template struct MatmulTask<Q8_0>;
template struct MatmulTask<Q4_0>;
template struct MatmulTask<Q4_1>;

// T is the dtype of the weight.
template <class T>
void matmul_impl(const Matmul& op, ThreadPool& pool) {
  MatmulTask<T>::run_all(op, pool, pack_bands<T>);
}

const Kernel<Matmul> kMatmul = {
    "matmul",
    "matmul_impl",
    /*typed_operand=*/"weight",
    {
        {DType::Float, matmul_impl<float>},
        {DType::BFloat16, matmul_impl<BFloat16>},
        {DType::Half, matmul_impl<Half>},
        {DType::Int8, matmul_impl<Int8>},
        {DType::Int4, matmul_impl<Int4>},
        {DType::Q8_0, matmul_impl<Q8_0>},
        {DType::Q4_0, matmul_impl<Q4_0>},
        {DType::Q4_1, matmul_impl<Q4_1>},
    },
};

}  // namespace lab
