// Filters of up to four taps per unit of factor. Each length has a file, so that they compile in parallel.
#include "filtered_lrelu/cores.cuh"

template fusedops::Status fusedops::run_on_cores<4>(const FilteredLreluParams&, Stream);
