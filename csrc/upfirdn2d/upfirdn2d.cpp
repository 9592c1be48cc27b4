#include "upfirdn2d/upfirdn2d.h"

#include "upfirdn2d/routes.h"

namespace fusedops {

Status upfirdn2d(const Upfirdn2dParams& params, Stream stream) {
  // Tuned kernels pad a filter with zeros to their own size, and zero times inf is NaN. A single tap only moves
  // pixels, so it must not spread anything.
  const bool single_tap = params.filter.width == 1 && params.filter.height == 1;
  // Filling a tile costs a few microseconds and reads along rows, so small images go to direct.cu. So do the
  // channels-last images that neither kernel for that layout takes.
  constexpr int64_t kSmallPixels = 4096;  // Of the larger image, for each multiprocessor.
  const Dims &in = params.x.size, &out = params.y.size;
  const int64_t plane = in.h * in.w > out.h * out.w ? in.h * in.w : out.h * out.w;
  const bool tiny = out.n * out.c * plane <= kSmallPixels * params.processors,
             channels_last = is_channels_last(params.y);
  Status status = nullptr;
  if (!single_tap && try_channels_last(params, stream, status)) return status;
  if (!single_tap && channels_last && !tiny && try_interleaved(params, stream, status)) return status;
  if (!single_tap && (tiny || channels_last) && try_direct(params, stream, status)) return status;
  // A tile of channels-last pixels is filled an element at a time. That pays only for a very large filter on few
  // channels.
  const bool heavy = params.filter.width * params.filter.height > 100 * params.up_x * params.up_y && out.c < 4;
  if (channels_last && !heavy) return run_direct(params, stream);
  return !single_tap && try_planar(params, stream, status) ? status : run_general(params, stream);
}

}  // namespace fusedops
