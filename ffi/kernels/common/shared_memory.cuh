// The block's dynamic shared memory, and asynchronous copies into it (sm_80 and up).
#pragma once

#include "common/numeric.cuh"

namespace jax_gemm {

// Swizzled tiles repeat every 1024 bytes, and give wrong numbers without a fault if misplaced.
extern __shared__ __align__(1024) u8 shared_memory[];

using Chunk = Vector<u32, 4>;  // the widest access
constexpr int kChunkBytes = sizeof(Chunk);

inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <class T>
T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

inline void copy_chunk_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// Through L1, and only the first `bytes`. Zeros fill the rest.
inline void copy_chunk_start_async(void* shared, const void* global, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

// Starts copying one value. Those under four bytes have no asynchronous copy.
template <class T>
void copy_async(T* shared, const T* global) {
  if constexpr (sizeof(T) < 4) {
    *shared = *global;
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)),
                 "l"(global), "n"(sizeof(T))
                 : "memory");
  }
}

// The same, but writes zeros unless `wanted`. The address must be valid either way.
template <class T>
void copy_async_or_zero(T* shared, const T* global, bool wanted) {
  const u32 target = shared_address(shared), bytes = wanted ? sizeof(T) : 0;
  if constexpr (sizeof(T) < 4) {
    *shared = wanted ? *global : T{};
  } else if constexpr (sizeof(T) == kChunkBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(global),
                 "n"(sizeof(T)), "r"(bytes)
                 : "memory");
  }
}

// Starts copying a piece, or zeros in its place. The rest of its cache line is brought into L2, and
// with kLooksAhead its neighbour too, which scattered rows were timed to gain from.
template <int kBytes, bool kLooksAhead = false>
void copy_piece_async(u32 target, const u8* source, bool wanted) {
#define JAX_GEMM_COPY(level, fetched)                                               \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; cp.async." level              \
               ".shared.global.L2::" fetched " [%0], [%1], %2, p; }" ::"r"(target), \
               "l"(source), "n"(kBytes), "r"(u32{wanted})                           \
               : "memory")
  if constexpr (kBytes < kChunkBytes) {
    JAX_GEMM_COPY("ca", "128B");
  } else if constexpr (kLooksAhead) {
    JAX_GEMM_COPY("cg", "256B");
  } else {
    JAX_GEMM_COPY("cg", "128B");
  }
#undef JAX_GEMM_COPY
}

// Brings a cache line into L1.
inline void prefetch_near(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

inline void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
void wait_for_async_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

inline void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jax_gemm
