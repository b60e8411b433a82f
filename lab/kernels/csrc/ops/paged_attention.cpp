// Causal attention over the paged cache: softmax(q K^T * scale) V. Causal means that no token sees
// a later one. It finds keys and values through a block table, which is *PagedAttention*, and goes
// through them a tile at a time, as *FlashAttention* does. This file runs the tasks. In attention/,
// plan.h cuts the work into them, flash_f32.h has the arithmetic, and kv_cache.h the cache's
// layout.
//
// Each row is one token. It names its sequence and its position, and sees that sequence's cache up
// to the position. So prefill, a later chunk and decode are one case, and they can share a step.
// An encoder, whose tokens see the whole text, gives every row the text's last position.
//
// A query is one head of one row. Several heads share one set of keys and values, a KV head: that
// is *grouped-query attention* (GQA). The work is cut both ways:
//
//                                the sequence's tokens, for one KV head ->
//                               |   KV tile 0    |   KV tile 1    |   KV tile 2    |
//   query tile 0   row 0, head 0 ################ ################ ###
//                  row 0, head 1 ################ ################ ###       # a token that
//                  row 1, head 0 ################ ################ ####        the query sees
//                  row 1, head 1 ################ ################ ####
//   query tile 1   row 2, head 0 ################ ################ #####
//                  ...
//
// A query tile is a few queries that need the same keys and values, and so read them once between
// them. A KV tile is 8 blocks of the cache, 256 tokens. Each KV tile gives each query a Partial
// result, and these are merged first to last.
//
// One thread may take a query's KV tiles in order, or many may take one each, which is *split-KV*,
// or *flash-decoding*. For decode, vLLM named these two ways paged_attention_v1 and
// paged_attention_v2. KV tiles start at fixed positions, so a query's result has the same bits
// either way, and in any query tile.
//
// With a *sliding window*, a query sees only its last few hundred or thousand tokens. Blocks before
// a query tile's windows are never read, so the cost stops growing with the sequence.
#include <atomic>
#include <new>

#include "../attention/flash_f32.h"
#include "../attention/flash_int8.h"
#include "../attention/plan.h"
#if LAB_NATIVE_BF16
#include "../attention/flash_bf16.h"
#endif

namespace lab {
namespace {

// One query tile of one KV head: where its queries are, and the stages from them to the output.
// Each Partial* points at an array, with an entry for each query.
template <class T>
class Task {
 public:
  Task(const PagedAttention& op, const Plan& plan, int64_t index) : op_(op), plan_(plan) {
    const QueryTile query_tile = plan.query_tile_of(index);
    kv_head_ = plan.kv_head_of(index);
    count_ = query_tile.count;
    for (int64_t q = 0; q < count_; ++q) {
      const int64_t number = query_tile.first + q;
      const int64_t head = kv_head_ * plan.heads_per_kv + number % plan.heads_per_kv;
      rows_[q] = number / plan.heads_per_kv;
      columns_[q] = head * op.head_size;
    }
    // The first query sees the furthest back, and the last the furthest on.
    seen_ = {op.seen_by(rows_[0]).begin, op.seen_by(rows_[count_ - 1]).end};
  }

  // Those that some query sees. The functions below count from the first of them.
  int64_t kv_tiles() const { return ceil_div(seen_.end - start_of(0), kKvTileTokens); }

  // Scaling a query once scales all of its scores.
  void load_queries() {
    const Vec scale = broadcast(op_.scale);
    const int64_t size = op_.head_size;
    for (int64_t q = 0; q < count_; ++q) {
      const float* source = op_.query.row<float>(rows_[q]) + columns_[q];
      for (int64_t i = 0; i < size; i += kLanes)
        store(queries_[q] + i, load(source + i, size - i) * scale);
    }
  }

  void attend(int64_t kv_tile, Partial* results) const {
    const int64_t start = std::max(start_of(kv_tile), seen_.begin / kBlock * kBlock);
    Visible visible[kTileQueries];
    for (int64_t q = 0; q < count_; ++q) {
      const Visible seen = op_.seen_by(rows_[q]);
      visible[q] = {seen.begin - start, seen.end - start};
    }
    const int32_t* table = op_.block_tables.row<int32_t>(op_.owners.integer(rows_[0]));
    const int64_t tokens_left = seen_.end - start,
                  blocks = (start_of(kv_tile + 1) - start) / kBlock;
    const KvTile<T> cached{op_.key_cache,
                           op_.value_cache,
                           table + start / kBlock,
                           head_start(kv_head_),
                           op_.head_size,
                           tokens_left,
                           blocks,
                           upcoming()};
    attend_to_kv_tile(results, queries_, visible, count_, cached);
  }

  // Adds a KV tile's results to those so far, for the queries that reach that tile.
  void merge(int64_t kv_tile, Partial* so_far, const Partial* results) const {
    for (int64_t q = 0; q < count_; ++q) {
      const Visible seen = op_.seen_by(rows_[q]);
      if (seen.begin >= start_of(kv_tile)) {  // Its window had not begun, so it has nothing so far.
        so_far[q] = results[q];
      } else if (seen.end > start_of(kv_tile)) {
        so_far[q].merge(results[q], op_.head_size);
      }
    }
  }

