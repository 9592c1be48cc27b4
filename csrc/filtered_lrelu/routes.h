// The kernels behind filtered_lrelu, and the configurations that the fused ones are compiled for.
#pragma once

#include <math.h>

#include "filtered_lrelu/filtered_lrelu.h"

namespace fusedops {

Status run_pointwise(const FilteredLreluParams& params, Stream stream);
Status run_on_tensor_cores(const FilteredLreluParams& params, Stream stream);
template <int kTaps>
Status run_on_cores(const FilteredLreluParams& params, Stream stream);

inline bool is_clamped(const FilteredLreluParams& params) {
  return params.signs.mode != SignMode::kRead && params.clamp < INFINITY;
}

// Filters are padded with zeros to kTapsPerUnit taps for each unit of their factor.
template <int kTapsPerUnit, int kUpFactor, int kDownFactor, bool kUpIsFull = false, bool kDownIsFull = false>
struct Config {
  static constexpr int kUp = kUpFactor, kDown = kDownFactor;
  static constexpr int kUpTaps = kUp > 1 ? kTapsPerUnit * kUp : 1, kDownTaps = kDown > 1 ? kTapsPerUnit * kDown : 1;
  // A full filter is one that is not separable.
  static constexpr bool kFullUp = kUpIsFull, kFullDown = kDownIsFull;
};

constexpr Status kNotFused = "no fused kernel for these factors and filters";

// Calls `body` with a value of the Config that serves the call.
template <int kTaps, class Body>
Status with_config(const FilteredLreluParams& params, Body body) {
  Status status = kNotFused;
  const auto fits = [](const Filter& filter, int taps, bool full) {
    return filter.width <= taps && filter.height <= taps && (taps == 1 || filter.separable != full) &&
           filter.is_float32;
  };
  const auto attempt = [&](auto config) {
    using C = decltype(config);
    if (params.up == C::kUp && params.down == C::kDown && fits(params.up_filter, C::kUpTaps, C::kFullUp) &&
        fits(params.down_filter, C::kDownTaps, C::kFullDown)) {
      status = body(config);
    }
  };
  attempt(Config<kTaps, 2, 2>{});
  attempt(Config<kTaps, 4, 2>{});
  attempt(Config<kTaps, 2, 4>{});
  attempt(Config<kTaps, 2, 1>{});
  attempt(Config<kTaps, 1, 2>{});
  attempt(Config<kTaps, 2, 2, false, true>{});
  attempt(Config<kTaps, 4, 2, false, true>{});
  attempt(Config<kTaps, 2, 2, true, false>{});
  attempt(Config<kTaps, 2, 4, true, false>{});
  return status;
}

}  // namespace fusedops
