// The tiles of a ragged SIMT product. Group g is the rows from starts[g] up to starts[g + 1].
//
// Config: kGroupsRows or kSumsGroups, and what multiply_tile asks for. The one batch axis is the
// groups.
#pragma once

#include "simt/tile_product.cuh"

namespace jax_gemm {

// The rows fall into spans: those before any group, each group, and those after. Span s takes the
// rows of tiles from `first_slot(s)` on. That leaves some idle, but needs no count of the tiles.
struct Spans {
  const int* starts;
  u32 groups, rows;

  u32 first_row(u32 span) const {
    return span == 0 ? 0 : span > groups + 1 ? rows : __ldg(starts + span - 1);
  }

  u32 first_slot(u32 span) const { return first_row(span) / Config::kTileM + span; }

  u32 owner(u32 slot) const {
    u32 low = 0, high = groups + 1;
    while (low < high) {
      const u32 middle = (low + high + 1) / 2;
      if (first_slot(middle) <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Narrows the product to that of one group, and runs it as a dense one.
inline void multiply_group_tile(const In* a, const In* b, Out* c, const EpilogueBuffers& extras,
                                const Indices& indices, Loops loops, TilePlace place) {
  i64 origin = 0;
  if constexpr (Config::kSumsGroups) {
    const int first = __ldg(indices.starts + place.matrix);
    loops.k.size = __ldg(indices.starts + place.matrix + 1) - first;
    a += first * loops.k.a;
    b += first * loops.k.b;
  } else {
    const Spans spans{indices.starts, u32(loops.batch->size), u32(loops.m.size)};
    const u32 span = spans.owner(place.row), first = spans.first_row(span);
    const bool is_group = span > 0 && span <= spans.groups;
    place = {is_group ? span - 1 : 0, place.row - spans.first_slot(span), place.column};
    loops.m.size = spans.first_row(span + 1) - first;
    if (place.row * Config::kTileM >= loops.m.size) return;
    if (!is_group) loops.k.size = 0;
    a += first * loops.m.a;
    origin = first * loops.m.c;
  }
  multiply_tile(a, b, c, extras, indices, loops, place, [](int, int) { return true; }, origin);
}

}  // namespace jax_gemm
