// Multiplies each token by the matrix of each expert that it chose: a *grouped GEMM*. vLLM's is
// fused_moe_kernel, and llama.cpp's is mul_mat_id. Read ops/matmul.cpp first.
//
//   out[token][choice] = x[token] * weight[chosen[token][choice]]^T
//
// Going token by token would read an expert's weights once for every token that chose it. So the
// tokens are sorted by expert (experts/groups.h), and each group is one ordinary matmul:
//
//   x, by token      bands, by expert       weight          out, by token and choice
//   +---------+      +---------+          +----------+      +----------+----------+
//   | token 0 |--+-->| token 0 |  times   | expert 0 | ---> | expert 2 | expert 0 |
//   | token 1 |  |   | token 2 |          +----------+      | expert 3 | expert 2 |
//   | token 2 |  |   +---------+          :          :      | expert 0 | expert 2 |
//   +---------+  +-->| token 0 |  times   | expert 2 |      +----------+----------+
//
// Packing has to copy the rows anyway, so that is where they are *gathered*. The epilogue
// *scatters* the results back. All the groups' tasks are one parallel loop, with one barrier.
//
// A row's sums never meet another row's, so its bits do not depend on who else chose its expert.
#include <vector>

#include "../experts/groups.h"
#include "../matmul/task_grid.h"
#include "../matmul/tasks.h"
#include "../runtime/thread_pool.h"

namespace lab {
namespace {

struct GroupedMatmul : Arguments {
  const Tensor& out = operand("out");  // float32 [rows, top_k * columns]; half as wide if gated
  // float32 [rows, depth]; or [rows, top_k * depth], with an input for each choice.
  const Tensor& x = operand("x");
  // T [experts * columns, depth], packed. Each expert's columns are padded to whole strips.
  const Tensor& weight = stored_operand("weight");
  const Tensor& chosen = operand("chosen");  // int32 [rows, top_k]: the experts' numbers
  const Epilogue epilogue = Epilogue(integer("epilogue"));

  int64_t top_k() const { return chosen.columns; }
  int64_t depth() const { return weight.columns; }
  int64_t result_width() const { return out.columns / top_k(); }
  // Of one expert. A gated matrix has a whole panel for each vector of results.
  int64_t columns() const {
    return is_gated(epilogue) ? ceil_div(result_width(), kLanes) * kPanel : result_width();
  }
  int64_t padded_columns() const { return round_up(columns(), kStrip); }

