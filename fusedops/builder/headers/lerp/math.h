// Under C++20, which later torch needs, <math.h> puts std::lerp in the global namespace. Much CUDA code defines a lerp
// of its own there. This header takes the place of <math.h>, and leaves that one name out.
#pragma once

#include <cmath>

#define lerp abs  // The line `using std::lerp;` then repeats an earlier one.
#include_next <math.h>
#undef lerp
