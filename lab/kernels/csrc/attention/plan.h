// What attention is given, and how its work is cut into tasks. ops/paged_attention.cpp has the
// drawing of query tiles and KV tiles. The cut changes the speed, and no bit of a result.
#pragma once

#include <algorithm>
#include <vector>

#include "../runtime/thread_pool.h"
#include "flash_f32.h"

namespace lab {

struct PagedAttention : Arguments {
  const Tensor& out = operand("out");                         // float32 [rows, heads * head_size]
  const Tensor& query = operand("query");                     // float32 [rows, heads * head_size]
  const Tensor& key_cache = stored_operand("key_cache");      // T, laid out as kv_cache.h says
  const Tensor& value_cache = stored_operand("value_cache");  // T, likewise
  const Tensor& block_tables = operand("block_tables");       // int32 [sequences, most blocks]
  const Tensor& owners = operand("owners");                   // int32 [rows]: each row's sequence
  const Tensor& positions = operand("positions");             // int32 [rows]: its place there
  const int64_t head_size = integer("head_size");
  const int64_t window = integer("window");  // The most tokens that a query sees, or 0 for all.
  const float scale = real("scale");         // Usually 1 / sqrt(head_size).

  Visible seen_by(int64_t row) const {
    const int64_t end = positions.integer(row) + 1;
    return {window ? std::max<int64_t>(0, end - window) : 0, end};
  }
};

// Which queries go together. The queries of one KV head are numbered down the drawing: number n is
// in row n / heads_per_kv.
struct QueryTile {
  int64_t first, count;
};

// How a call's work is cut up. Every KV head has the same query tiles, and each of those is a task.
struct Plan {
  int64_t kv_heads;
  int64_t heads_per_kv;   // The heads that share each KV head: GQA's group size.
  int64_t most_kv_tiles;  // Of any query tile.
  int64_t chunks = 0;     // Runs of rows that continue one another. No query tile spans two.
  bool splits_kv = false;
  std::vector<QueryTile> query_tiles = {};

  int64_t tasks() const { return kv_heads * query_tiles.size(); }
  int64_t task_of(int64_t kv_head, int64_t nth) const { return kv_head * query_tiles.size() + nth; }
  int64_t kv_head_of(int64_t task) const { return task / query_tiles.size(); }
  // A chunk's late rows see the most, so they go first, and cheap ones fill the gaps at the end.
  QueryTile query_tile_of(int64_t task) const {
    return query_tiles[query_tiles.size() - 1 - task % query_tiles.size()];
  }
};

// ops/paged_attention.cpp has the code. It is declared here so that a fused op can run the same
// loops. T is the dtype of the cache.
template <class T>
struct Attention {
  static void run(const PagedAttention& op, const Plan& plan, ThreadPool& pool);
  static void run_task(const PagedAttention& op, const Plan& plan, int64_t index);  // Not split.
};

// Whether a row is of the same sequence as the row above it, and sees one more token or the same.
inline bool continues(const PagedAttention& op, int64_t row) {
  const int64_t further = op.positions.integer(row) - op.positions.integer(row - 1);
  return op.owners.integer(row) == op.owners.integer(row - 1) && (further == 0 || further == 1);
}

inline int64_t most_kv_tiles(const PagedAttention& op) {
  int64_t most = 0;
  for (int64_t row = 0; row < op.query.rows; ++row)
    most = std::max(most, op.positions.integer(row) / kKvTileTokens + 1);
  // A query tile's windows, laid over each other, may begin and end in the middle of a KV tile.
  return op.window ? smaller(most, ceil_div(op.window + kTileQueries, kKvTileTokens) + 1) : most;
}

// A query tile saves reading the cache twice, which is no gain while an idle thread could do it. So
// one long answer on many cores gets the smallest tiles that still leave a thread for every piece.
inline int64_t choose_tile_size(const Plan& plan, int64_t rows, int threads) {
  if (plan.most_kv_tiles == 1) return kTileQueries;  // Too little work to be worth cutting.
  for (int64_t size = 1; size < smaller(plan.heads_per_kv, kTileQueries); ++size) {
    const int64_t tasks = rows * plan.kv_heads * ceil_div(plan.heads_per_kv, size);
    if (tasks * plan.most_kv_tiles <= threads) return size;
  }
  return kTileQueries;
}

// Tasks differ in length. With this many each, threads still finish at about the same time.
constexpr int kEnoughTasksPerThread = 4;

// Checks the operands, and cuts each chunk into query tiles.
inline Plan make_plan(const PagedAttention& op, int threads) {
  const int64_t kv_heads = count_kv_heads(op.key_cache, op.value_cache, op.head_size);
  const int64_t heads_per_kv = op.query.columns / (kv_heads * op.head_size);
  const int64_t rows = op.query.rows, width = kv_heads * heads_per_kv * op.head_size;
  require(op.query.is(DType::Float, rows, width) && op.out.is(DType::Float, rows, width),
          "float32 queries and outputs, with a whole number of heads for each KV head");
  require(op.block_tables.is(DType::Int, op.block_tables.rows, op.block_tables.columns),
          "int32 block tables");
  require(0 <= op.window && op.window <= INT32_MAX, "a window of 0 or more tokens");
  require_indices(op.owners, rows, op.block_tables.rows);
  require_indices(op.positions, rows, op.block_tables.columns * kBlock);

  Plan plan{kv_heads, heads_per_kv, most_kv_tiles(op)};
  const int64_t size = choose_tile_size(plan, rows, threads);
  // One allocation, since the other threads are waiting.
  plan.query_tiles.reserve(rows * ceil_div(heads_per_kv, size));
  for (int64_t start = 0, end; start < rows; start = end, ++plan.chunks) {
    end = start + 1;
    while (end < rows && continues(op, end)) ++end;

    const int64_t tokens = op.positions.integer(end - 1) + 1;
    const int32_t* table = op.block_tables.row<int32_t>(op.owners.integer(start));
    for (int64_t i = 0; i < ceil_div(tokens, kBlock); ++i)
      require(0 <= table[i] && table[i] < op.key_cache.rows, "blocks that are in the cache");

    for (int64_t first = start * heads_per_kv; first < end * heads_per_kv; first += size)
      plan.query_tiles.push_back({first, smaller(size, end * heads_per_kv - first)});
  }
  plan.splits_kv = plan.most_kv_tiles > 1 && plan.tasks() < kEnoughTasksPerThread * threads;
  return plan;
}

}  // namespace lab
