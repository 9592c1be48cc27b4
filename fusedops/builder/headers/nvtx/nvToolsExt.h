// CUDA 12.9 dropped this header and its library. Their successor has the same functions.
#pragma once

#include <nvtx3/nvToolsExt.h>
