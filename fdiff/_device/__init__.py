"""Where and how code runs: meshes, the lanes of `vmap`, the precision of products, the host."""