  const float* input_of(int64_t pair) const {
    const int64_t choice = x.columns == depth() ? 0 : pair % top_k();
    return x.row<float>(pair / top_k()) + choice * depth();
  }
};

// One expert's part of the work, as the operands of an ordinary matmul.
template <class T>
struct Expert {
  Tensor weight;
  Bands<InputOf<T>> bands;
  const int32_t* pairs;  // One for each row of the bands.
};

// Some bands of one expert.
struct ExpertSlab {
  int64_t expert;  // Counted among those that were chosen.
  Slab bands;
};

// Cuts each expert's bands into even runs of up to `most`.
template <class T>
std::vector<ExpertSlab> slabs_of(const std::vector<Expert<T>>& experts, int64_t most) {
  std::vector<ExpertSlab> slabs;
  for (int64_t e = 0; e < int64_t(experts.size()); ++e) {
    const int64_t bands = experts[e].bands.count, count = ceil_div(bands, most);
    for (int64_t s = 0; s < count; ++s)
      slabs.push_back({e, {bands * s / count, bands * (s + 1) / count}});
  }
  return slabs;
}

template <class T>
void gather_into_bands(const GroupedMatmul& op, const std::vector<Expert<T>>& experts,
                       ThreadPool& pool) {
  const std::vector<ExpertSlab> each_band = slabs_of(experts, /*most=*/1);
  pool.for_each(each_band.size(), [&](int64_t task, int) {
    const Expert<T>& expert = experts[each_band[task].expert];
    const int64_t band = each_band[task].bands.begin, rows = expert.bands.rows_in(band);
    for (int64_t r = 0; r < rows; ++r) {
      const float* row = op.input_of(expert.pairs[expert.bands.first_row(band) + r]);
      MicroKernel<T>::pack_row(expert.bands[band], rows, r, row, op.depth(),
                               padded_depth(op.weight));
    }
  });
}

// The same memory as `out`, with a row for each pair.
Tensor by_pair(const GroupedMatmul& op) {
  const int64_t width = op.result_width();
  return {op.out.data, op.out.rows * op.top_k(), width, width, DType::Float, /*packed=*/false};
}

template <class T>
void check(const GroupedMatmul& op) {
  const int64_t rows = op.x.rows;
  require(op.top_k() > 0 && op.chosen.is(DType::Int, rows, op.top_k()),
          "int32 experts for each row");
  require(op.result_width() > 0 && op.out.is(DType::Float, rows, op.top_k() * op.result_width()) &&
              op.out.stride == op.out.columns,
          "a float32 output for each choice, with no gaps between rows");
  require(is_packed<T>(op.weight) && op.weight.rows % op.padded_columns() == 0,
          "packed weights, with whole strips for each expert");
  require(op.x.is(DType::Float, rows, op.depth()) ||
              op.x.is(DType::Float, rows, op.top_k() * op.depth()),
          "a float32 input for each row, or for each of its choices");
  require(op.epilogue != Epilogue::Accumulate, "an epilogue that stores");
}

// T is the dtype of the weights.
template <class T>
void grouped_matmul_impl(const GroupedMatmul& op, ThreadPool& pool) {
  check<T>(op);
  const ExpertGroups groups(op.chosen, op.weight.rows / op.padded_columns());

  std::vector<Expert<T>> experts;
  int64_t band_bytes = 0;
  for (const ExpertGroups::Group& group : groups.all()) {
    Tensor weight = op.weight;
    weight.data = panel_of<T>(op.weight, group.expert * op.padded_columns());
    weight.rows = op.columns();
    const int64_t stride = MicroKernel<T>::band_size(kTileRows, padded_depth(weight));
    experts.push_back({weight, {group.count, stride}, group.pairs});
    band_bytes += experts.back().bands.bytes();
  }

  // A task is one slab by one strip, as in matmul. So is the scratch memory: bands, then strips.
  const std::vector<ExpertSlab> slabs = slabs_of(experts, kSlabRows / kTileRows);
  const int64_t width = choose_width<T>(op.weight, slabs.size(), op.columns(), pool.threads());
  const int64_t strips = ceil_div(op.columns(), width), spare = widened_bytes<T>(op.weight, width);
  char* scratch = pool.scratch<char>(band_bytes + pool.threads() * spare);
  for (Expert<T>& expert : experts) {
    expert.bands.packed = reinterpret_cast<InputOf<T>*>(scratch);
    scratch += expert.bands.bytes();
  }

  gather_into_bands(op, experts, pool);
  const Tensor out = by_pair(op), no_bias = {};
  pool.for_each(slabs.size() * strips, [&](int64_t task, int thread) {
    const ExpertSlab slab = slabs[task / strips];
    const Expert<T>& expert = experts[slab.expert];
    const Matmul matmul{op, out, op.x, expert.weight, no_bias, op.epilogue, expert.pairs};
    const int64_t column = task % strips * width;
    if (expert.bands.rows <= kGemvRows && width >= kStrip / 2)
      return MatmulTask<T>::gemv(matmul, expert.bands, column, width);
    char* mine = expert.bands.rows >= kRowsWorthWidening ? scratch + thread * spare : nullptr;
    MatmulTask<T>::gemm(matmul, expert.bands, slab.bands, column, width, mine);
  });
}

}  // namespace

const Kernel<GroupedMatmul> kGroupedMatmul = {
    "grouped_matmul",
    "grouped_matmul_impl",
    /*typed_operand=*/"weight",
    {
        {DType::Float, grouped_matmul_impl<float>},
        {DType::BFloat16, grouped_matmul_impl<BFloat16>},
        {DType::Half, grouped_matmul_impl<Half>},
        {DType::Int8, grouped_matmul_impl<Int8>},
        {DType::Int4, grouped_matmul_impl<Int4>},
        {DType::Q8_0, grouped_matmul_impl<Q8_0>},
        {DType::Q4_0, grouped_matmul_impl<Q4_0>},
        {DType::Q4_1, grouped_matmul_impl<Q4_1>},
    },
};

}  // namespace lab
