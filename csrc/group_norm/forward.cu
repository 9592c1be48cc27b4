// The forward pass of group_norm. group_norm.h has the formulas, and tiles.cuh the launches.
#include "group_norm/rules.cuh"

namespace fusedops {
inline namespace groups {

// Merged as by Chan, Golub and LeVeque (1979), so that a large mean takes no digits from the variance.
template <class R>
struct Moments {
  R count, mean, squares;  // The squares are of the distances from the mean.

  __device__ __forceinline__ Moments merged(const Moments& other) const {
    if (other.count == 0) return *this;
    if (count == 0) return other;
    const R total = count + other.count, distance = other.mean - mean;
    const R share = sizeof(R) == 4 ? __fdividef(other.count, total) : other.count / total;
    return {total, mean + distance * share, squares + other.squares + count * share * distance * distance};
  }
};

template <class X, class Y, int kElements>
struct Forward {
  using Params = GroupNormParams;
  using R = Real<X>;
  using Sum = Moments<R>;
  using In = Vector<X, kElements>;
  static constexpr int kCount = kElements, kBlocks = 2;
  static constexpr bool kReadsFirst = false;

  struct Channel {
    R scale, offset, weight, bias, gain;
  };

  static __device__ __forceinline__ Channel read(const Params& p, int n, int c) {
    return {entry(p.norm.scale, n, c, R(1)), entry(p.norm.offset, n, c, R(0)), entry(p.norm.weight, n, c, R(1)),
            entry(p.norm.bias, n, c, R(0)), entry(p.gain, n, c, R(1))};
  }

  // A thread has few values, so its first is near enough to their mean to be the origin of its sums.
  static __device__ __forceinline__ void measure(const Params& p, const Walk& walk, const Channel*,
                                                 Sum (&sums)[kCount]) {
    const In origin = In::load(p.norm.x, walk.start);
    R first[kCount] = {}, second[kCount] = {};
    walk.each<false>([&](int64_t at) { return In::load(p.norm.x, at); },
                     [&](const In& x, int64_t) {
#pragma unroll
                       for (int i = 0; i < kCount; ++i) {
                         const R distance = x[i] - origin[i];
                         first[i] += distance, second[i] += distance * distance;
                       }
                     });
    const R count = static_cast<R>(walk.steps), share = 1 / count;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const R shift = first[i] * share;
      sums[i] = {count, origin[i] + shift, second[i] - first[i] * shift};
    }
  }

  static __device__ __forceinline__ Sum for_group(const Params&, int, int, const Channel& own, Sum of_x) {
    return {of_x.count, of_x.mean * own.scale + own.offset, of_x.squares * own.scale * own.scale};
  }

  static __device__ __forceinline__ void finish(const Params& p, int64_t group, Channel& own, Sum total) {
    const R invstd = 1 / sqrt(total.squares / total.count + static_cast<R>(p.norm.eps));
    own.offset -= total.mean, own.weight *= invstd, own.gain *= static_cast<R>(p.norm.keep);
    R* const statistics = static_cast<R*>(p.statistics);
    if (group >= 0) statistics[2 * group] = total.mean, statistics[2 * group + 1] = invstd;
  }

  struct Item {
    In x;
    Mask<kCount> mask;
  };

  static __device__ __forceinline__ void apply(const Params& p, const Walk& walk, const Channel* channels) {
    const Normalization& norm = p.norm;
    Channel own[kCount];
    walk.take(channels, own);
    const R alpha = static_cast<R>(norm.alpha);
    walk.each<true>([&](int64_t at) { return Item{In::load(norm.x, at), load_mask<kCount>(norm, at)}; },
                    [&](const Item& item, int64_t at) {
                      R y[kCount];
#pragma unroll
                      for (int i = 0; i < kCount; ++i) {
                        y[i] = (item.x[i] * own[i].scale + own[i].offset) * own[i].weight + own[i].bias;
                      }
                      activate_all<false>(norm.activation, alpha, y);
                      drop(norm, item.mask, y);
#pragma unroll
                      for (int i = 0; i < kCount; ++i) y[i] *= own[i].gain;
                      Vector<Y, kCount>::store(p.y, at, y);
                    });
  }
};

}  // namespace groups

int64_t group_norm_workspace_bytes(const GroupShape& shape) {
  const Tiling tiling = tiling_for(shape);
  const int64_t bytes = shape.dtype == DType::kFloat64 ? sizeof(Moments<double>) : sizeof(Moments<float>);
  return tiling.has_whole_groups ? 0 : bytes * shape.batch * (shape.groups + shape.channels * tiling.chunks);
}

Status group_norm(const GroupNormParams& p, Stream stream) {
  const GroupShape& shape = p.norm.shape;
  const Tiling tiling = tiling_for(shape);
  if (p.y_dtype != shape.dtype)
    return run_pass<Forward<float, Half, kVector>>(p, shape, tiling, p.workspace, true, stream);
  return with_vector(shape, tiling, [&](auto element, auto count) {
    using T = decltype(element);
    return run_pass<Forward<T, T, decltype(count)::value>>(p, shape, tiling, p.workspace, true, stream);
  });
}

}  // namespace fusedops
