"""Read and write directories, archives, images, masks, tables and cached arrays."""
