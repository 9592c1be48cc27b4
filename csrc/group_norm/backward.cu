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

  struct Item {
    Vector<X, kCount> x;
    Vector<Dy, kCount> dy;
    Mask<kCount> mask;
  };

  // What a thread knows of its channels.
  struct Channels {
    R scale[kCount], offset[kCount], invstd[kCount], weight[kCount], bias[kCount], dy_scale[kCount];

    __device__ __forceinline__ Channels(const Params& p, const Walk& walk) {
      const Normalization& norm = p.norm;
      const int group = static_cast<int>(norm.shape.channels) / static_cast<int>(norm.shape.groups);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int c = static_cast<int>(walk.channel(i));
        const R* const statistics = static_cast<const R*>(p.statistics) + 2 * (walk.n * norm.shape.groups + c / group);
        scale[i] = entry(norm.scale, walk.n, c, R(1));
        offset[i] = entry(norm.offset, walk.n, c, R(0)) - statistics[0];
        invstd[i] = statistics[1];
        weight[i] = entry(norm.weight, walk.n, c, R(1));
        bias[i] = entry(norm.bias, walk.n, c, R(0));
        dy_scale[i] =
            entry(p.dy_scale, walk.n, c, R(1)) * entry(p.dy_image_scale, walk.n, c, R(1)) * static_cast<R>(norm.keep);
      }
    }

    // Calls `use` with h, d and the place of each vector.
    template <bool kBackwards, class Use>
    __device__ __forceinline__ void each(const Params& p, const Walk& walk, Use use) const {
      const R alpha = static_cast<R>(p.norm.alpha);
      const auto load = [&](int64_t at) {
        return Item{Vector<X, kCount>::load(p.norm.x, at), Vector<Dy, kCount>::load(p.dy, at),
                    load_mask<kCount>(p.norm, at)};
      };
      walk.each<kBackwards>(load, [&](const Item& item, int64_t at) {
        R h[kCount], d[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          h[i] = (item.x[i] * scale[i] + offset[i]) * invstd[i];
          d[i] = h[i] * weight[i] + bias[i];
        }
        activate_all<true>(p.norm.activation, alpha, d);
#pragma unroll
        for (int i = 0; i < kCount; ++i) d[i] *= item.dy[i] * dy_scale[i];
        drop(p.norm, item.mask, d);
        use(h, d, at);
      });
    }
  };

  static __device__ __forceinline__ void measure(const Params& p, const Walk& walk, Sum (&sums)[kCount]) {
    Channels(p, walk).template each<false>(p, walk, [&](const R* h, const R* d, int64_t) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = sums[i].merged({d[i], d[i] * h[i]});
    });
  }

  static __device__ __forceinline__ Sum for_group(const Params& p, int64_t n, int64_t c, Sum sum) {
    const GroupShape& shape = p.norm.shape;
    R* const own = static_cast<R*>(p.sums) + n * shape.channels + c;
    own[0] = sum.plain, own[shape.batch * shape.channels] = sum.with_h;
    const R share = entry(p.norm.weight, n, c, R(1)) * shape.groups / static_cast<R>(shape.channels * shape.pixels);
    return {sum.plain * share, sum.with_h * share};
  }

  static __device__ __forceinline__ void apply(const Params& p, const Walk& walk, const Sum (&means)[kCount]) {
    const Channels own(p, walk);
    own.template each<true>(p, walk, [&](const R* h, const R* d, int64_t at) {
      R du[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        du[i] = own.invstd[i] * (d[i] * own.weight[i] - means[i].plain - h[i] * means[i].with_h);
      }
      Vector<Du, kCount>::store(p.du, at, du);
    });
  }
};

}  // namespace groups

Status group_norm_backward(const GroupNormBackwardParams& p, Stream stream) {
  const GroupShape& shape = p.norm.shape;
  const Tiling tiling = tiling_for(shape);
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
