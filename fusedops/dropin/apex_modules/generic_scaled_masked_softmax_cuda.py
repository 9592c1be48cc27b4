"""generic_scaled_masked_softmax_cuda, which is apex's masked softmax without a limit on the sequence's length."""

from fusedops.dropin.apex_modules.scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
