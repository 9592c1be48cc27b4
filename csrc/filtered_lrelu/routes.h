// The kernels behind filtered_lrelu, and the configurations that the fused ones are compiled for.
#pragma once

#include <math.h>

#include "filtered_lrelu/filtered_lrelu.h"

namespace fusedops {

Status run_pointwise(const FilteredLreluParams& params, Stream stream);
Status run_on_tensor_cores(const FilteredLreluParams& params, Stream stream);
Status run_on_cores(const FilteredLreluParams& params, Stream stream);

inline bool is_clamped(const FilteredLreluParams& params) {
  return params.signs.mode != SignMode::kRead && params.clamp < INFINITY;
}

template <int kUpFactor, int kDownFactor, bool kUpIsFull, bool kDownIsFull>
struct Config {
  static constexpr int kUp = kUpFactor, kDown = kDownFactor, kUpTaps = 6 * kUp, kDownTaps = 6 * kDown;
  // A full filter is one that is not separable.
  static constexpr bool kFullUp = kUpIsFull, kFullDown = kDownIsFull;
};

// Calls `body` with a value of the Config that serves the call.
template <class Body>
Status with_config(const FilteredLreluParams& params, Body body) {
  Status status = "no fused kernel for these factors and filters";
  const auto fits = [](const Filter& filter, int taps, bool full) {
    return filter.width <= taps && filter.height <= taps && filter.separable != full && filter.is_float32;
  };
  const auto attempt = [&](auto config) {
    using C = decltype(config);
    if (params.up == C::kUp && params.down == C::kDown && fits(params.up_filter, C::kUpTaps, C::kFullUp) &&
        fits(params.down_filter, C::kDownTaps, C::kFullDown)) {
      status = body(config);
    }
  };
  attempt(Config<2, 2, false, false>{});
  attempt(Config<4, 2, false, false>{});
  attempt(Config<2, 4, false, false>{});
  attempt(Config<2, 2, false, true>{});
  attempt(Config<4, 2, false, true>{});
  attempt(Config<2, 2, true, false>{});
  attempt(Config<2, 4, true, false>{});
  return status;
}

}  // namespace fusedops
