// rms_norm and then matmul as one op, with the same bits. Read those first. lab/models/fusion.py
// puts it in their place.
//
// matmul begins by copying its input into bands. Here each row is normalized on the way, so the
// norm needs no loop and no barrier of its own, and its result is never written out and read back.
// Work that is fused into the start of a GEMM is its *prologue*, as that at the end is its
// epilogue.
#include <cmath>

#include "../matmul/tasks.h"

namespace lab {
namespace {

struct RmsNormMatmul : Matmul {
  const Tensor& norm_weight = stored_operand("norm_weight");  // any float dtype [1, depth]
  const float epsilon = real("epsilon");
};

// What to multiply each of a band's rows by. Each sum waits for its own last step, so the rows go
// side by side.
void find_scales(float* scales, const RmsNormMatmul& op, int64_t first_row, int64_t rows) {
  const int64_t size = op.depth();
  with_constant<kTileRows>(rows, [&](auto count) {
    Vec squares[count] = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      LAB_UNROLL for (int r = 0; r < count; ++r) {
        const Vec value = load(op.x.row<float>(first_row + r) + i, size - i);
        squares[r] = multiply_add(value, value, squares[r]);
      }
    }
    LAB_UNROLL for (int r = 0; r < count; ++r) {
      scales[r] = 1.0f / std::sqrt(sum_of_lanes(squares[r]) / size + op.epsilon);
    }
  });
}

// A row is normalized and packed a piece at a time, so that the piece stays in the L1 cache.
constexpr int kPiece = 16 * kPartMultiple;

// N is the dtype of the norm's weight.
template <class N>
void normalize(float* piece, const float* input, float scale, const N* gains, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(piece + i, load(input + i, count - i) * broadcast(scale) * load(gains + i, count - i));
}

void normalize(float* piece, const RmsNormMatmul& op, int64_t row, float scale, int64_t k,
               int64_t count) {
  const float* input = op.x.row<float>(row) + k;
  const Tensor& gains = op.norm_weight;
  if (gains.dtype == DType::Float)
    return normalize(piece, input, scale, gains.row<float>(0) + k, count);
  if (gains.dtype == DType::Half)
    return normalize(piece, input, scale, gains.row<Half>(0) + k, count);
  normalize(piece, input, scale, gains.row<BFloat16>(0) + k, count);
}

// In place of pack_bands.
template <class T>
void normalize_and_pack(const Matmul& matmul, const Bands<InputOf<T>>& bands, ThreadPool& pool) {
  const auto& op = static_cast<const RmsNormMatmul&>(matmul);
  for_each_part<T>(op, bands, pool, [&](int64_t band, int64_t first, int64_t count) {
    const int64_t rows = bands.rows_in(band);
    float scales[kTileRows];
    find_scales(scales, op, bands.first_row(band), rows);
    for (int64_t k = first; k < first + count; k += kPiece) {
      const int64_t padded = smaller(kPiece, first + count - k),
                    real = smaller(padded, op.depth() - k);
      InputOf<T>* part = bands[band] + MicroKernel<T>::band_size(rows, k);
      for (int64_t r = 0; r < rows; ++r) {
        alignas(kCacheLine) float piece[kPiece];
        normalize(piece, op, bands.first_row(band) + r, scales[r], k, real);
        MicroKernel<T>::pack_row(part, rows, r, piece, real, padded);
      }
    }
  });
}

// T is the dtype of matmul's weight.
template <class T>
void rms_norm_matmul_impl(const RmsNormMatmul& op, ThreadPool& pool) {
  const DType dtype = op.norm_weight.dtype;
  require((dtype == DType::Float || dtype == DType::BFloat16 || dtype == DType::Half) &&
              op.norm_weight.is(dtype, 1, op.depth()),
          "one row of the norm's weights, in floats, as wide as the input");
  MatmulTask<T>::run_all(op, pool, normalize_and_pack<T>);
}

}  // namespace

const Kernel<RmsNormMatmul> kRmsNormMatmul = {
    "rms_norm_matmul",
    "rms_norm_matmul_impl",
    /*typed_operand=*/"weight",
    {
        {DType::Float, rms_norm_matmul_impl<float>},
        {DType::BFloat16, rms_norm_matmul_impl<BFloat16>},
        {DType::Half, rms_norm_matmul_impl<Half>},
        {DType::Int8, rms_norm_matmul_impl<Int8>},
        {DType::Int4, rms_norm_matmul_impl<Int4>},
        {DType::Q8_0, rms_norm_matmul_impl<Q8_0>},
        {DType::Q4_0, rms_norm_matmul_impl<Q4_0>},
        {DType::Q4_1, rms_norm_matmul_impl<Q4_1>},
    },
};

}  // namespace lab
