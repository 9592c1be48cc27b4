// The backward pass of group_norm. group_norm.h has the formulas, and tiles.cuh the launches.
#include "group_norm/rules.cuh"

namespace fusedops {
inline namespace groups {

// The sums of d and of d * h, or for a group those of a and of a * h.
template <class R>
struct Products {
  R plain, with_h;

  __device__ __forceinline__ Products merged(const Products& other) const {
    return {plain + other.plain, with_h + other.with_h};
  }
};

template <class X, class Du, class Dy, int kElements>
struct Backward {
  using Params = GroupNormBackwardParams;
  using R = Real<X>;
  using Sum = Products<R>;
  static constexpr int kCount = kElements, kBlocks = 1;
  static constexpr bool kReadsFirst = true;

  struct Item {
    Vector<X, kCount> x;
    Vector<Dy, kCount> dy;
    Mask<kCount> mask;
  };

  // h = x * scale + offset, and du = d * d_factor + h * h_factor + term.
  struct Channel {
    R scale, offset, weight, bias, dy_scale, d_factor, h_factor, term;
  };

  static __device__ __forceinline__ Channel read(const Params& p, int n, int c) {
    const Normalization& norm = p.norm;
    const int size = static_cast<int>(norm.shape.channels) / static_cast<int>(norm.shape.groups);
    const R* const statistics = static_cast<const R*>(p.statistics) + 2 * (n * norm.shape.groups + c / size);
    const R mean = statistics[0], invstd = statistics[1], weight = entry(norm.weight, n, c, R(1));
    const R scale = entry(norm.scale, n, c, R(1)), offset = entry(norm.offset, n, c, R(0));
    const R bias = entry(norm.bias, n, c, R(0)), keep = static_cast<R>(norm.keep);
    const R dy_scale = entry(p.dy_scale, n, c, R(1)) * entry(p.dy_image_scale, n, c, R(1)) * keep;
    return {scale * invstd, (offset - mean) * invstd, weight, bias, dy_scale, weight * invstd, -invstd, -invstd};
  }

  // Calls `use` with h, d and the place of each vector.
  template <bool kBackwards, class Use>
  static __device__ __forceinline__ void each(const Params& p, const Walk& walk, const Channel* own, Use use) {
    const R alpha = static_cast<R>(p.norm.alpha);
    const auto load = [&](int64_t at) {
      return Item{Vector<X, kCount>::load(p.norm.x, at), Vector<Dy, kCount>::load(p.dy, at),
                  load_mask<kCount>(p.norm, at)};
    };
    walk.each<kBackwards>(load, [&](const Item& item, int64_t at) {
      R h[kCount], d[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        h[i] = item.x[i] * own[i].scale + own[i].offset;
        d[i] = h[i] * own[i].weight + own[i].bias;
      }
      activate_all<true>(p.norm.activation, alpha, d);
#pragma unroll
      for (int i = 0; i < kCount; ++i) d[i] *= item.dy[i] * own[i].dy_scale;
      drop(p.norm, item.mask, d);
      use(h, d, at);
    });
  }

  static __device__ __forceinline__ void measure(const Params& p, const Walk& walk, const Channel* channels,
                                                 Sum (&sums)[kCount]) {
    Channel own[kCount];
    walk.take(channels, own);
    each<false>(p, walk, own, [&](const R* h, const R* d, int64_t) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = sums[i].merged({d[i], d[i] * h[i]});
    });
  }

  static __device__ __forceinline__ Sum for_group(const Params& p, int n, int c, const Channel& own, Sum sum) {
    const GroupShape& shape = p.norm.shape;
    R* const sums = static_cast<R*>(p.sums) + n * shape.channels + c;
    sums[0] = sum.plain, sums[shape.batch * shape.channels] = sum.with_h;
    const R share = own.weight * shape.groups / static_cast<R>(shape.channels * shape.pixels);
    return {sum.plain * share, sum.with_h * share};
  }

  static __device__ __forceinline__ void finish(const Params&, int64_t, Channel& own, Sum means) {
    own.h_factor *= means.with_h, own.term *= means.plain;
  }

  static __device__ __forceinline__ void apply(const Params& p, const Walk& walk, const Channel* channels) {
    Channel own[kCount];
    walk.take(channels, own);
    each<true>(p, walk, own, [&](const R* h, const R* d, int64_t at) {
      R du[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) du[i] = d[i] * own[i].d_factor + h[i] * own[i].h_factor + own[i].term;
      Vector<Du, kCount>::store(p.du, at, du);
    });
  }
};

}  // namespace groups

Status group_norm_backward(const GroupNormBackwardParams& p, Stream stream) {
  const GroupShape& shape = p.norm.shape;
  const Tiling tiling = tiling_for(shape, kMostThreads / 2);  // So that one block loads while another merges.
  const auto run = [&](auto pass) { return run_pass<decltype(pass)>(p, shape, tiling, p.workspace, true, stream); };
  if (p.du_dtype != p.dy_dtype) {
    if (shape.dtype == DType::kFloat32) return run(Backward<float, float, Half, kVector>{});
    return run(Backward<Half, float, Half, kVector>{});
  }
  return with_vector(shape, tiling, [&](auto element, auto count) {
    using T = decltype(element);
    return run(Backward<T, T, T, decltype(count)::value>{});
  });
}

}  // namespace fusedops
