// Hopper's barriers, tensor copies (TMA) and warpgroup instructions.
#pragma once

#include "common/shared_memory.cuh"
#include "loops/tile.cuh"

namespace jax_gemm {

constexpr int kWarpgroupThreads = 128;

// Every map has five axes: the contiguous one, the other matrix axis, and three for the batch.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane of a converged warp, and always the same lane.
inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

class Barrier {
 public:
  void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  void wait(u32 phase) {
    u32 done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "  selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address()), "r"(phase)
          : "memory");
    } while (!done);
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  void arrive_in(u32 block) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // One of the arrivals that it was made to count, once this thread's cp.async copies have landed.
  void arrive_after_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  u32 address() const { return shared_address(this); }

 private:
  u64 state_;
};

template <bool kOrdersMemory>
void cluster_barrier() {
  if constexpr (kOrdersMemory) {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
  }
}

// Makes new barriers visible to the copy engine and to every thread that may signal them.
template <int kClusterSize>
void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kClusterSize > 1) cluster_barrier<false>();
}

inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads one box into the same place in each of the cluster's first kBlocks blocks, or into this
// block alone if kBlocks is 1. Elements past the tensor's edge arrive as zeros.
template <int kBlocks>
void load_box(const TensorMap& map, u32 target, Barrier& full, int x, int y, BatchIndex batch) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(target),
        "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(batch.at[0]), "r"(batch.at[1]),
        "r"(batch.at[2])
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(target),
        "l"(&map), "r"(full.address()), "r"(x), "r"(y), "r"(batch.at[0]), "r"(batch.at[1]),
        "r"(batch.at[2]), "h"(u16{(1 << kBlocks) - 1})
        : "memory");
  }
}

// Starts storing one box, as a group of its own. Elements past the tensor's edge are dropped. With
// kStreams they are the first to leave L2.
template <bool kStreams>
void store_box(const TensorMap& map, u32 source, int x, int y, BatchIndex batch) {
  if constexpr (kStreams) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%2, %3, %4, %5, %6}], [%1], policy; }" ::"l"(&map),
        "r"(source), "r"(x), "r"(y), "r"(batch.at[0]), "r"(batch.at[1]), "r"(batch.at[2])
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
        " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
        "r"(source), "r"(x), "r"(y), "r"(batch.at[0]), "r"(batch.at[1]), "r"(batch.at[2])
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's last kPending stores have read their shared memory.
template <int kPending>
void wait_for_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders this thread's shared-memory writes before the copy engine's reads.
inline void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes four 8x8 matrices of 16-bit elements. Lane i names row i % 8 of matrix i / 8.
inline void store_matrices(u32 row_address, u32 first, u32 second, u32 third, u32 fourth) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(first), "r"(second), "r"(third), "r"(fourth)
      : "memory");
}

template <int kRegisters>
void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous wgmma that owns them.
template <class Sum, int kSlabs, int kCount>
void pin(Sum (&sums)[kSlabs][kCount]) {
#pragma unroll
  for (int index = 0; index < kSlabs * kCount; ++index) {
    Sum& sum = sums[index / kCount][index % kCount];
    if constexpr (kSame<Sum, float>) {
      asm volatile("" : "+f"(sum)::"memory");
    } else {
      asm volatile("" : "+r"(sum)::"memory");
    }
  }
}

}  // namespace jax_gemm
