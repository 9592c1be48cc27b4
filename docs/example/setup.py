"""The tutorial's extension. It is an ordinary one, and knows nothing of fusedops."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="doubling",
    version="1.0",
    ext_modules=[CUDAExtension("doubling", ["doubling.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
