"""The structural and statistical set kernels (Eq. 1 to 3), for one pair of sets and as matrices."""
