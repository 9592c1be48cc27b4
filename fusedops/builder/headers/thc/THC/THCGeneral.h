// Stands in for a header that torch 1.11 removed.
#pragma once

#include <THC/THC.h>