  // Finishes the softmax, with the division that it has been waiting for.
  void write_output(const Partial* merged) const {
    const int64_t size = op_.head_size;
    for (int64_t q = 0; q < count_; ++q) {
      float* target = op_.out.row<float>(rows_[q]) + columns_[q];
      const Vec reciprocal = broadcast(1 / merged[q].exp_sum);
      for (int64_t i = 0; i < size; i += kLanes)
        store(target + i, load(merged[q].mixed + i) * reciprocal, size - i);
    }
  }

 private:
  int64_t start_of(int64_t kv_tile) const {
    return (seen_.begin / kKvTileTokens + kv_tile) * kKvTileTokens;
  }

  int64_t head_start(int64_t kv_head) const {
    return kv_head * head_length(op_.key_cache.dtype, op_.head_size);
  }

  // This follows the order of the loops below.
  Upcoming upcoming() const {
    if (!plan_.splits_kv) return {head_start(kv_head_), kKvTileBlocks};
    if (kv_head_ + 1 < plan_.kv_heads) return {head_start(kv_head_ + 1), 0};
    return {head_start(0), kKvTileBlocks};
  }

  alignas(kCacheLine) Query queries_[kTileQueries];
  const PagedAttention& op_;
  const Plan& plan_;
  int64_t kv_head_, count_;
  Visible seen_;  // By any of the queries.
  // Where each query starts, in `query` and in `out`.
  int64_t rows_[kTileQueries], columns_[kTileQueries];
};

// How many of a task's KV tiles are done. It has a cache line to itself, against false sharing.
struct alignas(kCacheLine) Progress {
  std::atomic<int64_t> done{0};
};

// Split-KV. One long answer has too few tasks to occupy the threads, so a thread takes a single KV
// tile. Whichever finishes a task's last merges them all, which saves a second loop and its
// barrier.
template <class T>
void attend_split_kv(const PagedAttention& op, const Plan& plan, ThreadPool& pool) {
  const int64_t pieces = plan.tasks() * plan.most_kv_tiles;
  // An op has one piece of scratch memory: each task's progress, and then each piece's results.
  char* scratch =
      pool.scratch<char>(plan.tasks() * sizeof(Progress) + pieces * kTileQueries * sizeof(Partial));
  Progress* progress = reinterpret_cast<Progress*>(scratch);
  for (int64_t index = 0; index < plan.tasks(); ++index) new (progress + index) Progress;
  Partial* partials = reinterpret_cast<Partial*>(progress + plan.tasks());

  pool.for_each(pieces, [&](int64_t piece, int) {
    // A block holds its KV heads side by side. So neighbouring pieces, which one thread takes in
    // turn, are the same KV tile of neighbouring heads, and it reads on from where it stopped.
    const int64_t kv_head = piece % plan.kv_heads, of_this_head = piece / plan.kv_heads;
    const int64_t kv_tile = of_this_head % plan.most_kv_tiles;
    const int64_t index = plan.task_of(kv_head, of_this_head / plan.most_kv_tiles);
    Task<T> task(op, plan, index);
    if (kv_tile >= task.kv_tiles()) return;  // This task is shorter than the longest.
    Partial* first = partials + index * plan.most_kv_tiles * kTileQueries;
    task.load_queries();
    task.attend(kv_tile, first + kv_tile * kTileQueries);

    if (++progress[index].done < task.kv_tiles()) return;
    for (int64_t next = 1; next < task.kv_tiles(); ++next)
      task.merge(next, first, first + next * kTileQueries);
    task.write_output(first);
  });
}

}  // namespace

// The usual way: a thread takes a task, and goes through its KV tiles in order.
template <class T>
void Attention<T>::run_task(const PagedAttention& op, const Plan& plan, int64_t index) {
  Task<T> task(op, plan, index);
  Partial so_far[kTileQueries], results[kTileQueries];
  task.load_queries();
  task.attend(0, so_far);
  for (int64_t kv_tile = 1; kv_tile < task.kv_tiles(); ++kv_tile) {
    task.attend(kv_tile, results);
    task.merge(kv_tile, so_far, results);
  }
  task.write_output(so_far);
}

template <class T>
void Attention<T>::run(const PagedAttention& op, const Plan& plan, ThreadPool& pool) {
  if (plan.splits_kv) return attend_split_kv<T>(op, plan, pool);
  pool.for_each(plan.tasks(), [&](int64_t index, int) { run_task(op, plan, index); });
}

// Compiles the two for each dtype, so that another file can call them.
template struct Attention<float>;
template struct Attention<BFloat16>;
template struct Attention<Half>;
template struct Attention<uint8_t>;

namespace {

// T is the dtype of the cache. The queries, the accumulators and the output are float.
template <class T>
void paged_attention_impl(const PagedAttention& op, ThreadPool& pool) {
  Attention<T>::run(op, make_plan(op, pool.threads()), pool);
}

}  // namespace

const Kernel<PagedAttention> kPagedAttention = {
    "paged_attention",
    "paged_attention_impl",
    /*typed_operand=*/"key_cache",
    {
        {DType::Float, paged_attention_impl<float>},
        {DType::BFloat16, paged_attention_impl<BFloat16>},
        {DType::Half, paged_attention_impl<Half>},
        {DType::Int8, paged_attention_impl<uint8_t>},  // Bytes, which hold codes and scales.
    },
};

}  // namespace lab
